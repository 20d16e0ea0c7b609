"""The stand-in's names against vLLM's source: an installed vLLM's, or the package folder in HF_RLFT_VLLM_SOURCE."""

import ast
import importlib.util
import inspect
import os
from dataclasses import MISSING, fields
from pathlib import Path

import pytest

from tests import vllm_stand_in as stand_in

CLASSES = {
    "SamplingParams": "sampling_params.py",
    "StructuredOutputsParams": "sampling_params.py",
    "StructuredOutputsConfig": "config/structured_outputs.py",
    "EngineArgs": "engine/arg_utils.py",
    "Logprob": "logprobs.py",
    "SamplingMask": "outputs.py",
    "CompletionOutput": "outputs.py",
}
BODIES = {
    "CompletionRequest": "entrypoints/openai/completion/protocol.py",
    "GenerateRequest": "entrypoints/scale_out/token_in_token_out/protocol.py",
    "NCCLWeightTransferUpdateInfo": "distributed/weight_transfer/nccl_engine.py",
}
# What the trainer or the stand-in relies on, and a signature does not show.
TRACES = [
    ("sampling_params.py", "_validate_logit_bias", "Vocabulary size: {vocab_size}"),
    ("sampling_params.py", "clone", "deepcopy"),
    ("entrypoints/llm.py", "generate", "Sequence[SamplingParams]"),
    ("config/structured_outputs.py", None, "'guidance'"),
    ("config/load.py", None, "dummy"),
    ("config/model.py", "_apply_dict_overrides", "_update_nested"),
    ("config/vllm.py", "VllmConfig", "structured_outputs_config:"),
    ("v1/structured_output/backend_guidance.py", None, "llguidance_hf.from_tokenizer("),
    ("v1/structured_output/backend_guidance.py", "serialize_guidance_grammar", "llguidance.grammar_from("),
    ("model_executor/layers/vocab_parallel_embedding.py", "weight_loader", "== self.org_vocab_size"),
    ("model_executor/models/utils.py", "AutoWeightsLoader", "no module or parameter named"),
]


@pytest.fixture(scope="module")
def source():
    if named := os.environ.get("HF_RLFT_VLLM_SOURCE"):
        return Path(named)
    if spec := importlib.util.find_spec("vllm"):
        return Path(spec.origin).parent
    return pytest.skip("needs vLLM, or its source under HF_RLFT_VLLM_SOURCE")


def parse(path):
    return ast.parse(path.read_text())


def find(tree, name):
    kinds = ast.ClassDef | ast.FunctionDef
    return [node for node in ast.walk(tree) if isinstance(node, kinds) and node.name == name][-1]


def fields_of(path, name):
    return {node.target.id: node.value for node in find(parse(path), name).body if isinstance(node, ast.AnnAssign)}


def test_classes_have_vllms_fields_and_defaults(source):
    for name, path in CLASSES.items():
        theirs = fields_of(source / path, name)
        for ours in fields(getattr(stand_in, name)):
            if ours.name not in theirs:
                # It came with vLLM 0.34, and TRL sends it only from then.
                assert ours.name == "enable_extensible_kv_cache", name
                continue
            if name != "Logprob" and ours.default is not MISSING and isinstance(theirs[ours.name], ast.Constant):
                assert ours.default == theirs[ours.name].value, (name, ours.name)


def test_functions_take_vllms_arguments_in_its_order(source):
    llm, transfer = find(parse(source / "entrypoints/llm.py"), "LLM"), source / "distributed/weight_transfer"
    pairs = [(method, llm) for name, method in vars(stand_in.LLM).items() if not name.startswith("_")]
    pairs += [
        (stand_in.trainer_init, parse(transfer / "nccl_common.py")),
        (stand_in.packed_nccl_broadcast_producer, parse(transfer / "packed_tensor.py")),
    ]
    for function, tree in pairs:
        theirs, ours = find(tree, function.__name__).args, inspect.getfullargspec(function)
        assert [arg.arg for arg in theirs.args][: len(ours.args)] == ours.args, function
        assert {arg.arg for arg in theirs.kwonlyargs} >= set(ours.kwonlyargs), function


def test_the_server_has_vllms_routes_and_request_keys(source):
    routers = "".join(path.read_text() for path in (source / "entrypoints").rglob("*.py"))

    assert [route for route in stand_in.ROUTES if f'"{route}"' not in routers] == []
    for name, path in BODIES.items():
        assert stand_in.BODIES[name] - fields_of(source / path, name).keys() == set(), name


def test_vllm_still_has_the_behaviour_that_we_rely_on(source):
    for path, name, text in TRACES:
        tree = parse(source / path)
        assert text in ast.unparse(find(tree, name) if name else tree), (path, name)
