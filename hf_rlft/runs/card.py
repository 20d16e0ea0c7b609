"""The model card. It gets published, so it names no local path and gives the model none of a user's examples."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from datasets import DatasetDict
from huggingface_hub import EvalResult, ModelCardData, metadata_load, try_to_load_from_cache

from hf_rlft.data.storage import read_json, write_json, write_text
from hf_rlft.models.adapters import ADAPTER_CONFIG
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.recipe import Recipe
from hf_rlft.runs.results import Results, tabulate
from hf_rlft.runs.summary import Verdict, base_model, describe_metric, facts, is_hub_id, judge
from hf_rlft.runs.system import Card, System
from hf_rlft.trainers.card import fenced, markdown_table

logger = logging.getLogger(__name__)

# An upload replaces this with the name of the repository.
MODEL_PLACEHOLDER = "path/to/this/folder"
_EXPORT = (
    "This is a PEFT adapter. If it adds tokens, `AutoModelForCausalLM` and `transformers.pipeline` cannot open it as "
    f"it is. `hf-rlft export {MODEL_PLACEHOLDER} --output_dir merged` writes a plain model that they can."
)
_ONE_SEED = (
    "The results are of one training seed. Their intervals cover the luck of the held-out examples, not of the seed."
)
_SECTIONS = ("stages", "prepare", "evaluation")


def write_card(folder: Path, run: RunFolder, recipe: Recipe, system: System, data: DatasetDict) -> None:
    """Describe a run's model in the `README.md` of `folder`, and keep its recipe beside that as JSON."""
    outcome, (stage, model) = read_json(run.results), list(run.models(recipe, system).items())[-1]
    results, is_built_in = outcome["results"], recipe.data in system.built_in_data
    verdict = judge(results, run.metrics.read(), system, recipe.stages, only=stage)
    usage = system.usage.format(model="{model}") or 'from hf_rlft import load\n\nmodel = load("{model}")'
    card, base = Card(f"A {system.name} model", "other", "", usage, []), base_model(recipe.stages, system, model)
    with _as_an_extra("description"):
        card = system.card(model, data[recipe.split], is_built_in) if system.card else card
    if is_hub_id(base):
        card = replace(card, title=f"{card.title}, from {str(base).rpartition('/')[2]}")
    metadata = _metadata(card, recipe, system, base, results.get(stage, {}))
    trained = facts(run, run.recorded(), system, data.num_rows, is_shared=True, model=model)
    limits = [
        *card.limits,
        *(["It was trained on made-up data, as a demonstration."] if is_built_in else []),
        _ONE_SEED,
    ]
    if metadata.license:
        limits.append(f"The licence, `{metadata.license}`, is the base model's. The training data may add terms.")

    stored = _stored_recipe(recipe)
    write_json(folder / "recipe.json", {"format_version": stored.format_version, **stored.as_dict()})
    shown = yaml.safe_dump(_without_paths(stored.as_dict(), is_strict=True), sort_keys=False, allow_unicode=True)
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {card.title}",
        f"Trained with hf-rlft{f' from `{base}`' if is_hub_id(base) else ''}. {card.summary}".strip(),
        "## Use",
        fenced(card.usage.replace("{model}", MODEL_PLACEHOLDER), "python"),
        *_sample(card, folder),
        *([_EXPORT] if (folder / ADAPTER_CONFIG).exists() else []),
        "## Training",
        "\n".join(f"- **{label}:** {text}" for label, text in trained.items()),
        "## Results",
        *_results(results, verdict, system, f"On the {outcome['split']} split, with 95% intervals. {recipe.note}"),
        "## Limits",
        "\n".join(f"- {limit}" for limit in limits),
        "## Recipe",
        fenced(shown.rstrip(), "yaml"),
    ]
    write_text(folder / "README.md", "\n\n".join(sections) + "\n")


@contextmanager
def _as_an_extra(part: str) -> Iterator[None]:
    """A part of the card must not cost a finished run its model, nor warn about an input that the user never gave."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    except Exception as error:
        logging.disable(before)
        logger.info("The model card has no %s, since making one failed: %s", part, error)
    finally:
        logging.disable(before)


def _sample(card: Card, folder: Path) -> list[str]:
    # A stage that starts from another run's model may have copied that model's picture.
    for name in ("sample.gif", "sample.png"):
        (folder / name).unlink(missing_ok=True)
    sample = None
    with _as_an_extra("sample"):
        sample = card.sample(folder) if card.sample else None
    if sample is None:
        return []
    shown = f"![A sample from this model]({sample.name})" if isinstance(sample, Path) else fenced(sample, "text")
    return [f"This model gave the sample below. {card.sample_note}".strip(), shown]


def _results(results: Results, verdict: Verdict | None, system: System, note: str) -> list[str]:
    floors = verdict.floors if verdict else set()
    header, *lines = tabulate(results)
    metrics = {line[0]: describe_metric(system, line[0], floors) for line in lines}
    lines = [line for line in lines if not metrics[line[0]].is_detail]
    table = [[header[0], "better", *header[1:]]]
    table += [[f"`{name}`", metrics[name].better or "", *cells] for name, *cells in lines]
    meanings = {row: system.row_meaning(row) for row in results} | {name: metrics[name].meaning for name, *_ in lines}
    glossary = "\n".join(f"- `{name}`: {meaning}" for name, meaning in meanings.items() if meaning)
    findings = (
        [f"- **{finding.label}:** {'; '.join(finding.items)}." for finding in verdict.findings] if verdict else []
    )
    parts = [verdict.headline if verdict else "", "\n".join(findings), note.strip(), markdown_table(table)]
    parts += [f"<details><summary>What the names mean</summary>\n\n{glossary}\n\n</details>"] if glossary else []
    return [part for part in parts if part]


def _metadata(card: Card, recipe: Recipe, system: System, base: str | None, row: dict[str, Any]) -> ModelCardData:
    # Some systems take names such as `mujoco/hopper/medium-v0` or `ALE/Pong-v5`, which are no Hub datasets.
    on_hub = is_hub_id(recipe.data) and system.read_named is None
    is_named = on_hub or recipe.data in system.built_in_data
    measured = [
        EvalResult(
            task_type=card.pipeline_tag,
            dataset_type=str(recipe.data) if on_hub else "custom",
            dataset_name=str(recipe.data) if is_named else "The author's data",
            dataset_split=recipe.split,
            metric_type=name,
            metric_value=cell["value"],
        )
        for name, cell in row.items()
        if not system.metric(name).is_detail
    ]
    return ModelCardData(
        library_name="hf-rlft",
        pipeline_tag=card.pipeline_tag,
        base_model=base if is_hub_id(base) else None,
        datasets=[str(recipe.data)] if on_hub else None,
        tags=["hf-rlft", system.name],
        model_name=card.title,
        eval_results=measured or None,
        **_license(base),
    )


def _license(base: str | None) -> dict[str, Any]:
    """Return the base model's, if its own card is on this machine. Nothing is downloaded."""
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        path = (
            try_to_load_from_cache(base, "README.md") if base and is_hub_id(base) else base and Path(base, "README.md")
        )
        stated = metadata_load(str(path)) or {}
        # `other` needs a name and a link beside it, which may lead to a file that only the base model has.
        if isinstance(name := stated.get("license"), str) and name != "other":
            return {"license": name}
    return {}


def _stored_recipe(recipe: Recipe) -> Recipe:
    if recipe.data is not None and Path(recipe.data).is_absolute():
        # Models get shared, and a path on the machine that trained one is of no use to anyone else.
        recipe = replace(recipe, data=None)
    return replace(recipe, **{part: _without_paths(getattr(recipe, part)) for part in _SECTIONS})


def _without_paths(setting: Any, is_strict: bool = False) -> Any:
    """Keep only the last name of each absolute path that exists. If `is_strict`, of whatever looks like a path."""
    if isinstance(setting, dict):
        names = [_without_paths(name, is_strict) if is_strict else name for name in setting]
        return {name: _without_paths(value, is_strict) for name, value in zip(names, setting.values(), strict=True)}
    if isinstance(setting, list):
        return [_without_paths(value, is_strict) for value in setting]
    if not isinstance(setting, str):
        return setting
    # These, unlike `Path`'s, take any text.
    is_absolute, exists = os.path.isabs(setting), os.path.exists(setting)  # noqa: PTH110, PTH117
    looks_like_one = exists or setting.startswith(("~/", "./", "../")) or (is_absolute and setting.count("/") > 1)
    return (Path(setting).name or setting) if (is_absolute and exists) or (is_strict and looks_like_one) else setting
