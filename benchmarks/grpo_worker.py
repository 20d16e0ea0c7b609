"""One trainer on one shape, for `grpo.py`. It takes a job as JSON and prints its measurements as JSON."""

import json
import math
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl.trainer import utils as trl_utils

CUDA = torch.cuda.is_available()
TOOL_TOKENS = 16
TRL_SETTINGS = {
    "static_cache": {"cache_implementation": "static"},
    "continuous_batching": {"use_transformers_continuous_batching": True},
}


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(TrainerCallback):
    """Times each optimiser step, and the functions that it is told to watch within it."""

    def __init__(self) -> None:
        self.steps: list[Counter] = []

    def watch(self, function: Callable, name: Callable[[], str]) -> Callable:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start, phase = now(), name()
            output = function(*args, **kwargs)
            self.steps[-1][phase] += now() - start
            return output

        return timed

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steps.append(Counter(total=-now()))

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps[-1]["total"] += now()


def load_model(job: SimpleNamespace) -> Any:
    config = AutoConfig.for_model(**job.config) if job.config else AutoConfig.from_pretrained(job.model)
    if job.layers:
        config.num_hidden_layers = job.layers
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[: job.layers]
    options = {"dtype": getattr(torch, job.dtype), "attn_implementation": "eager" if job.trainer == "eager" else None}
    torch.manual_seed(0)
    if job.random_weights or job.config:
        model = AutoModelForCausalLM.from_config(config, **options)
        for weight in model.parameters():
            # Checkpoints are published in bf16.
            weight.data.copy_(weight.bfloat16())
        return model
    return AutoModelForCausalLM.from_pretrained(job.model, config=config, **options)


def look_up(number: int) -> str:
    """Look up a number.

    Args:
        number: The number.
    """
    return " ".join(f"t{100 + (number + place) % 900}" for place in range(TOOL_TOKENS))


def call_a_tool_in_every_turn(tokenizer: Any) -> None:
    """Read whatever the model writes as a call, so that the turns do not depend on its skill."""

    def parse_response(ids: list[int], **context: Any) -> dict:
        call = {"type": "function", "function": {"name": "look_up", "arguments": {"number": ids[0]}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    tokenizer.parse_response, tokenizer.response_template = parse_response, {"fields": {}}
    tokenizer.chat_template = (
        "{% for message in messages %}{{ message.content }} {% for call in message.tool_calls or [] %}"
        "{{ call.function.name }} {{ call.function.arguments }} {% endfor %}{% endfor %}"
    )


def make_trainer(job: SimpleNamespace, folder: str) -> Any:
    prompt, completion, group, accumulation, *allowed = job.shape
    model = load_model(job)
    # One word for each token, so that a prompt's length is exact whatever the model.
    backend = Tokenizer(models.WordLevel({f"t{i}": i for i in range(model.config.vocab_size)}, unk_token="t0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    end = model.config.vocab_size - 1
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=f"t{end}", padding_side="left")
    model.generation_config.eos_token_id = end
    ids = torch.randint(100, 1000, ((job.steps + 1) * accumulation, prompt), generator=torch.Generator().manual_seed(0))
    ids[:, : job.common] = ids[0, : job.common]
    prompts: list[Any] = [" ".join(f"t{i}" for i in row) for row in ids.tolist()]

    kind, config, extras = trl.GRPOTrainer, trl.GRPOConfig, {}
    settings = {"max_completion_length": completion, "generation_kwargs": {"min_new_tokens": completion}}
    if job.turns > 1:
        call_a_tool_in_every_turn(tokenizer)
        prompts, extras["tools"] = [[{"role": "user", "content": text}] for text in prompts], [look_up]
        settings["generation_kwargs"]["max_new_tokens"] = completion
        length = job.turns * completion + (job.turns - 1) * TOOL_TOKENS
        settings |= {"max_completion_length": length, "max_tool_calling_iterations": job.turns - 1}
    settings |= TRL_SETTINGS.get(job.trainer, {})
    if job.trainer == "continuous_batching":
        # It ignores `min_new_tokens`, and by default would take half of the machine's memory for its cache.
        blocks = group * accumulation * math.ceil((prompt + completion) / 256) + 8
        settings["transformers_continuous_batching_config"] = {"num_blocks": blocks, "max_batch_tokens": 1024}
    if job.trainer == "ours":
        import hf_rlft

        kind, config = hf_rlft.GRPOTrainer, hf_rlft.GRPOConfig
        if allowed:
            # TRL cannot restrict its head, and is spared a logits processor. Our rows also get a forced end token.
            extras["grammar"] = hf_rlft.Grammar(tokenizer, [(range(100, 100 + allowed[0]), completion, completion)])
            settings = {"max_completion_length": completion + 1}
        settings["sampler_dtype"] = job.sampler_dtype

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        job.tokens += sum(len(row) - (row[-1] == end) for row in completion_ids)
        return [sum(token % 2 for token in row) / len(row) for row in completion_ids]

    args = config(
        folder,
        use_cpu=not CUDA,
        bf16=job.dtype == "bfloat16",
        activation_checkpointing=job.checkpointing,
        disable_dropout=True,
        beta=job.beta,
        num_generations=group,
        per_device_train_batch_size=group,
        gradient_accumulation_steps=accumulation,
        max_steps=job.steps + 1,
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    return kind(
        model=model,
        reward_funcs=reward,
        args=args,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=job.lora_r, target_modules="all-linear", task_type="CAUSAL_LM")
        if job.lora_r
        else None,
        **extras,
    )


def best_seconds(function: Callable[[], Any]) -> float:
    times = []
    for _ in range(6):
        start = now()
        function()
        times.append(now() - start)
    return min(times)


def floors(job: SimpleNamespace, model: Any) -> dict[str, float]:
    """The time that the step's linear layers alone must take, with each prompt read once in each pass."""
    prompt, completion, group, accumulation, *allowed = job.shape
    head = model.get_output_embeddings().weight
    embeddings = {id(head), *(id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding))}
    body = sum(
        p.numel()
        for name, p in model.named_parameters()
        if p.ndim == 2 and id(p) not in embeddings and "lora_" not in name
    )
    body += sum(p[0].numel() for p in model.parameters() if p.ndim == 3) * getattr(
        model.config, "num_experts_per_tok", 0
    )
    head_size = (allowed[0] if allowed else len(head)) * head.size(1)

    side = 8192 if CUDA else 1536
    square = torch.randn(side, side, device=head.device, dtype=head.dtype)
    flops = 2 * side**3 / best_seconds(lambda: square @ square)
    weights = torch.ones(2**27, device=head.device, dtype=head.dtype)
    weights_a_second = len(weights) / best_seconds(weights.sum)

    completion *= job.turns
    reading = 2 * body * (job.common + accumulation * (prompt - job.common)) / flops
    writing = accumulation * group * 2 * (body * (completion - 1) + head_size * completion) / flops
    # Sampling, forward, backward to the inputs, and perhaps backward to the weights and the reference.
    passes = 3 + (not job.lora_r) + (job.beta > 0)
    streaming = (body * (completion - 1) + head_size * completion) / weights_a_second
    floor = passes * (reading + writing)
    return {"gflops": flops / 1e9, "floor": floor, "memory_floor": floor + max(0, streaming - writing)}


def main() -> None:
    job = SimpleNamespace(**json.loads(sys.argv[1]), tokens=0)
    job.shape = [int(number) for number in job.shape.split(",")]
    with tempfile.TemporaryDirectory() as folder:
        trainer, clock = make_trainer(job, folder), Clock()
        trainer.add_callback(clock)
        trainer._generate_single_turn = clock.watch(trainer._generate_single_turn, lambda: "sampling")
        trainer._get_per_token_logps_and_entropies = clock.watch(
            trainer._get_per_token_logps_and_entropies, lambda: "forward" if torch.is_grad_enabled() else "reference"
        )
        trainer.accelerator.backward = clock.watch(trainer.accelerator.backward, lambda: "backward")
        fused_head = trl_utils._ChunkedLogProbFunction
        for name in ("forward", "backward"):
            setattr(fused_head, name, staticmethod(clock.watch(getattr(fused_head, name), lambda: "head")))
        trainer.train()

    peak = torch.cuda.max_memory_allocated() if CUDA else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    steps = sorted(clock.steps[1:], key=lambda step: step["total"])
    middle = {name: statistics.median(step[name] for step in steps) for name in {*steps[0], "reference", "head"}}
    phases = {name: middle[name] for name in ("sampling", "reference", "forward", "backward")}
    prompt, completion = job.shape[0], trainer.max_completion_length
    result = {
        "seconds": middle["total"],
        "fastest": steps[0]["total"],
        "slowest": steps[-1]["total"],
        "peak_gb": peak / 1e9,
        "phases": {**phases, "other": max(0.0, middle["total"] - sum(phases.values()))},
        "prompt_head_seconds": 0 if CUDA else middle["head"] * (prompt - 1) / (prompt + completion - 1),
        "tokens": job.tokens,
        "device": torch.cuda.get_device_name() if CUDA else f"{torch.get_num_threads()} CPU threads",
    }
    if job.trainer == "ours":
        result |= floors(job, trainer.model) | {"fallbacks": trainer.rollouts.fallbacks}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
