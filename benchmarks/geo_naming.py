"""How often an agent names the right patch when it is not told of its arrival, and whether its confidence is earned.

    python benchmarks/geo_naming.py outputs/small path/to/images --split test
    python benchmarks/geo_naming.py outputs/small path/to/images --split train --fit

`--fit` also prints the slope and the intercept that `geo/extensions/recognition.py` would have on this split.
"""

import argparse

import numpy as np
import torch
from scipy.optimize import minimize

from hf_rlft.geo import GeoAgent, load_data
from hf_rlft.geo.data.atlas import Tasks, fixed_tasks
from hf_rlft.geo.data.goals import SHIFTED
from hf_rlft.geo.extensions.recognition import likeness, name_goal
from hf_rlft.geo.modeling import AgentPolicy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--split", default="test")
    parser.add_argument("--episodes", type=int, default=1200)
    parser.add_argument("--fit", action="store_true")
    args = parser.parse_args()
    agent = GeoAgent.from_pretrained(args.model)
    images = load_data(args.data, **vars(agent.embedding))[args.split]
    atlas = agent.atlas_of(images)
    tasks = fixed_tasks(atlas, None, args.episodes, seed=0)
    tasks = atlas.altered(tasks, SHIFTED, 0, torch.arange(len(tasks)))
    # The goals of an image's other date are cut from that image.
    own = torch.tensor([atlas.names.index(name) for name in images["goal_id"]])[atlas.images[tasks.areas]]
    unending = Tasks(tasks.areas, tasks.starts, torch.full_like(tasks.goals, -1), atlas.goal_features(tasks))
    policy, named, seen = AgentPolicy(agent, atlas, unending), [], []
    for row, (path, goal) in enumerate(zip(policy.play().paths(), atlas.goal_pixels(tasks), strict=True)):
        places = atlas.corners[tasks.areas[row]] + atlas.grid.places[path]
        alike = likeness(goal, atlas.require_pictures().cut(own[row].expand(len(path)), places))
        _, cell, chance = name_goal(path, policy.log_beliefs[row].exp().numpy(), alike)
        named.append((cell == tasks.goals[row].item(), chance))
        seen += zip(alike, np.equal(path, tasks.goals[row].item()), strict=True)

    right, chances = np.array(named).T
    print(f"Named rightly: {right.mean():.3f} of {len(right)}, with a mean confidence of {chances.mean():.3f}")
    for low, high in ((0, 0.5), (0.5, 0.9), (0.9, 1.01)):
        if (within := (low <= chances) & (chances < high)).any():
            share, confidence = within.mean(), chances[within].mean()
            print(
                f"  confidence from {low}: {share:.2f} of all, {confidence:.2f} sure, {right[within].mean():.2f} right"
            )
    if args.fit:
        alike, is_goal = np.array(seen).T
        fitted = minimize(lambda w: np.logaddexp(0, (1 - 2 * is_goal) * (w[0] * alike + w[1])).mean(), [10, -5]).x
        print(f"Slope {fitted[0]:.1f}, intercept {fitted[1] - np.log(is_goal.mean() / (1 - is_goal.mean())):.1f}")


if __name__ == "__main__":
    main()
