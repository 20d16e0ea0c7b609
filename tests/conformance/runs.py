"""Making and reading run folders."""

import json
import re
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from safetensors.torch import load_file

from hf_rlft import api
from hf_rlft.runs import results as intervals

_VARIES = re.compile(r"(time|per_second|^cache/.*(hits|misses|hit_rate|size))$")


@contextmanager
def few_resamples():
    """For tests that ask whether two runs have the same intervals, and not whether those are good ones."""
    with patch.multiple(intervals, _RESAMPLES=40, _MOST_EXAMPLES_KEPT=-1):
        yield


def without_samples():
    """Leave out the samples of reports and cards that a test does not read. They are a fifth of a tiny run's time."""
    get_system = api.get_system
    no_samples = {"samples": lambda *args: [], "card": None}
    return patch.object(api, "get_system", lambda name: replace(get_system(name), **no_samples))


def final_weights(folder, stage="*"):
    paths = sorted(folder.glob(f"{stage}/final/**/*.safetensors"))
    assert paths
    return {f"{path.relative_to(folder)}:{name}": value for path in paths for name, value in load_file(path).items()}


def untimed_metrics(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in _with_lookups(line).items() if not _VARIES.search(key)} for line in lines]


def _with_lookups(line):
    """A reward's cache is empty after a resume, so only the sum of its hits and misses can be the same."""
    names = [key.removesuffix("misses") for key in line if key.startswith("cache/") and key.endswith("misses")]
    return line | {f"{name}lookups": line[f"{name}hits"] + line[f"{name}misses"] for name in names}


def results(folder):
    return json.loads((folder / "results.json").read_text())
