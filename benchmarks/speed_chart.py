"""Draw `docs/speed.svg` from the table of GRPO's speed against TRL's. It measures nothing itself.

python benchmarks/speed_chart.py            # from docs/results.md
python benchmarks/speed_chart.py PAGE.md    # from another page that has the table
"""

import argparse
import re
from html import escape
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[1] / "docs"
# The background stays clear, so each colour must stand out from both white and near-black.
TEXT, BAR, EXTRA = "#767d86", "#2f81d6", "#2f81d659"
WIDTH, LEFT, RIGHT, TOP, ROW = 660, 175, 120, 62, 30


class Job(NamedTuple):
    name: str
    speed_up: float
    without_prompt_head: float


def read_jobs(page: str) -> list[Job]:
    """Return the rows of the table whose first column is `--shapes`. A job's name ends before any bracket."""
    if (table := re.search(r"^\| `--shapes` \|.*(\n\|.*)+", page, re.MULTILINE)) is None:
        raise SystemExit("The page has no table whose first column is `--shapes`.")
    header, _, *rows = ([cell.strip(" *×") for cell in line.split("|")[1:-1]] for line in table[0].splitlines())
    ratios = header.index("faster"), header.index("without TRL's prompt head")
    return [Job(row[1].partition(" (")[0], *(float(row[column]) for column in ratios)) for row in rows]


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" style="{style}">{escape(content)}</text>'


def bar(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" rx="2" fill="{colour}"/>'


def draw(jobs: list[Job]) -> str:
    """Return an SVG with a bar for each job, in order of its gain without TRL's prompt head."""
    unit, bottom = (WIDTH - LEFT - RIGHT) / max(job.speed_up for job in jobs), TOP + ROW * len(jobs)
    title = "How many times faster a GRPO step is than TRL's, on 2 CPU cores"
    shapes = [
        f"<title>{escape(title)}</title>",
        text(8, 20, title, "font-size:16px;font-weight:600"),
        text(LEFT + unit, TOP - 10, "TRL: 1×", "text-anchor:middle"),
    ]
    for row, job in enumerate(sorted(jobs, key=lambda job: job.without_prompt_head)):
        y = TOP + ROW * row
        shapes += [
            text(LEFT - 10, y + 15, job.name, "text-anchor:end"),
            bar(LEFT, y, unit * job.speed_up, 20, EXTRA),
            bar(LEFT, y, unit * job.without_prompt_head, 20, BAR),
            text(LEFT + unit * job.speed_up + 8, y + 15, f"{job.speed_up:.1f}× ({job.without_prompt_head:.1f}×)"),
        ]
    shapes += [
        f'<path d="M{LEFT + unit:.0f} {TOP - 5}V{bottom - 5}" stroke="{TEXT}" stroke-dasharray="3 3"/>',
        bar(8, bottom + 7, 14, 14, EXTRA),
        text(30, bottom + 19, "As measured. Nothing has been timed on a GPU; expect less there."),
        bar(8, bottom + 29, 14, 14, BAR),
        text(30, bottom + 41, "In brackets: without TRL's LM head over the prompt, which it skips on a GPU."),
    ]
    size = f'width="{WIDTH}" height="{bottom + 52}" viewBox="0 0 {WIDTH} {bottom + 52}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="15" fill="{TEXT}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("page", nargs="?", type=Path, default=DOCS / "results.md", help="The page with the table.")
    page = parser.parse_args().page.read_text(encoding="utf-8")
    (DOCS / "speed.svg").write_text(draw(read_jobs(page)), encoding="utf-8")


if __name__ == "__main__":
    main()
