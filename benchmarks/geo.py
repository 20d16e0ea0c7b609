"""Episodes a second of the geo agent: batched with a cache, beside one at a time with none. Run it on an idle machine.

    python benchmarks/geo.py                   # the agent of geo/small, with random weights, on drawn images
    python benchmarks/geo.py --model DIR       # a trained one

Every way plays the same tasks with the same model and the same draws, and must take the same paths.
"""

import argparse
import time

import torch
from accelerate import PartialState

from hf_rlft.geo.data.atlas import Atlas, draw_tasks, episode_draws
from hf_rlft.geo.data.embedding import Embedder
from hf_rlft.geo.data.images import Lattice, draw_landscape
from hf_rlft.geo.modeling import AgentPolicy, GeoAgent, GeoAgentConfig


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a run folder, a model folder or a Hub id")
    parser.add_argument("--episodes", type=int, default=512, help="also the batch: a round of geo/small")
    parser.add_argument("--repeats", type=int, default=2, help="the fastest counts")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    torch.manual_seed(0)
    agent = GeoAgent.from_pretrained(args.model) if args.model else GeoAgent(GeoAgentConfig(head_size=64))
    config, embedding = agent.config, agent.embedding
    lattice = Lattice.cut(draw_landscape(0, 2 * config.grid_size * embedding.patch_size), embedding.patch_size)
    atlas = Atlas(["drawn"], [lattice.blank(1)], Embedder(embedding)(lattice.patches), config.grid_size, embedding)
    if not args.model:
        agent.fit_statistics(atlas)
    agent.to(PartialState().device)
    draws = episode_draws(0, torch.arange(args.episodes), 2 + config.budget)
    tasks = draw_tasks(atlas, None, draws[:, :2])

    def play(batch_size: int, use_cache: bool) -> tuple[float, float, list[list[int]]]:
        wall, cpu, paths = time.perf_counter(), time.process_time(), []
        for first in range(0, len(tasks), batch_size):
            rows = slice(first, first + batch_size)
            paths += AgentPolicy(agent, atlas, tasks[rows], draws[rows, 2:], use_cache).play().paths()
        return time.perf_counter() - wall, time.process_time() - cpu, paths

    ways = {
        "one at a time, no cache": (1, False),
        "batched, no cache": (args.episodes, False),
        "batched, cached": (args.episodes, True),
    }
    runs = {name: min(play(*way) for _ in range(args.repeats)) for name, way in ways.items()}
    slow_wall, slow_cpu, slow_paths = next(iter(runs.values()))
    print(f"{args.episodes} episodes on {agent.device}, {torch.get_num_threads()} threads\n")
    print("| way | episodes a second | speed-up | in CPU time | same paths |\n|---|---|---|---|---|")
    for name, (wall, cpu, paths) in runs.items():
        same = sum(path == slow for path, slow in zip(paths, slow_paths, strict=True))
        print(f"| {name} | {len(paths) / wall:.0f} | {slow_wall / wall:.1f}× | {slow_cpu / cpu:.1f}× | {same} |")
        # Rounding can tip a rare draw the other way.
        if same < 0.99 * len(paths):
            raise SystemExit(f"'{name}' took other paths, so its time means nothing.")


if __name__ == "__main__":
    main()
