"""A stand-in for vLLM 0.35 that runs on a CPU: an `LLM`, and a server on loopback, behind TRL's real bridge and client.

It samples from a transformers model, which it opens by the name it is given, and which holds the weights it is sent.
It takes a subset of vLLM's arguments, and refuses what vLLM refuses. `test_vllm_stand_in.py` compares its names with
vLLM's source, and comments name the files there whose behaviour it follows.
"""

import copy
import json
import os
import queue
import threading
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest import mock

import llguidance
import llguidance.hf
import torch
import transformers
from packaging.version import Version
from transformers.integrations import deepspeed
from trl.generation import vllm_client, vllm_generation
from trl.trainer import grpo_trainer

VERSION = "0.35.0"


@dataclass
class StructuredOutputsParams:
    regex: str | None = None
    grammar: str | None = None

    def __post_init__(self):
        if (self.regex is None) == (self.grammar is None):
            raise ValueError("Give exactly one kind of structured output.")


@dataclass
class StructuredOutputsConfig:
    backend: str = "auto"
    reasoning_parser: str = ""
    enable_in_reasoning: bool = False


@dataclass
class SamplingParams:
    n: int = 1
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    stop_token_ids: list | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict | None = None

    def clone(self):
        return copy.deepcopy(self)


@dataclass
class EngineArgs:
    model: str
    tokenizer: str | None = None
    trust_remote_code: bool = False
    load_format: str = "auto"
    hf_overrides: dict = field(default_factory=dict)
    structured_outputs_config: dict = field(default_factory=dict)
    logprobs_mode: str = "raw_logprobs"
    return_sampling_mask: bool = False
    seed: int = 0
    enable_sleep_mode: bool = False
    # These change nothing here.
    tensor_parallel_size: int = 1
    gpu_memory_utilization: float | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    model_impl: str = "auto"
    distributed_executor_backend: str | None = None
    enable_extensible_kv_cache: bool | None = None


@dataclass
class Logprob:
    logprob: float
    rank: int = 1


@dataclass
class SamplingMask:
    token_ids: list


@dataclass
class CompletionOutput:
    token_ids: list
    logprobs: list
    sampling_mask: SamplingMask | None


@dataclass
class RequestOutput:
    prompt_token_ids: list
    outputs: list


class LLM:
    def __init__(self, model, **kwargs):
        self.args = args = EngineArgs(model, **kwargs)
        self.structured = StructuredOutputsConfig(**args.structured_outputs_config)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer or model)
        config = transformers.AutoConfig.from_pretrained(model)
        # config/model.py: a dict is for the config within that has its name.
        for name, value in args.hf_overrides.items():
            getattr(config, name).update(value) if isinstance(value, dict) else setattr(config, name, value)
        self.vocab_size = config.get_text_config().vocab_size
        # Under ZeRO-3 transformers would shard this copy too.
        with mock.patch.object(deepspeed, "_hf_deepspeed_config_weak_ref", None), torch.random.fork_rng():
            if args.load_format == "dummy":
                self.lm = transformers.AutoModelForCausalLM.from_config(config).eval()
                self._forget_weights()
            else:
                # This raises for a matrix of another shape, as vLLM does.
                self.lm = transformers.AutoModelForCausalLM.from_pretrained(model, config=config)
        self.generator = torch.Generator().manual_seed(args.seed)
        self.asleep = set()
        # Every request, as (prompt, parameters, completion).
        self.history = []
        runner = SimpleNamespace(model=SimpleNamespace(load_weights=self._load_weights))
        self.llm_engine = SimpleNamespace(
            model_executor=SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner)),
            model_config=SimpleNamespace(max_model_len=args.max_model_len or 2048),
        )

    def generate(self, prompts, sampling_params=None, *, use_tqdm=True):
        assert not self.asleep
        of_rows = sampling_params if isinstance(sampling_params, list) else [sampling_params] * len(prompts)
        outputs = []
        for prompt, params in zip(prompts, of_rows, strict=True):
            self._check(ids := prompt["prompt_token_ids"], params)
            outputs.append(RequestOutput(ids, [self._sample(ids, params) for _ in range(params.n)]))
            self.history += [(ids, params, output) for output in outputs[-1].outputs]
        return outputs

    def sleep(self, level=1):
        assert self.args.enable_sleep_mode
        self.asleep = {"weights", "kv_cache"}
        if level == 2:
            self._forget_weights()

    def wake_up(self, tags=None):
        self.asleep -= set(tags or self.asleep)

    def reset_prefix_cache(self):
        return True

    def _forget_weights(self):
        """model_loader/dummy_loader.py fills the stored buffers too. NaN shows any that is never sent."""
        for tensor in self.lm.state_dict().values():
            tensor.fill_(torch.nan)

    def _load_weights(self, weights):
        """models/utils.py skips a tied head and refuses an unknown name; each layer's loader checks the shape."""
        assert "weights" not in self.asleep
        known = self.lm.state_dict()
        is_tied = self.lm.get_input_embeddings().weight is self.lm.get_output_embeddings().weight
        for name, weight in weights:
            if name not in known:
                raise ValueError(f"The model has no weight {name!r}.")
            if not (is_tied and name == "lm_head.weight"):
                assert known[name].shape == weight.shape, name
                known[name].copy_(weight.detach())

    def _check(self, prompt, params):
        """renderers/base.py, sampling_params.py and v1/engine/input_processor.py. The tokenizer's size is no limit."""
        assert type(prompt) is list
        if max([*prompt, *map(int, params.logit_bias or []), *(params.stop_token_ids or [])]) >= self.vocab_size:
            raise ValueError(f"A token is out of range. Vocabulary size: {self.vocab_size}")
        if self.args.return_sampling_mask and params.top_k <= 0:
            raise ValueError("A sampling mask needs top_k.")
        if params.structured_outputs and self.structured.backend != "guidance":
            raise NotImplementedError("vLLM would try xgrammar first, whose masks are not llguidance's.")
        if (params.repetition_penalty, params.top_p, params.min_p, params.logit_bias) != (1, 1, 0, None):
            raise NotImplementedError("The stand-in has only the temperature and top_k.")

    def _matcher(self, wanted):
        """v1/structured_output/backend_guidance.py"""
        if "ll_tokenizer" not in vars(self):
            self.ll_tokenizer = llguidance.hf.from_tokenizer(self.tokenizer, self.vocab_size)
        kind, text = ("regex", wanted.regex) if wanted.grammar is None else ("grammar", wanted.grammar)
        matcher = llguidance.LLMatcher(self.ll_tokenizer, llguidance.grammar_from(kind, text))
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    @torch.no_grad()
    def _sample(self, prompt, params):
        """v1/worker/gpu: the grammar's mask, then the temperature, then top_k. v1/core/sched/utils.py stops."""
        matcher = params.structured_outputs and self._matcher(params.structured_outputs)
        ends = {*(params.stop_token_ids or []), *([] if params.ignore_eos else [self.tokenizer.eos_token_id])}
        ids, logprobs, candidates = [], [], []
        while len(ids) < params.max_tokens and not ends & set(ids[-1:]):
            raw = self.lm(torch.tensor([prompt + ids]), use_cache=False).logits[0, -1].float()
            if matcher:
                raw[torch.tensor(list(matcher.compute_logit_bias()))[: self.vocab_size] == 0] = -torch.inf
            logits = raw / params.temperature
            if params.top_k > 0:
                logits[logits < logits.topk(params.top_k).values[-1]] = -torch.inf
            ids.append(token := int(torch.multinomial(logits.softmax(0), 1, generator=self.generator)))
            reported = logits if self.args.logprobs_mode == "processed_logprobs" else raw
            logprobs.append({token: Logprob(float(reported.log_softmax(0)[token]))})
            candidates.append(logits.isfinite().nonzero().flatten().tolist())
            if matcher:
                matcher.try_consume_tokens([token])
        return CompletionOutput(ids, logprobs, SamplingMask(candidates) if self.args.return_sampling_mask else None)


# What NCCL would carry from the trainer to the server.
_WIRE = queue.Queue()
_SAMPLING_FIELDS = {each.name for each in fields(SamplingParams)}
# The keys that a request may have, by the class that vLLM reads it into.
BODIES = {
    "CompletionRequest": {"model", "prompt", "return_token_ids", "return_tokens_as_token_ids", *_SAMPLING_FIELDS},
    "GenerateRequest": {"request_id", "model", "token_ids", "features", "sampling_params"},
    "NCCLWeightTransferUpdateInfo": {"names", "dtype_names", "shapes"},
}


def _read_params(body):
    params = SamplingParams(**{name: body[name] for name in body.keys() & _SAMPLING_FIELDS})
    params.structured_outputs = params.structured_outputs and StructuredOutputsParams(**params.structured_outputs)
    return params


def _server_info(llm, body):
    # pydantic leaves out `hf_config`, which is no argument of `ModelConfig`.
    model_config = {name: getattr(llm.args, name) for name in ("model", "logprobs_mode", "return_sampling_mask")}
    config = {"model_config": model_config, "structured_outputs_config": asdict(llm.structured)}
    return {"vllm_config": config | {"weight_transfer_config": {"backend": "nccl"}}}


def _complete(llm, body):
    assert body.keys() <= BODIES["CompletionRequest"]
    prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
    choices = []
    for request in llm.generate([{"prompt_token_ids": ids} for ids in prompts], _read_params(body)):
        for output in request.outputs:
            logprobs = {
                "tokens": [f"token_id:{token}" for token in output.token_ids],
                "token_logprobs": [entry.logprob for step in output.logprobs for entry in step.values()],
                "top_logprobs": [None] * len(output.token_ids),
            }
            ids = {"prompt_token_ids": request.prompt_token_ids, "token_ids": output.token_ids}
            choices.append(ids | {"logprobs": logprobs})
    return {"choices": choices}


def _generate(llm, body):
    assert body.keys() <= BODIES["GenerateRequest"]
    assert body["sampling_params"].keys() <= {*_SAMPLING_FIELDS, "output_kind"}
    [request] = llm.generate([{"prompt_token_ids": body["token_ids"]}], _read_params(body["sampling_params"]))
    choices = []
    for output in request.outputs:
        steps = [(token, entry.logprob) for step in output.logprobs for token, entry in step.items()]
        content = [{"token_id": token, "logprob": value, "top_logprobs": []} for token, value in steps]
        mask = output.sampling_mask and output.sampling_mask.token_ids
        choices.append({"token_ids": output.token_ids, "logprobs": {"content": content}, "sampling_mask": mask})
    return {"choices": choices}


def _update_weights(llm, body):
    info = body["update_info"]
    assert info.keys() <= BODIES["NCCLWeightTransferUpdateInfo"]
    for name, dtype, shape in zip(info["names"], info["dtype_names"], info["shapes"], strict=True):
        weight = _WIRE.get(timeout=60)
        assert (weight.dtype, list(weight.shape)) == (getattr(torch, dtype), shape)
        llm._load_weights([(name, weight)])
    return {}


ROUTES = {
    "/server_info": _server_info,
    "/v1/completions": _complete,
    "/inference/v1/generate": _generate,
    "/update_weights": _update_weights,
    "/v1/models": lambda llm, body: {"data": [{"id": llm.args.model}]},
    "/get_world_size": lambda llm, body: {"world_size": 1},
    **dict.fromkeys(
        [
            "/health",
            "/init_weight_transfer_engine",
            "/start_weight_update",
            "/finish_weight_update",
            "/reset_prefix_cache",
        ],
        lambda llm, body: {},
    ),
}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            with self.server.lock:
                status, reply = 200, ROUTES[self.path.partition("?")[0]](self.server.llm, body)
        except Exception as error:
            # Never 500, which TRL's client would wait on and send again.
            status, reply = 400, {"error": {"message": repr(error)}}
        self.send_response(status)
        self.send_header("Content-Length", str(len(text := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST

    def log_message(self, *args):
        pass


@contextmanager
def serve(model, **flags):
    """`vllm serve`, with its flags as `EngineArgs`. It yields the server, which has a `url` and an `llm`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.llm = LLM(str(model), **{"logprobs_mode": "processed_logprobs", **flags})
        server.lock, server.url = threading.Lock(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def trainer_init(init_info):
    return SimpleNamespace(group=SimpleNamespace())


def packed_nccl_broadcast_producer(iterator, group, src, post_iter_func):
    for item in iterator:
        _WIRE.put(post_iter_func(item).detach().clone())


@contextmanager
def installed():
    """Give TRL's modules what they would have imported from vLLM."""

    def is_vllm_available(min_version="0"):
        return Version(VERSION) >= Version(min_version)

    def init_communicator(self, device, connect=vllm_client.VLLMClient.init_communicator):
        # The client asks for CUDA, but touches it only if given a card's number.
        connect(self, "cuda")

    in_process = {kind.__name__: kind for kind in (LLM, SamplingParams, StructuredOutputsParams)}
    of_the_client = {
        "get_ip": lambda: "127.0.0.1",
        "open_trainer_endpoint": trainer_init,
        "packed_nccl_broadcast_producer": packed_nccl_broadcast_producer,
        **{name: True for name in vars(vllm_client) if name.startswith("_HAS_")},
    }
    with (
        mock.patch.multiple(vllm_generation, create=True, is_vllm_available=is_vllm_available, **in_process),
        mock.patch.multiple(vllm_client, create=True, is_vllm_available=is_vllm_available, **of_the_client),
        mock.patch.object(vllm_client.VLLMClient, "init_communicator", init_communicator),
        mock.patch.object(grpo_trainer, "is_vllm_available", is_vllm_available),
        # TRL also sets RANK and the like, which would make later trainers in this process look for others.
        mock.patch.dict(os.environ, NO_PROXY="127.0.0.1"),
    ):
        yield
