"""Train an agent to find a pictured goal on made-up aerial images. Usage: python examples/geo.py OUT_DIR"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import set_seed

import hf_rlft
from hf_rlft.geo import GASPConfig, GASPTrainer, GeoAgent, GeoPPOConfig, GeoPPOTrainer, draw_landscape, load_data


def arrival(before, after, revisited):
    """A reward scores each move, from the distances to the goal before and after it."""
    return 2.0 * (after == 0)


def main(output_dir: str) -> None:
    set_seed(0)
    with TemporaryDirectory() as folder:
        for seed in range(12):
            draw_landscape(seed, side=96).save(Path(folder, f"{seed}.png"))
        data = load_data(folder, patch_size=8, grid_size=3)

    # Three moves visit three of the eight other cells, so an agent that sees nothing finds 0.375 of goals at best.
    agent = GeoAgent.from_dataset(data["train"], budget=3, hidden_size=16, num_hidden_layers=1, sight_size=8)
    common = {"output_dir": output_dir, "save_strategy": "no", "logged_trajectories": 0, "disable_tqdm": True}
    splits = {"train_dataset": data["train"], "eval_dataset": data["test"]}

    args = GASPConfig(max_steps=70, per_device_train_batch_size=64, learning_rate=2e-2, **common)
    pretrainer = GASPTrainer(agent, args, **splits)
    scores = {"before training": pretrainer.evaluate()}
    pretrainer.train()
    scores["after pretraining"] = pretrainer.evaluate()

    trainer = GeoPPOTrainer(agent, GeoPPOConfig(max_steps=80, learning_rate=5e-3, **common), reward=arrival, **splits)
    trainer.train()
    scores["after PPO"] = trainer.evaluate()
    trainer.save_model(output_dir)

    for when, metrics in scores.items():
        print(f"Share of goals found on held-out images {when}: {metrics['eval_success_ratio']:.3f}")
    search = hf_rlft.load(output_dir)(draw_landscape(99, side=96), seed=0)
    print(f"On a new image, the agent looks for cell {search.goal} along {search.path}.")


if __name__ == "__main__":
    main(sys.argv[1])
