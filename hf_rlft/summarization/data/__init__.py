"""Documents and their summaries, from files to a `datasets.Dataset`."""
