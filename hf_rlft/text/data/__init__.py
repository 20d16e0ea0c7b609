"""TRL's dataset formats, from files or the Hub."""
