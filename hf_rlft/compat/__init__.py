"""Every private name of another library that we rely on, turned into a hook or a function of ours.

- `trl.py` gives `sample_completions`, `score_completions`, `compute_advantages` and a few more. TRL still calls the
  rewards and tools, and computes the loss and its metrics. TRL's group advantages are replaced by the exact ones of
  `objectives`. `compute_advantages` is given those, and adds costs, the greedy baseline or GAE.
- `trl_sft.py` does the same for SFT, and `trl_batches.py` knows the keys of TRL's batches.
- `trl_vllm.py` has the private parts of TRL's bridge to vLLM, which `trainers/vllm_sampler.py` uses.
- `transformers.py` has the private names of models, `transformers_trainer.py` those of `Trainer`, and `peft.py` PEFT's.
- `sharding.py` tells who holds the weights, gathers them from FSDP2, and corrects how Accelerate hands a model to FSDP2
  and DeepSpeed.
- `patching.py` changes an object for the length of one call.

Before widening a library's range in `pyproject.toml`, run `tests/test_compat.py`, which names any private name that has
moved, and `tests/trainers/test_grpo_matches_trl.py`.
"""
