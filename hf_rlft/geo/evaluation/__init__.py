"""Fixed tasks, baselines, and the rows of the results."""
