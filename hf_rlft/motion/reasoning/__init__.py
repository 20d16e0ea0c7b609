"""Chains of thought: their files, a maker of templated ones, and the examples that they become."""
