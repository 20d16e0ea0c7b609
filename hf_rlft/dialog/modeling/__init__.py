"""The two bots and their parts."""
