"""Sampling and scoring completions: the fast path, and the plain one that it answers to."""
