"""Telling which patch is the goal, where nobody says when the agent has arrived.

An episode ends on arrival, so no agent has learnt to recognise its goal. This compares pixels, so serves any agent.
"""

import numpy as np
from scipy.ndimage import gaussian_filter

from hf_rlft.geo.data.goals import SHIFTED

# Log-odds of the same ground, by the best correlation. A fit to one date is far too strict for two, so these are set
# by hand. `benchmarks/geo_naming.py` checks that the confidence is earned.
_SLOPE, _INTERCEPT = 18.0, -7.0
# The agent never allows for a goal that it has walked over, so its beliefs are taken with some doubt.
_DOUBT = 0.1
# A search stops on a patch that has this chance of being the goal.
ENOUGH = 0.95


def likeness(goal: np.ndarray, patches: np.ndarray) -> np.ndarray:
    """Return each patch's best correlation `(N,)` with the goal's detail, over small shifts. Pixels are `(H, W, 3)`."""
    side, reach = len(goal), round(SHIFTED.shift * len(goal))
    grey = np.concatenate([goal[None], patches]).mean(axis=-1)
    # Broad shading would match by chance, and the finest grain differs between captures.
    detail = gaussian_filter(grey, side / 50, axes=(1, 2)) - gaussian_filter(grey, side / 16, axes=(1, 2))
    middle = _unit(detail[0, reach : side - reach, reach : side - reach])
    windows = np.lib.stride_tricks.sliding_window_view(detail[1:], middle.shape, axis=(1, 2))
    step = max(1, reach // 8)
    return np.array([(_unit(some[::step, ::step]) * middle).sum(axis=(-2, -1)).max() for some in windows])


def _unit(pictures: np.ndarray) -> np.ndarray:
    centred = pictures - pictures.mean(axis=(-2, -1), keepdims=True)
    return centred / (np.sqrt(np.square(centred).sum(axis=(-2, -1), keepdims=True)) + 1e-6)


def goal_chances(path: list[int], beliefs: np.ndarray, likenesses: np.ndarray) -> np.ndarray:
    """Return the chance that each cell is the goal, given that one is.

    Args:
        beliefs: Shape `(moves, C)`: the agent's before each move, which rule out the cells that it has visited.
        likenesses: For each cell of the path.
    """
    cells = beliefs.shape[1]
    doubted, chances, elsewhere = (1 - _DOUBT) * beliefs + _DOUBT / cells, np.zeros(cells), 1.0
    for step, cell in enumerate(path):
        if cell not in path[:step]:
            prior = doubted[step - 1, cell] if step else 1 / cells
            chances[cell] = elsewhere * prior * np.exp(_SLOPE * likenesses[step] + _INTERCEPT)
            elsewhere *= 1 - prior
    unseen = (doubted[-1] if len(beliefs) else np.ones(cells)) * ~np.isin(np.arange(cells), path)
    chances += elsewhere * unseen / (unseen.sum() or 1)
    return chances / chances.sum()


def name_goal(path: list[int], beliefs: np.ndarray, likenesses: np.ndarray) -> tuple[int, int, float]:
    """Return the moves until the agent's cell has `ENOUGH` of a chance, or else all; the likeliest; its chance."""
    for moves in range(len(path)):
        chances = goal_chances(path[: moves + 1], beliefs[:moves], likenesses)
        if chances[path[moves]] >= ENOUGH:
            break
    return moves, int(chances.argmax()), float(chances.max())
