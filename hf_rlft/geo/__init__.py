"""Active geo-localization: find a pictured goal on a grid of aerial patches (GOMAA-Geo, arXiv 2406.01917).

INPUT is an aerial image, or `drawn`, to a picture of the search. It takes --start CELL, --goal CELL, --row N, --column
N, and --goal_photo FILE or --goal_text TEXT.
"""
