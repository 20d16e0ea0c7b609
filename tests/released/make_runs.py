"""Write `runs.tar.xz`: a tiny run of each system with its prepared data, as the first release stored them.

Run it in a checkout of commit edacd1b: `PYTHONPATH=. python path/to/make_runs.py OUTPUT_FILE`.
"""

import shutil
import sys
import tarfile
from importlib import import_module
from pathlib import Path

import numpy as np
import yaml

from hf_rlft.cli import main

HOME = Path("/tmp/first_release")


def shrink(module, name, **sizes):
    """The size of an untrained model is no part of a format, and would be most of the archive."""
    module = import_module(module)
    config = getattr(module, name)
    setattr(module, name, lambda **settings: config(**settings | sizes))


def keep_few_short_clips(folder):
    for path in folder.glob("*.txt"):
        path.write_text("\n".join(path.read_text().split()[:4]))
    for path in folder.glob("new_joint_vecs/*.npy"):
        np.save(path, np.load(path)[:40].round(2))


def make(system):
    home = HOME / system
    (scratch := home / "scratch").mkdir(parents=True)
    recipe = import_module(f"tests.{system}.conformance_cases").CASES[system][0](scratch)
    if system == "motion":
        keep_few_short_clips(Path(recipe["data"]))
    main(["prepare", system, recipe["data"], "--output_dir", str(home / "data")])
    (scratch / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"data": str(home / "data")}, sort_keys=False))
    main(["run", str(scratch / "recipe.yaml"), "--output_dir", str(home / "run")])
    kept = home / "run" / list(recipe["stages"])[-1] / "checkpoint-3"
    for folder in {scratch, *home.glob("run/*/checkpoint-*")} - {kept}:
        shutil.rmtree(folder)
    (home / "run/report.html").unlink()


if __name__ == "__main__":
    shrink("hf_rlft.motion.modeling.base", "LlamaConfig", hidden_size=16, intermediate_size=16)
    shrink("hf_rlft.summarization.modeling.base", "T5Config", d_model=8, d_kv=2, d_ff=8)
    for name in ("motion", "summarization", "dialog", "online_dt", "geo"):
        make(name)
    with tarfile.open(sys.argv[1], "w:xz", preset=9) as archive:
        for path in sorted(HOME.iterdir()):
            archive.add(path, path.name)
    shutil.rmtree(HOME)
