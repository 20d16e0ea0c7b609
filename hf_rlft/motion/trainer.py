"""Trainers whose validation also measures motions or captions."""

from hf_rlft.trainers.grpo import GRPOTrainer
from hf_rlft.trainers.measuring import MeasuringTrainer
from hf_rlft.trainers.ppo import PPOTrainer
from hf_rlft.trainers.sft import WeightedSFTTrainer


class MotionSFTTrainer(MeasuringTrainer, WeightedSFTTrainer):
    pass


class MotionGRPOTrainer(MeasuringTrainer, GRPOTrainer):
    pass


class MotionPPOTrainer(MeasuringTrainer, PPOTrainer):
    pass
