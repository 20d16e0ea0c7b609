"""Weights that the people who share a folder can read."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def following_the_umask(args: Any, output_dir: str | None) -> Iterator[None]:
    """Around `save_model`. safetensors makes its files private, so give them the mode of the config beside them."""
    folder = Path(output_dir or args.output_dir)

    def weights() -> set[tuple[Path, int]]:
        paths = [*folder.glob("*.safetensors"), *folder.glob("ref/*.safetensors")] if args.should_save else []
        return {(path, path.stat().st_mtime_ns) for path in paths}

    before = weights()
    yield
    for path, _ in weights() - before:
        for config in folder.glob("*config.json"):
            with suppress(PermissionError):
                shutil.copymode(config, path)
