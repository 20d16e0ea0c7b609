"""Rewards and costs, the words that cause a cost, and the tokens that take its blame."""
