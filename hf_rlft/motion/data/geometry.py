"""Directions and turns. Vectors have shape `(..., 3)`."""

import numpy as np
from scipy.spatial.transform import Rotation


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def turn(vectors: np.ndarray, angles: np.ndarray | float) -> np.ndarray:
    """Turn vectors about Y. The angles broadcast against the leading dimensions."""
    x, y, z = np.moveaxis(vectors, -1, 0)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos * x + sin * z, y, cos * z - sin * x], axis=-1)


def body_frame(leftwards: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Return the matrices `(..., 3, 3)` that take +X to `leftwards`, and +Y as near to `above` as they then can."""
    x = unit(leftwards)
    z = unit(np.cross(x, above))
    return np.stack([x, np.cross(z, x), z], axis=-1)


def shortest_arc(source: np.ndarray, target: np.ndarray) -> Rotation:
    """Return the least rotations that take one set of directions to another."""
    source, target = np.broadcast_arrays(unit(source), unit(target))
    axes, scalars = np.cross(source, target), 1 + (source * target).sum(axis=-1, keepdims=True)
    # Between opposite directions, any perpendicular axis will do.
    perpendicular = np.cross(source, np.eye(3)[np.abs(source).argmin(axis=-1)])
    return Rotation.from_quat(np.concatenate([np.where(scalars < 1e-12, perpendicular, axes), scalars], axis=-1))
