"""A user's rewards and costs. Each can be checked against a metric that its system has already."""

import torch


def words(completions, **columns):
    return [len(text.split()) for text in completions]


def frames(motions):
    return [len(motion.joints) for motion in motions]


def arrival(before, after, revisited):
    return torch.where(after == 0, 1.0, 0.0)


def novel(times_asked, **columns):
    return [float(times == 0) for times in times_asked]
