"""How many rounds of a training game are the humans'."""


def human_rounds(place: int, most: int, fewest: int) -> int:
    """Count down from `most` to `fewest`, one for each place from 0, and then start again."""
    return most - place % (most - fewest + 1)
