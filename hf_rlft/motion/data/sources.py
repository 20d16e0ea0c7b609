"""Reading a data set in any of our layouts."""

from functools import partial
from pathlib import Path
from typing import Any

from datasets import DatasetDict

from hf_rlft.errors import InputError
from hf_rlft.motion.data.bvh_folder import bvh_files, find_table, is_table, read_bvh_folder
from hf_rlft.motion.data.humanml3d import read_humanml3d
from hf_rlft.motion.data.procedural import procedural_clips
from hf_rlft.motion.data.reading import MotionDataConfig
from hf_rlft.runs.data import load_splits
from hf_rlft.runs.system import Data, DataReader

_LAYOUTS = (
    "Give a folder of BVH files with a table of captions, or one in HumanML3D's layout: "
    "train.txt, val.txt, test.txt, new_joint_vecs/ID.npy and texts/ID.txt."
)


def read_raw(path: Path, skip_invalid: bool, config: MotionDataConfig) -> Data:
    """Read a folder in HumanML3D's layout, a folder of BVH files, or the table of captions in one."""
    table = Path(config.captions).expanduser() if config.captions else None
    if path.is_file() and is_table(path):
        path, table = path.parent, path
    if not path.is_dir():
        raise InputError(f"{path}: is not a folder. {_LAYOUTS}")
    names = {child.name.lower() for child in path.iterdir()}
    if (table or "new_joint_vecs" not in names) and bvh_files(path):
        if table and not table.exists() and (path / table).exists():
            table = path / table
        return read_bvh_folder(path, table or find_table(path), skip_invalid, config)
    if table or names.isdisjoint({"new_joint_vecs", "texts", "train.txt"}):
        raise InputError(f"{path}: holds no BVH file{'' if table else ', and no train.txt'}. {_LAYOUTS}")
    return read_humanml3d(path, skip_invalid, config.mirror)


READER = DataReader(
    name="motion",
    data_config=MotionDataConfig,
    built_in_data={"procedural": procedural_clips, "procedural_sliding": partial(procedural_clips, sliding=True)},
    read_raw=read_raw,
    columns=("id", "captions", "features"),
)


def load_data(source: str | Path, **options: Any) -> DatasetDict:
    """Return splits of clips, with the columns `id`, `captions` and `features`.

    Args:
        source: A folder of BVH files with a table of captions, a folder in HumanML3D's layout, prepared data, a Hub
            dataset, or `procedural` or `procedural_sliding` for made-up clips.
        options: `skip_invalid`, and the fields of `MotionDataConfig`.
    """
    return load_splits(READER, source, **options)
