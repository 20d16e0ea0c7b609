"""What we add to the paper's method. Each is off until its key is set."""
