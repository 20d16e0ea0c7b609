"""The summarizer, and how a request reaches it."""
