"""Learning from human dialogs, and then from self-play."""
