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
    """Return the splits `train`, `validation` and `test`, with the columns `id`, `captions` and `features`.

    A clip's `features` have a row for each frame, and are not normalised. `features_to_joints` turns them into joints.

    In HumanML3D's layout, the clips are read as the published loaders read them:

    - A caption with a time range makes a clip of its own. A range that runs past its clip is cut, and counted.
    - A clip is kept if it has 40 to 199 frames, or 24 to 199 in KIT-ML.
    - A clip with NaN in every frame, such as HumanML3D's 007975, is left out and listed. So is an id in KIT-ML's lists
      that has no features or no captions. The published loaders pass over any clip that they cannot read, so the
      paper-size recipes also set `skip_invalid`.
    - A list may write `000123` as `000123.npy` or `123`. Clips that are on no list are counted.
    - An id may be listed once, and a mirror (`M000123`) must be in its original's split.
    - `Mean.npy` and `Std.npy` are not read, because each model keeps its own statistics.

    Args:
        source: A folder of BVH files with a table of captions, a folder in HumanML3D's layout, prepared data, a Hub
            dataset, or `procedural` or `procedural_sliding` for made-up clips.
        options: `skip_invalid`, and the fields of `MotionDataConfig`.
    """
    return load_splits(READER, source, **options)
