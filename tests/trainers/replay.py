"""Replaying our trainer's completions into stock TRL."""

import copy

import torch
import trl

import hf_rlft
from tests import tiny
from tests.trainers.setups import make_trainer

ACCUMULATE = {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 4}


class Recording(hf_rlft.GRPOTrainer):
    def _generate_single_turn(self, *args, **kwargs):
        # Even if sampling falls back, it must leave the shuffle that follows as the replay will find it.
        with torch.random.fork_rng():
            output = super()._generate_single_turn(*args, **kwargs)
        self.tape.append(copy.deepcopy(output))
        return output


class Replaying(trl.GRPOTrainer):
    def _generate_single_turn(self, *args, **kwargs):
        return copy.deepcopy(self.tape.pop(0))


def weights(model):
    return torch.cat([p.detach().cpu().double().flatten() for p in model.parameters() if p.requires_grad])


def train(kind, tape, folder, make_model, settings, make_arguments):
    trainer = make_trainer(folder, settings, kind, model=make_model(), **make_arguments())
    trainer.tape, before = tape, weights(trainer.model)
    trainer.train()
    return trainer, weights(trainer.model) - before


def distance(change, reference):
    assert reference.norm() > 0
    return float((change - reference).norm() / reference.norm())


def compare(folder, make_model, settings, make_arguments=dict, fallbacks=()):
    ours, our_change = train(Recording, [], folder, make_model, settings, make_arguments)
    theirs, their_change = train(Replaying, list(ours.tape), folder, make_model, settings, make_arguments)
    assert sorted(ours.rollouts.fallbacks) == list(fallbacks)
    assert distance(our_change, their_change) < 1e-4
    return ours, theirs


def lora(name="llama"):
    return lambda: tiny.with_lora(tiny.model(name))
