"""What our RL trainers add to the model card that TRL writes: the costs with their limits, and the grammar."""

import json
import math
import re
from pathlib import Path
from typing import Any

from hf_rlft.data.storage import write_text
from hf_rlft.trainers.multipliers import Multipliers

_MOST_GRAMMAR_CHARACTERS = 2000
_MOST_TOKENS_NAMED = 8
_KINDS = {
    "json_schema": "JSON that fits this schema",
    "regex": "text that matches this regular expression",
    "choices": "one of these texts",
    "parts": "these parts, in order",
}


def fenced(text: str, language: str = "") -> str:
    """Return a Markdown block that shows any text as it is, even text with backticks."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def markdown_table(table: list[list[str]]) -> str:
    """Take a header and then the lines."""
    header, *lines = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in table)
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def describe_grammar(source: dict[str, Any]) -> str:
    """Return Markdown that says what a grammar allows, given its `source`."""
    start = f"After free text up to `{source['after']}`, every" if source.get("after") else "Every"
    if "column" in source:
        return f"{start} completion follows the `{source['kind']}` in its prompt's column `{source['column']}`."
    kind = next(kind for kind in _KINDS if kind in source)
    rule = source[kind]
    if kind == "parts":
        text = "\n".join(map(_describe_part, rule))
    else:
        text = rule if isinstance(rule, str) else json.dumps(rule, ensure_ascii=False, indent=2)
    if len(text) > _MOST_GRAMMAR_CHARACTERS:
        text = f"{text[:_MOST_GRAMMAR_CHARACTERS]}\n... (grammar.json has the rest)"
    return f"{start} completion is {_KINDS[kind]}:\n\n{fenced(text)}"


def _describe_part(part: Any) -> str:
    tokens, least, most = part
    which = f"the token ids {tokens}" if len(tokens) <= _MOST_TOKENS_NAMED else f"a set of {len(tokens)} tokens"
    return f"{least if least == most else f'{least} to {most}'} from {which}"


def extend_card(card: Path, multipliers: Multipliers, grammar_source: dict[str, Any] | None) -> None:
    """Add a section for the costs and a section for the grammar, before the card's training procedure."""
    sections = []
    if multipliers.costs:
        table = [["cost", "limit on its mean", "mean over the last training batches", "within the limit"]]
        for cost, mean in zip(multipliers.costs, multipliers.recent_means(), strict=True):
            bound = f"{'at most' if cost.sign > 0 else 'at least'} {cost.sign * cost.ceiling:g}"
            figures = [f"{mean:.4g}", "yes" if cost.sign * mean <= cost.ceiling else "no"]
            # A hinge raises each row to the limit, so its mean is not the cost's.
            figures = [f"{figures[0]}, after the hinge", ""] if cost.hinge else figures
            table.append([f"`{cost.name}`", bound, *(["not measured", ""] if math.isnan(mean) else figures)])
        sections += [
            "## Costs and limits",
            "hf-rlft trained this model to keep the mean of each cost within a limit. One completion may break it.",
            markdown_table(table),
        ]
    if grammar_source is not None:
        sections += [
            "## Grammar",
            describe_grammar(grammar_source),
            "The model was trained under this grammar, which is saved in `grammar.json`. `hf_rlft.load` enforces it. "
            "`transformers.pipeline` does not, so its completions may have another shape.",
        ]
    if sections:
        before, heading, after = card.read_text(encoding="utf-8").partition("## Training procedure")
        write_text(card, "\n\n".join([before.rstrip(), *sections, heading + after]))
