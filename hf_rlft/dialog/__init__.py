"""Cooperative visual dialog: a questioner and an answerer that learn together (arXiv 2107.05250)."""
