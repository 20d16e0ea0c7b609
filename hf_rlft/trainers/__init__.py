"""Subclasses of TRL's trainers."""
