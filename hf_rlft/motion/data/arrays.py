"""Reading `.npy` files of numbers, with no pickle."""

from pathlib import Path

import numpy as np

from hf_rlft.data.textfiles import require_size
from hf_rlft.errors import InputError


def read_array(path: Path, if_missing: str = "Check the path.") -> np.ndarray:
    """Return a file's numbers as float32, in which one that is too large is infinite."""
    require_size(path, advice="Save one clip in each file.")
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except FileNotFoundError:
        raise InputError(f"{path}: the file is missing. {if_missing}") from None
    except Exception as error:
        # A damaged header fails in whichever of Python's parsers NumPy hands it to.
        raise InputError(f"{path}: not a NumPy array of numbers ({error}). Save it again with `numpy.save`.") from None
    if array.dtype.kind not in "fiu":
        raise InputError(f"{path}: not a NumPy array of numbers, but of {array.dtype}. Save it again as float32.")
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(np.float32)


def require_finite(path: Path, frames: np.ndarray) -> None:
    """Refuse features `(T, D)` or joints `(T, J, 3)` that hold a NaN or an infinity."""
    if not np.isfinite(frames).all():
        place = tuple(np.argwhere(~np.isfinite(frames))[0])
        found, kind = "NaN" if np.isnan(frames[place]) else "infinity", "column" if frames.ndim == 2 else "joint"
        raise InputError(f"{path}: found {found} at frame {place[0]}, {kind} {place[1]}. Export the clip again.")
