"""Active geo-localization: find a pictured goal on a grid of aerial patches (GOMAA-Geo, arXiv 2406.01917)."""
