"""Compiling the backend, once for each version of its source and of torch. `python -m` of this module does it early."""

import hashlib
import os
import shutil
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_name("backend.cpp")


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "c++")) is not None


def build() -> str:
    """Build and load the backend. Returns the path of its library."""
    from torch.utils import cpp_extension

    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR", cpp_extension.get_default_build_root()), f"sim_{digest}")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "build.lock"):
        if (library := folder / "sim.so").exists():
            torch.ops.load_library(str(library))
        else:
            # torch's own lock, which a killed build leaves behind, and which it would wait on for ever.
            (folder / "lock").unlink(missing_ok=True)
            cpp_extension.load(
                "sim", [str(SOURCE)], extra_cflags=["-O0", "-w"], build_directory=str(folder), is_python_module=False
            )
    return str(library)


if __name__ == "__main__":
    build()
