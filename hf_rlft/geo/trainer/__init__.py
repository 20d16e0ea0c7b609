"""Pretraining on random walks, and PPO."""
