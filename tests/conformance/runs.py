"""Reading run folders."""

import json

from safetensors.torch import load_file


def final_weights(folder, stage="*"):
    paths = sorted(folder.glob(f"{stage}/final/**/*.safetensors"))
    assert paths
    return {f"{path.relative_to(folder)}:{name}": value for path in paths for name, value in load_file(path).items()}


def untimed_metrics(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if not key.endswith(("time", "per_second"))} for line in lines]


def results(folder):
    return json.loads((folder / "results.json").read_text())
