"""`report.html`: a run's results, curves and samples in one file that works offline."""

import base64
import io
import re
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.recipe import Recipe
from hf_rlft.runs.results import tabulate
from hf_rlft.runs.storage import read_json, write_text
from hf_rlft.runs.system import Samples

_PLOTTED = re.compile(
    r"loss|kl|entropy|explained_variance|success_ratio|mean_token_accuracy|(rewards|costs)/.*/(mean|multiplier)|eval_[a-z0-9_]+"
)
_NOT_PLOTTED = re.compile(r"eval_(runtime|num_tokens|entropy|.*_per_second|.*_time|reward_std|frac_.*)")


def write_report(folder: RunFolder, recipe: Recipe, samples: Samples) -> None:
    records, results = folder.metrics.read(), read_json(folder.results)
    curves = {stage: _curves([record for record in records if record["stage"] == stage]) for stage in recipe.stages}
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["kind"] = lambda picture: "gif" if picture.startswith(b"GIF") else "png"
    page = environment.get_template("report.html.jinja").render(
        name=folder.path.name,
        recipe=recipe,
        split=results["split"],
        table=tabulate(results["results"]),
        tables=results.get("tables", {}),
        curves=curves,
        samples=samples,
    )
    write_text(folder.report, page)


def _curves(records: list[dict[str, Any]]) -> dict[str, bytes]:
    """Return an SVG for each metric worth watching."""
    pictures = {}
    for name in dict.fromkeys(name for record in records for name in record):
        points = [(record["step"], record[name]) for record in records if record.get(name) is not None]
        if len(points) > 1 and _PLOTTED.fullmatch(name) and not _NOT_PLOTTED.fullmatch(name):
            figure = Figure(figsize=(3.2, 2))
            figure.subplots_adjust(left=0.2, bottom=0.22, right=0.97, top=0.92)
            axes = figure.subplots()
            axes.plot(*zip(*points, strict=True), marker="." if len(points) < 20 else "")
            axes.set_xlabel("step")
            axes.spines[["top", "right"]].set_visible(False)
            figure.savefig(picture := io.BytesIO(), format="svg")
            pictures[name] = picture.getvalue()
    return pictures
