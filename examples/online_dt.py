"""Train an Online Decision Transformer in an environment of your own: python examples/online_dt.py OUT_DIR

It first learns from the episodes of a timid controller, and then improves on that controller by acting.
"""

import sys
import tempfile

import gymnasium
import numpy as np
from transformers import EarlyStoppingCallback, set_seed

from hf_rlft import load
from hf_rlft.online_dt import (
    OfflineDTConfig,
    OfflineDTTrainer,
    OnlineDT,
    OnlineDTTrainer,
    OnlineDTTrainingConfig,
    load_data,
)


class Crosswind(gymnasium.Env):
    """Pays for steering against a wind that blows from the left or the right, for four steps."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.blow(), {}

    def step(self, action):
        reward = float(-self.wind * action[0])
        return self.blow(), reward, False, False, {}

    def blow(self):
        self.wind = self.np_random.choice([-1, 1])
        return np.float32([self.wind])


def timid(observation):
    return -observation * np.random.uniform(0, 0.4)


output_dir = sys.argv[1]
set_seed(0)
data = load_data(Crosswind, policy=timid, episodes=32, max_episode_steps=4)
model = OnlineDT.from_dataset(
    data["train"], hidden_size=16, num_hidden_layers=1, num_attention_heads=1, dropout=0, context_length=1, eval_rtg=4
)
splits = {"train_dataset": data["train"], "eval_dataset": data["validation"]}
shared = {"per_device_train_batch_size": 64, "learning_rate": 5e-3, "lr_scheduler_type": "constant"}

with tempfile.TemporaryDirectory() as checkpoints:
    offline = OfflineDTTrainer(model, OfflineDTConfig(checkpoints, max_steps=60, **shared), **splits)
    offline.train()
    offline.save_optimizers(checkpoints)
    before = offline.evaluate(data["test"])["eval_return"]

    rounds = {"replay_size": 32, "episodes_per_round": 32, "updates_per_round": 15, "online_rtg": 5}
    args = OnlineDTTrainingConfig(checkpoints, max_steps=300, eval_strategy="steps", eval_steps=60, **rounds, **shared)
    online = OnlineDTTrainer(model, args, callbacks=[EarlyStoppingCallback(2, 0.05)], **splits)
    online.load_optimizers(checkpoints)
    online.train()
    after = online.evaluate(data["test"])["eval_return"]
    online.save_model(output_dir)

print(f"Held-out return, of at most 4: {before:.2f} after the offline stage, and {after:.2f} after the online stage.")
print("In a wind from the left, the saved policy steers", load(output_dir).act([1.0]))
