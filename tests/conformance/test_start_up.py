"""Generating takes far less time than importing, so it must not import what only training needs."""

import json
import subprocess
import sys

from tests.launching import ROOT

OF_TRAINING = {"hf_rlft.runs.pipeline", "hf_rlft.trainers.base", "evaluate", "deepspeed"}
HEAVY = OF_TRAINING | {"trl", "datasets", "pandas", "bitsandbytes", "matplotlib", "scipy.signal", "scipy.stats"}
SCRIPT = """
import gc, json, sys
import hf_rlft
from hf_rlft.cli import main

commands, imported, frozen = json.loads(sys.argv[1]), {}, gc.get_freeze_count()
hf_rlft.load(commands["motion"][1])("a person walks")
assert gc.isenabled() and gc.get_freeze_count() <= frozen, "a library leaves the collector as it found it"
for name, command in commands.items():
    main(command)
    imported[name] = list(sys.modules)
print(json.dumps(imported))
"""


def test_generating_imports_nothing_that_only_training_needs(cases, tmp_path):
    # One process serves them all, so the lightest go first.
    names = ["motion", "motion_captioning", "text", "online_dt", "geo", "dialog", "summarization"]
    commands = {
        name: ["generate", case.unbroken, case.example[0], "--output", tmp_path / f"{name}-{case.example[1]}"]
        for name, case in zip(names, map(cases, names), strict=True)
    }
    of_motion = {suffix: [*commands["motion"][:-1], tmp_path / f"walk{suffix}"] for suffix in (".glb", ".gif")}
    command = [sys.executable, "-c", SCRIPT, json.dumps(of_motion | commands, default=str)]

    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)

    assert finished.returncode == 0, finished.stderr[-4000:]
    imported = json.loads(finished.stdout.splitlines()[-1])
    assert "peft" in imported["motion"] and (tmp_path / "walk.glb").exists()
    for name in names:
        assert (HEAVY if "motion" in name else OF_TRAINING).intersection(imported[name]) == set(), name
