"""Rewards and costs, as callables that TRL's trainer and ours both take."""
