"""Ranking answers and images, and counting questions."""
