"""Region features in HDF5 and NumPy files, read one image at a time."""

import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hf_rlft.dialog.data.visdial import read_any_json, whole_number
from hf_rlft.errors import InputError

SUFFIXES = (".h5", ".hdf5", ".npz", ".npy")


class FeatureFile:
    """A `features` array with a row for each image, or the paper's `image_features` with `pos_boxes`.

    Attributes:
        rows: By image id. `None` if the file names no ids, and so follows the order of the dialogs.
    """

    def __init__(self, path: Path, held: ExitStack) -> None:
        self.path = path
        try:
            arrays = self._open(held)
            names = {name.lower(): name for name in arrays}
            if not (name := names.get("features") or names.get("image_features")):
                raise InputError(f"{path}: has {list(arrays)}, but no `features` or `image_features`. Rename one.")
            self._features = arrays[name]
            self._spans = np.asarray(arrays[names["pos_boxes"]]) if "pos_boxes" in names else None
            ids = next((np.asarray(arrays[names[own]]) for own in ("image_id", "image_ids") if own in names), None)
        except InputError:
            raise
        except (EOFError, OSError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: cannot be read ({error}). Save plain arrays; pickles are not loaded.") from None
        shape: tuple[int, ...] = getattr(self._features, "shape", ())
        if len(shape) not in ((2, 3) if self._spans is None else (2,)):
            raise InputError(f"{path}: `{name}` has the shape {shape}. Give (images, regions, size) or (images, size).")
        if self._spans is not None and (self._spans.shape[1:] != (2,) or self._spans.max(initial=0) > shape[0]):
            raise InputError(f"{path}: `pos_boxes` must hold each image's start and end among the {shape[0]} regions.")
        self.rows = self._rows(None if ids is None else ids.astype(str if ids.dtype.kind in "OS" else ids.dtype))

    def __len__(self) -> int:
        return len(self._features if self._spans is None else self._spans)

    def __getitem__(self, row: int) -> np.ndarray:
        try:
            return np.asarray(self._features[row if self._spans is None else slice(*map(int, self._spans[row]))])
        except OSError as error:
            raise InputError(f"{self.path}, row {row}: cannot be read ({error}). Copy the file again.") from None

    def _open(self, held: ExitStack) -> Any:
        if self.path.suffix.lower() in (".npy", ".npz"):
            arrays = np.load(self.path, mmap_mode="r", allow_pickle=False)
            return {"features": arrays} if isinstance(arrays, np.ndarray) else held.enter_context(arrays)
        try:
            import h5py
        except ModuleNotFoundError:
            raise InputError(f"{self.path} needs h5py. Run `pip install 'hf-rlft[dialog]'`.") from None
        return held.enter_context(h5py.File(self.path, "r"))

    def _rows(self, stored: np.ndarray | None) -> dict[int, int] | None:
        beside = self.path.with_name(f"{self.path.stem}_ids.json")
        if stored is None and not beside.exists():
            if self._spans is not None:
                raise InputError(
                    f"{self.path} names no image ids, and their pickle is not loaded, since a pickle can run code. "
                    f'If you trust it, save its mapping as {beside.name}: {{"IMAGE_ID": ROW, ...}}.'
                )
            return None
        origin, ids = (beside, read_any_json(beside)) if stored is None else (self.path, stored.ravel().tolist())
        if not isinstance(ids, list | dict) or len(ids) != len(self):
            raise InputError(f"{origin}: must give an image id for each of the {len(self)} rows of features.")
        rows: dict[int, int] = {}
        try:
            for image, row in ids.items() if isinstance(ids, dict) else zip(ids, range(len(ids)), strict=True):
                image, row = whole_number(image, "image_id"), whole_number(row, "row")
                if not 0 <= row < len(self):
                    raise InputError(f"image {image} has row {row}, but the rows are 0 to {len(self) - 1}.")
                if rows.setdefault(image, row) != row:
                    raise InputError(f"image {image} has two rows, {rows[image]} and {row}. Keep one.")
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        return rows
