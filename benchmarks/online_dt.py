"""The Online Decision Transformer's loading and evaluation, beside the plain ways. Run it on an idle machine.

    python benchmarks/online_dt.py                 # the model of online_dt/small, with random weights, in Hopper-v5
    python benchmarks/online_dt.py --model DIR     # a trained one

Both loaders must give the same windows, and both ways of evaluating the same first rewards. A model with random
weights falls at once, so its Hopper is kept going for 300 steps.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, set_seed

from hf_rlft.online_dt.configs import OfflineDTConfig
from hf_rlft.online_dt.data.dataset import EpisodeDataConfig, to_data
from hf_rlft.online_dt.modeling import OnlineDT, OnlineDTConfig
from hf_rlft.online_dt.rewards.environment import Environment
from hf_rlft.online_dt.rewards.episodes import Episode
from hf_rlft.online_dt.trainer import OfflineDTTrainer
from hf_rlft.runs.processes import device_defaults

BATCH, UPDATES, EPISODES, LENGTH = 128, 60, 10, 350


def best_time(function: Callable[[], Any], repeats: int = 3) -> tuple[float, Any]:
    times = []
    for _ in range(repeats):
        started, result = time.perf_counter(), function()
        times.append(time.perf_counter() - started)
    return min(times), result


def small_model() -> OnlineDT:
    environment = Environment.describe("Hopper-v5", {"terminate_when_unhealthy": False}, max_episode_steps=300)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "dropout": 0}
    return OnlineDT(OnlineDTConfig(environment=environment.to_json(), context_length=4, eval_context_length=4, **sizes))


def per_sample(episodes: list[Episode], starts: torch.Tensor, length: int) -> dict[str, torch.Tensor]:
    """Cut and pad each window by itself, then collate, as a `Dataset` with `__getitem__` would."""
    windows = []
    for number, start in (divmod(start, LENGTH) for start in starts.tolist()):
        episode, steps = episodes[number], np.arange(start, start + length).clip(max=LENGTH - 1)
        window = {name: getattr(episode, name)[steps] for name in ("states", "actions", "returns_to_go")}
        windows.append(window | {"timesteps": steps})
    return torch.utils.data.default_collate(windows)


def time_loading(model: OnlineDT) -> None:
    spaces, length = model.environment.spaces, model.config.context_length
    actions = np.full((LENGTH, spaces.action.size), spaces.action.low, np.float32)
    episodes = [
        Episode(torch.randn(LENGTH, spaces.state_size).numpy(), actions, torch.rand(LENGTH).numpy()) for _ in range(425)
    ]
    data = to_data(episodes, model.environment, "The benchmark", False, EpisodeDataConfig()).splits["train"]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"save_strategy": "no", "disable_tqdm": True, **device_defaults(wants_cpu=False)}
        # A rate of 0 leaves the model as it was.
        args = OfflineDTConfig(
            folder, max_steps=UPDATES, per_device_train_batch_size=BATCH, learning_rate=0, **settings
        )
        trainer = OfflineDTTrainer(model, args, train_dataset=data)
        trainer.remove_callback(PrinterCallback)
        update = best_time(trainer.train, repeats=2)[0] / UPDATES
    starts = trainer.steps.draw_starts(BATCH, torch.Generator())
    flat, _ = best_time(lambda: [trainer.draw_batch(0) for _ in range(UPDATES)])
    looped, batches = best_time(lambda: [per_sample(episodes, starts, length) for _ in range(UPDATES)])
    torch.testing.assert_close(batches[0], trainer.steps.windows(starts, length))

    print(f"An update on {BATCH} windows of {length} steps takes {1000 * update:.1f} ms. Loading its batch:")
    for name, seconds in {"flat tensors": flat / UPDATES, "a sample at a time": looped / UPDATES}.items():
        print(f"  {name:<20}{1000 * seconds:6.2f} ms, {seconds / (update - flat / UPDATES + seconds):.1%} of an update")


def time_evaluation(model: OnlineDT) -> None:
    seeds, target = range(EPISODES), model.config.eval_rtg
    together, episodes = best_time(lambda: model.play(seeds, target), repeats=2)
    in_turn, singles = best_time(lambda: [model.play([seed], target)[0] for seed in seeds], repeats=2)
    # Rounding differs with the size of a batch, and a simulation magnifies that over a whole episode.
    np.testing.assert_allclose(*([one.rewards[:10].sum() for one in way] for way in (episodes, singles)), atol=1e-2)

    rates = [sum(map(len, way)) / seconds for way, seconds in ((episodes, together), (singles, in_turn))]
    print(f"Evaluating {EPISODES} episodes of {model.environment.id}:")
    print(f"  {'one batched pass':<20}{together:6.2f} s, {rates[0]:.0f} steps/s, {rates[0] / rates[1]:.1f}× as fast")
    print(f"  {'one at a time':<20}{in_turn:6.2f} s, {rates[1]:.0f} steps/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a run folder, a model folder or a Hub id")
    name = parser.parse_args().model
    set_seed(0)
    model = OnlineDT.from_pretrained(name) if name else small_model()
    time_loading(model)
    time_evaluation(model)
    print(f"On {model.device}, with {torch.get_num_threads()} threads.")


if __name__ == "__main__":
    main()
