"""One trainer on one shape, for `grpo.py`. It takes a job as JSON and prints its measurements as JSON."""

import json
import math
import os
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl.trainer import utils as trl_utils

import hf_rlft
from benchmarks.byte_level_bpe import byte_level_bpe
from benchmarks.simulated_device import find_device
from hf_rlft.compat.sharding import allow_fsdp_on_cpus
from hf_rlft.runs.processes import device_defaults

DEVICE = find_device()
IS_GPU = DEVICE.type not in ("cpu", "sim")
PROCESSES = int(os.environ.get("WORLD_SIZE", 1))
TOOL_TOKENS = 16
TRL_SETTINGS = {
    "static_cache": {"cache_implementation": "static"},
    "continuous_batching": {"use_transformers_continuous_batching": True},
}


def now() -> float:
    if IS_GPU:
        torch.accelerator.synchronize()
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
        # Drawing billions of weights takes minutes on the host.
        with DEVICE if IS_GPU and PROCESSES == 1 else torch.device("cpu"):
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


def word_tokenizer(size: int) -> tuple[Any, list[str]]:
    """One word for each token, so that a prompt's length is exact whatever the model. Also returns the words."""
    backend = Tokenizer(models.WordLevel({f"t{i}": i for i in range(size)}, unk_token="t0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=f"t{size - 1}", padding_side="left")
    return tokenizer, [f" t{i}" for i in range(1000)]


def bpe_tokenizer(size: int) -> tuple[Any, list[str]]:
    """A tokenizer that can spell JSON, and words that are one token each."""
    tokenizer = byte_level_bpe(size)
    texts = tokenizer.batch_decode([[i] for i in range(min(size, 10_000))])
    words = [text for text in texts if text[0] == " " and text[1:].isalpha() and len(tokenizer.encode(text)) == 1]
    return tokenizer, words


def endless_schema(tokens: int) -> dict:
    """Records with free text, a number and a choice, too many to end within `tokens`, so every row has that length."""
    fields = {
        "name": {"type": "string", "maxLength": 40},
        "count": {"type": "integer", "minimum": 0, "maximum": 9999},
        "kind": {"enum": ["animal", "vegetable", "mineral"]},
    }
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": record, "minItems": tokens}


def make_trainer(job: SimpleNamespace, folder: str) -> Any:
    prompt, completion, group, accumulation, *allowed = job.shape
    model = load_model(job)
    tokenizer, words = (bpe_tokenizer if job.json else word_tokenizer)(model.config.vocab_size)
    model.generation_config.eos_token_id = end = tokenizer.eos_token_id
    count = (job.steps + 1) * accumulation * PROCESSES
    ids = torch.randint(100, 1000, (count, prompt), generator=torch.Generator().manual_seed(0))
    ids[:, : job.common] = ids[0, : job.common]
    prompts: list[Any] = ["".join(words[i] for i in row) for row in ids.tolist()]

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
    if job.trainer in ("ours", "json"):
        kind, config = hf_rlft.GRPOTrainer, hf_rlft.GRPOConfig
        if allowed:
            # TRL cannot restrict its head, and is spared a logits processor. Our rows also get a forced end token.
            extras["grammar"] = hf_rlft.Grammar(tokenizer, [(range(100, 100 + allowed[0]), completion, completion)])
            settings = {"max_completion_length": completion + 1}
        if job.trainer == "json":
            extras["grammar"] = hf_rlft.Grammar.from_json_schema(tokenizer, endless_schema(completion))
            settings = {"max_completion_length": completion}
        settings |= {"sampler_dtype": job.sampler_dtype, "cuda_graphs": job.cuda_graphs}

    def reward(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        job.tokens += sum(len(row) - (row[-1] == end) for row in completion_ids)
        return [sum(token % 2 for token in row) / len(row) for row in completion_ids]

    args = config(
        folder,
        **{**device_defaults(wants_cpu=False), "bf16": job.dtype == "bfloat16"},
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
    # Our trainer would do this itself.
    allow_fsdp_on_cpus()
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

    side = 8192 if IS_GPU else 1536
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


def require_the_launchers_engine(trainer: Any) -> None:
    """On a CPU, Accelerate can drop DeepSpeed or FSDP without a word, and the figures would be DDP's."""
    for engine, is_on in (("DEEPSPEED", trainer.is_deepspeed_enabled), ("FSDP", trainer.is_fsdp_enabled)):
        if os.environ.get(f"ACCELERATE_USE_{engine}", "").lower() == "true" and not is_on:
            raise RuntimeError(f"The config asks for {engine}, but Accelerate has not turned it on.")


def peak_bytes() -> int:
    if DEVICE.type == "mps":
        # It keeps no peak, but its allocator holds on to what it has taken.
        return torch.mps.driver_allocated_memory()
    if IS_GPU:
        return torch.accelerator.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def device_name() -> str:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    return {"cpu": f"{torch.get_num_threads()} CPU threads", "sim": "the simulated device"}.get(
        DEVICE.type, DEVICE.type
    )


def run(settings: dict) -> dict:
    """Return this process's measurements. It patches TRL, so each job needs a process of its own."""
    job = SimpleNamespace(**settings, tokens=0)
    if os.environ.get("DS_ACCELERATOR") == "cpu" and os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        # Both trainers then use gloo's all-reduce, in place of one that takes a minute to compile.
        import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = False
    job.shape = [int(number) for number in job.shape.split(",")]
    with tempfile.TemporaryDirectory() as folder:
        trainer, clock = make_trainer(job, folder), Clock()
        trainer.add_callback(clock)
        require_the_launchers_engine(trainer)
        trainer._generate_single_turn = clock.watch(trainer._generate_single_turn, lambda: "sampling")
        trainer._get_per_token_logps_and_entropies = clock.watch(
            trainer._get_per_token_logps_and_entropies, lambda: "forward" if torch.is_grad_enabled() else "reference"
        )
        trainer.accelerator.backward = clock.watch(trainer.accelerator.backward, lambda: "backward")
        fused_head = trl_utils._ChunkedLogProbFunction
        for name in ("forward", "backward"):
            setattr(fused_head, name, staticmethod(clock.watch(getattr(fused_head, name), lambda: "head")))
        trainer.train()

    steps = sorted(clock.steps[1:], key=lambda step: step["total"])
    middle = {name: statistics.median(step[name] for step in steps) for name in {*steps[0], "reference", "head"}}
    phases = {name: middle[name] for name in ("sampling", "reference", "forward", "backward")}
    prompt, completion = job.shape[0], trainer.max_completion_length
    result = {
        "seconds": middle["total"],
        "fastest": steps[0]["total"],
        "slowest": steps[-1]["total"],
        "peak_gb": peak_bytes() / 1e9,
        "phases": {**phases, "other": max(0.0, middle["total"] - sum(phases.values()))},
        "prompt_head_seconds": 0 if IS_GPU else middle["head"] * (prompt - 1) / (prompt + completion - 1),
        "tokens": job.tokens,
        "device": device_name(),
    }
    if isinstance(trainer, hf_rlft.GRPOTrainer):
        result["fallbacks"] = trainer.rollouts.fallbacks
    if job.trainer == "ours" and job.floors:
        result |= floors(job, trainer.model)
    return result


if __name__ == "__main__":
    measured = run(json.loads(sys.argv[1]))
    if os.environ.get("RANK", "0") == "0":
        print(f"\n{json.dumps(measured)}", flush=True)
