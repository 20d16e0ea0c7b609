"""The settings for reading motion files."""

from dataclasses import dataclass, field

from hf_rlft.errors import InputError, suggest

UP_AXES = ("x", "y", "z", "-x", "-y", "-z")
_CHOICES = {"skeleton": ("humanml3d", "kit"), "up_axis": ("auto", *UP_AXES), "first_frame": ("auto", "keep", "drop")}


@dataclass
class MotionDataConfig:
    """Only `mirror` applies to a folder in HumanML3D's layout. The rest are for BVH files and joint positions."""

    mirror: bool = field(
        default=False, metadata={"help": "Add a left-right mirror of each clip that has none, in the same split."}
    )
    captions: str | None = field(
        default=None, metadata={"help": "The CSV or TSV table of captions. By default, the one in the folder."}
    )
    skeleton: str = field(
        default="humanml3d", metadata={"help": "The features to make from a folder of BVH files: humanml3d or kit."}
    )
    joint_map: dict[str, str] | str | None = field(
        default=None,
        metadata={"help": "Our joint names to the files' own, or a YAML or JSON file of them. Others are guessed."},
    )
    up_axis: str = field(
        default="auto", metadata={"help": "x, y, z, -x, -y or -z. With auto, it is guessed for each file."}
    )
    fps: float | None = field(
        default=None, metadata={"help": "The files' frame rate, where `Frame Time` is wrong or a .npy has another."}
    )
    first_frame: str = field(
        default="auto", metadata={"help": "keep, drop, or auto, which drops it where it is an added rest pose."}
    )
    validation_share: float = field(
        default=0.05, metadata={"help": "The share of files to validate on, where the table has no split column."}
    )
    test_share: float = field(default=0.15, metadata={"help": "The share of files to test on, likewise."})
    split_seed: int = field(default=0, metadata={"help": "The seed of that split."})

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            value = str(getattr(self, key)).lower().removeprefix("+").removesuffix("-ml")
            if value not in choices:
                raise InputError(f"`{key}` cannot be '{getattr(self, key)}'. {suggest(value, choices)}")
            setattr(self, key, value)
        if self.fps is not None and not 1 <= self.fps <= 2000:
            raise InputError(f"`fps` must be from 1 to 2000, but is {self.fps}.")
        if not (self.validation_share >= 0 and self.test_share >= 0 and self.validation_share + self.test_share < 1):
            raise InputError("`validation_share` and `test_share` must be 0 or more, and add up to less than 1.")
