"""Record the medium-quality episodes that the Online Decision Transformer's results are on, beside Hopper's.

    python benchmarks/online_dt_sets.py Walker2d-v5 data/walker2d
    python benchmarks/online_dt_sets.py MountainCarContinuous-v0 data/mountain_car

A MuJoCo task is played by a small PPO policy whose training is stopped early. The mountain car, whose only positive
reward is at the goal, is driven by a weak and noisy script that seldom gets there.
"""

import argparse
from collections import deque
from collections.abc import Callable
from statistics import fmean

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from hf_rlft.online_dt import load_data

Policy = Callable[[np.ndarray], np.ndarray]
# The return at which PPO is stopped, and the number of episodes that are then recorded.
TASKS = {"Walker2d-v5": (1500, 300), "HalfCheetah-v5": (1500, 150), "Ant-v5": (1000, 200)}
ENVIRONMENTS, HORIZON, GAMMA, LAMBDA = 16, 256, 0.99, 0.95


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def half_trained_policy(env_id: str, enough: float) -> Policy:
    torch.manual_seed(0)
    wrappers = gymnasium.wrappers.vector
    envs = gymnasium.make_vec(env_id, ENVIRONMENTS, "sync", vector_kwargs={"copy": False})
    envs = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(envs))
    statistics, envs = envs.obs_rms, wrappers.NormalizeReward(envs, GAMMA)
    size, width = envs.single_observation_space.shape[0], envs.single_action_space.shape[0]
    actor, critic, log_std = mlp(size, width), mlp(size, 1), nn.Parameter(torch.full((width,), -0.8))
    actor[-1].weight.data *= 0.01
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters(), log_std], 5e-4, fused=True)

    def log_prob(states: Tensor, actions: Tensor) -> Tensor:
        return (-(((actions - actor(states)) / log_std.exp()) ** 2) / 2 - log_std).sum(dim=-1)

    observation, returns, played = envs.reset(seed=0)[0], deque([-np.inf], 30), 0
    while fmean(returns) < enough:
        steps = []
        with torch.no_grad():
            for _ in range(HORIZON):
                state = torch.tensor(observation, dtype=torch.float32)
                action = actor(state) + log_std.exp() * torch.randn(ENVIRONMENTS, width)
                observation, reward, terminated, truncated, info = envs.step(action.clamp(-1, 1).numpy())
                steps.append((state, action, *(torch.tensor(x).float() for x in (reward, terminated, truncated))))
                returns.extend(info["episode"]["r"][info["_episode"]] if "episode" in info else [])
            states, actions, rewards, terminated, truncated = map(torch.stack, zip(*steps, strict=True))
            values = critic(torch.cat([states, torch.tensor(observation, dtype=torch.float32)[None]]))[..., 0]
            advantages = rewards + GAMMA * (1 - terminated) * values[1:] - values[:-1]
            ended = terminated.maximum(truncated)
            for step in reversed(range(HORIZON - 1)):
                advantages[step] += GAMMA * LAMBDA * (1 - ended[step]) * advantages[step + 1]
            # The step after an episode's end only resets its environment.
            real = ended.roll(1, dims=0) == 0
            states, actions, targets = states[real], actions[real], (advantages + values[:-1])[real]
            advantages, before = advantages[real], log_prob(states, actions)
            advantages = (advantages - advantages.mean()) / advantages.std()
        for rows in (rows for _ in range(8) for rows in torch.randperm(len(states)).chunk(8)):
            ratio = (log_prob(states[rows], actions[rows]) - before[rows]).exp()
            gain = torch.minimum(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows]).mean()
            optimizer.zero_grad()
            ((critic(states[rows])[:, 0] - targets[rows]).square().mean() - gain).backward()
            optimizer.step()
        played += HORIZON * ENVIRONMENTS
        print(f"{played} steps: return {fmean(returns):.0f}", end="\r", flush=True)

    @torch.no_grad()
    def act(observation: np.ndarray) -> np.ndarray:
        state = torch.tensor((observation - statistics.mean) / np.sqrt(statistics.var + 1e-8), dtype=torch.float32)
        return (actor(state) + log_std.exp() * torch.randn(width)).clamp(-1, 1).numpy()

    return act


def weak_driver() -> Policy:
    """It pushes the way that the car rolls, but far too gently, and with much noise."""
    generator = np.random.default_rng(0)
    return lambda observation: (0.03 * np.sign(observation[1:]) + 0.5 * generator.normal(size=1)).clip(-1, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("env_id", choices=[*TASKS, "MountainCarContinuous-v0"])
    parser.add_argument("output", help="a folder, which `--data` then takes")
    args = parser.parse_args()
    enough, episodes = TASKS.get(args.env_id, (None, 100))
    policy = half_trained_policy(args.env_id, enough) if enough else weak_driver()
    logged = load_data(args.env_id, policy=policy, episodes=episodes)["train"]
    returns = [sum(rewards) for rewards in logged["rewards"]]
    print(f"\nReturns: mean {fmean(returns):.0f}, least {min(returns):.0f}, most {max(returns):.0f}")
    print(f"{sum(map(len, logged['rewards']))} steps; {sum(logged['terminated'])} episodes ended before the time limit")
    rows = logged.map(
        lambda row: {
            "observations": np.reshape(row["states"], (len(row["rewards"]), -1)),
            "actions": np.reshape(row["actions"], (len(row["rewards"]), -1)),
            "env_id": args.env_id,
        },
        remove_columns=["states", "environment", "seed"],
    )
    rows.to_parquet(f"{args.output}/episodes.parquet")


if __name__ == "__main__":
    main()
