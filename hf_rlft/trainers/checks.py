"""What a trainer checks before any work, so that it does not run to the end and be wrong."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import transformers
from peft import PeftModel
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy
from transformers import Trainer
from transformers.trainer_utils import has_length

from hf_rlft.errors import InputError, prefixed
from hf_rlft.rollouts.compiling import Regions
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.tokens.grammar import Grammar
from hf_rlft.trainers.sharding import whole_if_sharded


def require_trainable(model: nn.Module) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        fix = "Load the adapter with `is_trainable=True`" if isinstance(model, PeftModel) else "Unfreeze some"
        raise InputError(f"No parameter of the model can train. {fix}.")


def require_enforceable(grammar: Grammar, model: nn.Module, obstacles: dict[str, object]) -> None:
    """Refuse a grammar that the model has no rows for, or that meets any of the obstacles that hold."""
    if not isinstance(grammar, Grammar):
        raise InputError(f"`grammar` must be an `hf_rlft.Grammar`, but is a {type(grammar).__name__}.")
    vocab_size = model.config.get_text_config().vocab_size  # type: ignore[union-attr, operator]
    if (last := grammar.eos_token_id if grammar.token_ids is None else int(grammar.token_ids[-1])) >= vocab_size:
        raise InputError(
            f"The grammar uses token {last}, but the model has only {vocab_size} tokens. "
            "Add new tokens with `add_codebook_tokens`, which also resizes the model."
        )
    for obstacle, holds in obstacles.items():
        if holds:
            raise InputError(f"The grammar cannot be enforced with {obstacle}. Change that, or drop `grammar`.")


def require_grammar_cells(grammar: Grammar, datasets: dict[str, Any]) -> None:
    """Compile each row's grammar now, if it comes from a column. A stream's are compiled as they come."""
    for place, example in numbered_rows(datasets) if grammar.varies_by_row else []:
        with prefixed(place):
            grammar.for_example(example)


def numbered_rows(datasets: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row of the datasets that are not streams, with where it is. A dataset may be a dict of them."""
    for name, dataset in datasets.items():
        if isinstance(dataset, dict):
            yield from numbered_rows({f"{name}['{key}']": split for key, split in dataset.items()})
        elif has_length(dataset):
            yield from ((f"`{name}`, row {number}:", dataset[number]) for number in range(len(dataset)))


def require_our_sampler(obstacles: dict[str, object]) -> None:
    """Refuse any obstacle that holds, for a model that TRL itself cannot sample from or score."""
    for obstacle, holds in obstacles.items():
        if holds:
            raise InputError(
                f"An encoder-decoder, or a model with an input hook, cannot train with {obstacle}. Change that."
            )


def require_followed(ignored: dict[str, str]) -> None:
    """Refuse settings that should change what is sampled but would not, given each one's reason and fix."""
    if ignored:
        raise InputError(" ".join(f"`{name}` would do nothing: {ignored[name]}" for name in sorted(ignored)))


def set_up_fast_path(trainer: Trainer, rollouts: Rollouts) -> None:
    """Follow what a trainer's settings say of sharding and compiling, or leave the fast path if they rule it out."""
    rollouts.fall_back(_trainer_obstacle(trainer))
    rollouts.gathered = partial(whole_if_sharded, trainer)
    if (args := trainer.args).torch_compile:
        rollouts.regions = Regions(backend=args.torch_compile_backend or "inductor", mode=args.torch_compile_mode)


def _trainer_obstacle(trainer: Trainer) -> str | None:
    state, parallelism = trainer.accelerator.state, trainer.accelerator.parallelism_config
    if parallelism and parallelism.total_size > parallelism.dp_replicate_size * parallelism.dp_shard_size:
        return "the layers or the sequences are split over processes"
    if trainer.is_fsdp_enabled and state.fsdp_plugin.fsdp_version == 1:
        return "FSDP1 holds the weights. Use FSDP2"
    if trainer.is_fsdp_enabled and isinstance(state.fsdp_plugin.cpu_offload, CPUOffloadPolicy):
        return "FSDP keeps the weights on the CPU"
    if trainer.args.torch_compile and state.dynamo_plugin.use_regional_compilation:
        return "Accelerate compiles each layer whole (`use_regional_compilation`)"
    if trainer.args.neftune_noise_alpha:
        return "NEFTune's noise depends on the batch's shape"
    return None


def require_one_score(reward_funcs: Any) -> None:
    """Check each module and model id among TRL's `reward_funcs`, before TRL loads any."""
    for reward in reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]:
        if isinstance(reward, str):
            _check_checkpoint(reward)
        elif isinstance(reward, nn.Module) and isinstance(
            config := getattr(reward, "config", None), transformers.PreTrainedConfig
        ):
            # Every config has two labels by default, even under a custom head that gives one score.
            widths = [layer.out_features for layer in reward.modules() if isinstance(layer, nn.Linear)]
            if widths[-1:] == [config.num_labels]:
                _require_one_label(config.name_or_path or type(reward).__name__, config)


def _check_checkpoint(name: str) -> None:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        # An adapter or a model with its own code. If it is neither, TRL says what is wrong.
        return
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        _require_one_label(name, config)
    elif hasattr(transformers, architecture) and not hasattr(config, "auto_map"):
        raise InputError(
            f"The reward model '{name}' is a {architecture}, so its scoring head would be random. Name a trained "
            "reward model: a sequence classifier with one label."
        )


def _require_one_label(name: str, config: transformers.PreTrainedConfig) -> None:
    if (count := config.num_labels) > 1:
        raise InputError(
            f"The reward model '{name}' has {count} labels, {list(config.id2label.values())!r:.200}, and only the "
            "first would be scored. Pass a function that returns the probability of the label you want, such as "
            "`hf_rlft.ClassifierScore(model, label)`, or use a model with one label."
        )
