"""Making a dataset's splits: their names, and sharing examples out among them."""

from collections.abc import Mapping, Sized

from hf_rlft.errors import InputError, suggest

SPLITS = ("train", "validation", "test")
# What people call each of them, in lower case.
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


def check_split(name: str) -> str:
    split = {"val": "validation"}.get(name.lower(), name.lower())
    if split not in SPLITS:
        raise InputError(f"split: there is no split '{name}'. {suggest(name, SPLITS)}")
    return split


def require_splits(splits: Mapping[str, Sized], names: set[str], source: object) -> None:
    for name in sorted(names):
        if name not in splits or len(splits[name]) == 0:
            can_validate = name == "test" and len(splits.get("validation", ())) > 0
            instead = ", or use `--split validation`" if can_validate else ""
            raise InputError(f"{source}: the '{name}' split is missing or empty. Add examples to it{instead}.")


def check_shares(validation_share: float, test_share: float) -> None:
    if min(validation_share, test_share) < 0 or validation_share + test_share >= 1:
        raise InputError("`validation_share` and `test_share` must be 0 or more, and add up to less than 1.")


def assign_splits(count: int, shares: Mapping[str, float], least: int) -> list[str]:
    """Return a split for each of `count` shuffled examples: those of `shares` in their order, then `train`.

    A split with a share gets at least `least` examples, as far as that leaves one to train on.
    """
    held_out = [split for split, share in shares.items() if share for _ in range(max(least, round(share * count)))]
    return (held_out[: count - 1] + ["train"] * count)[:count]
