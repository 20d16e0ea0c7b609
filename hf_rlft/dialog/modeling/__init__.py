"""The two bots, and how they play."""
