"""Whatever files a user has: a data set in any of our layouts, or one clip."""

from pathlib import Path

import numpy as np

from hf_rlft.motion.data.arrays import read_array
from hf_rlft.motion.data.config import MotionDataConfig
from hf_rlft.motion.data.features import features_of_every_frame
from hf_rlft.motion.data.humanml3d import read_humanml3d
from hf_rlft.runs.system import Data

__all__ = ["MotionDataConfig", "read_clip", "read_raw"]


def read_raw(path: Path, skip_invalid: bool, config: MotionDataConfig) -> Data:
    return read_humanml3d(path, skip_invalid, config.mirror)


def read_clip(path: Path, num_features: int, config: MotionDataConfig) -> np.ndarray:
    array = read_array(path)
    return array if array.ndim == 2 else features_of_every_frame(array)
