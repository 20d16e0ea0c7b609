"""Judging generated motion."""
