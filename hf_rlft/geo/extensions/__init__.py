"""What we add to the paper's agent."""
