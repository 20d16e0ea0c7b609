"""Training on logged episodes, and on the policy's own."""
