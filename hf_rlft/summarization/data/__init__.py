"""Documents and their summaries: reading them, measuring their text, and the requests that they obey."""
