"""How well an NLI model's `unsupported` tells references from the same references with two names swapped.

python -m benchmarks.unsupported DATA MODEL [MODEL ...]
"""

import argparse
import time

import numpy as np

from hf_rlft.summarization import Unsupported, load_data
from hf_rlft.summarization.data.text import mentions


def swap_speakers(document: str, summary: str) -> str | None:
    """Exchange the first two speakers that the summary names, if it names two."""
    speakers = dict.fromkeys(line.partition(":")[0].strip() for line in document.splitlines() if ":" in line)
    names = [name for name in speakers if mentions(name, summary)][:2]
    if len(names) < 2:
        return None
    places = [(span, other) for name, other in (names, names[::-1]) for span in mentions(name, summary)]
    for (start, end), other in sorted(places, reverse=True):
        summary = summary[:start] + other + summary[end:]
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Chats with a line `NAME: TEXT` for each turn, and their summaries.")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--chats", type=int, default=100)
    args = parser.parse_args()

    validation = load_data(args.data)["validation"]
    rows = [(row["document"], row["summary"], swap_speakers(row["document"], row["summary"])) for row in validation]
    documents, references, swapped = map(list, zip(*[row for row in rows if row[2]][: args.chats], strict=True))
    for name in args.models:
        cost, start = Unsupported(name), time.process_time()
        true, false = (np.array(cost(documents, texts, document=documents)) for texts in (references, swapped))
        seconds = (time.process_time() - start) / (2 * len(documents))
        print(
            f"{name}: references {true.mean():.2f}, swapped {false.mean():.2f}. Of {len(documents)} swapped summaries, "
            f"{(false > true).sum()} score worse and {(false < true).sum()} better. {seconds:.2f} CPU s a summary.",
            flush=True,
        )


if __name__ == "__main__":
    main()
