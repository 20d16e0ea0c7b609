"""What the toes do on the ground. Joints have shape `(T, J, 3)`, in metres."""

import numpy as np
from scipy.ndimage import uniform_filter1d

from hf_rlft.motion.data.skeleton import skeleton_of

CONTACT_HEIGHT = 0.05
SKATING_SPEED = 0.5


def foot_skating(joints: np.ndarray) -> float:
    """Return the share of steps in which a toe slides, as GMD counts it (arXiv 2305.12577)."""
    in_contact, speeds = _steps(joints)
    sustained = uniform_filter1d(speeds, 5, axis=0, mode="constant")
    return float((in_contact & (speeds > SKATING_SPEED) & (sustained > SKATING_SPEED)).any(axis=1).mean())


def contact_share(joints: np.ndarray) -> float:
    """Return the share of steps in which a toe is on the ground. A body that floats never skates, so watch this too."""
    return float(_steps(joints)[0].any(axis=1).mean())


def contact_speed(joints: np.ndarray) -> float:
    """Return the toes' mean horizontal speed over their contacts, and 0 if they have none."""
    in_contact, speeds = _steps(joints)
    return float(speeds[in_contact].mean()) if in_contact.any() else 0.0


def _steps(joints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each toe is low at both ends of each step, and its speed, each of shape `(T − 1, 2)`."""
    skeleton = skeleton_of(joints)
    toes = joints[:, skeleton.toes]
    low = toes[..., 1] < CONTACT_HEIGHT
    return low[1:] & low[:-1], np.linalg.norm(np.diff(toes[..., [0, 2]], axis=0), axis=-1) * skeleton.fps
