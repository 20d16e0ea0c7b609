"""What the readers share: their settings, `.npy` files with no pickle, and an account of what they leave out."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hf_rlft.data.splits import check_shares
from hf_rlft.data.textfiles import require_size
from hf_rlft.errors import InputError, suggest, unusable
from hf_rlft.motion.data.skeleton import Skeleton, skeleton_of
from hf_rlft.runs.keys import key

logger = logging.getLogger(__name__)
UP_AXES = ("x", "y", "z", "-x", "-y", "-z")
_CHOICES = {"skeleton": ("humanml3d", "kit"), "up_axis": ("auto", *UP_AXES), "first_frame": ("auto", "keep", "drop")}


@dataclass
class MotionDataConfig:
    """How motion files are read: the flags of `hf-rlft prepare motion`, and the keys under `prepare` in a recipe.

    Only `mirror` applies to a folder in HumanML3D's layout. The other keys are for BVH files and joint positions.

    A BVH file is put on our skeleton as follows:

    - Limbs keep their directions and get our bone lengths. Our spine is spaced along the rig's spine. Fingers and twist
      bones are not used.
    - The unit does not matter, because the motion is scaled by the length of its leg.
    - Frames are resampled to the skeleton's frame rate by linear interpolation.
    - The floor is the clip's lowest point, after a toe's brief dips through it are lifted.
    - Channels may be in any order, on any joint. Position channels replace `OFFSET`, and scales are not applied.
    """

    mirror: bool = key(
        False,
        "Whether to add a left-right mirror, `MID`, of each clip `ID` that has none, in the same split. BVH files "
        "named `Mwalk`, `M_walk`, `walk_M`, `walk_mirror` or `walk_mirrored` count as the mirror of `walk`, and stay "
        "in its split.",
    )
    captions: str | None = key(
        None, "This CSV or TSV table holds the captions. Set it if the table is elsewhere, or is one of several."
    )
    skeleton: str = key("humanml3d", "BVH files are put on this skeleton, which is `humanml3d` or `kit`.")
    joint_map: dict[str, str] | str | None = key(
        None,
        "This mapping, or YAML or JSON file, gives a rig's name for each of our joints that is not guessed. Ours are "
        "`Head`, and `Left` or `Right` before `UpLeg` (hip), `Leg` (knee), `Foot` (ankle), `Arm` (shoulder), `ForeArm` "
        "(elbow), `Hand` (wrist) and, optionally, `Toe`. An entry applies to the files that have its joint.",
    )
    up_axis: str = key(
        "auto",
        "This axis points up in the files: x, y, z, -x, -y or -z. With `auto`, it is guessed for each file from the "
        "poses and the floor, with a warning if it is not y. Set it for takes that lie down throughout.",
    )
    fps: float | None = key(None, "The files have this frame rate. Set it where `Frame Time` is wrong, or for a .npy.")
    first_frame: str = key(
        "auto",
        "Set this to `keep` or `drop` a file's first frame. `auto` drops a rest pose that an exporter added, from "
        "which the body leaps to its motion, and up to 0.06 seconds of blending. Times count from the first frame "
        "that is kept.",
    )
    validation_share: float = key(0.05, "This share of the files is for validation, if the table names no splits.")
    test_share: float = key(0.15, "This share of the files is for testing, if the table names no splits.")
    split_seed: int = key(0, "This seed is hashed with each file's name, to decide which split the file falls in.")

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = str(getattr(self, name)).lower().removeprefix("+").removesuffix("-ml")
            if value not in choices:
                raise InputError(f"`{name}` cannot be '{getattr(self, name)}'. {suggest(value, choices)}")
            setattr(self, name, value)
        if self.fps is not None and not 1 <= self.fps <= 2000:
            raise InputError(f"`fps` must be from 1 to 2000, but is {self.fps}.")
        check_shares(self.validation_share, self.test_share)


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


class Omissions:
    """Collects the clips that a reader leaves out, so that they can be refused or reported together."""

    def __init__(self) -> None:
        self.invalid: list[str] = []
        self._wrong_length: list[str] = []

    def fits(self, name: str, motion: Any) -> bool:
        """Return whether features or joints have a length that their skeleton's protocol keeps, and note it if not."""
        if not (fits := len(motion) in skeleton_of(motion).frame_counts):
            self._wrong_length.append(f"{name} ({len(motion)})")
        return fits

    def refuse_invalid(self, skip: bool = False) -> None:
        if self.invalid and skip:
            logger.warning("Skipped %d of the clips, which cannot be used.", len(self.invalid))
        elif self.invalid:
            # Files of one rig share the long advice that follows a message's first line.
            shown, advised = [], set()
            for message in self.invalid:
                first_line, _, advice = message.partition("\n")
                shown.append(first_line.partition(". ")[0] if advice and advice in advised else message)
                advised.add(advice)
            raise unusable("clips", shown)

    def lines(self, skeleton: Skeleton, advice: str = "") -> list[str]:
        if not self._wrong_length:
            return list(self.invalid)
        lengths = f"{skeleton.frame_counts[0]} to {skeleton.frame_counts[-1]} frames long"
        names = ", ".join(self._wrong_length)
        reason = f"not {lengths}, as {skeleton.name}'s protocol asks"
        return [*self.invalid, f"{len(self._wrong_length)} {reason}: {names}{advice}"]
