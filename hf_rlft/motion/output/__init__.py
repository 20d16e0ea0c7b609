"""Writing a motion to a file."""
