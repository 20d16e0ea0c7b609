"""What a system gives the core."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hf_rlft.runs.results import Results

if TYPE_CHECKING:
    from datasets import DatasetDict

Samples = list[tuple[str, dict[str, bytes | str]]]
_PLACEHOLDER = re.compile(r"METRIC|NAME|NUMBER")


@dataclass(frozen=True)
class Metric:
    """What a metric of the results means.

    Attributes:
        better: Which way is better, or `None` if neither is. A family with `METRIC` in its name follows that metric.
        meaning: One line of Markdown.
        is_main: Whether RL should never make it worse. The report names such metrics first, and warns if one worsens.
        is_detail: Whether it breaks another metric down. The report folds it away and leaves it out of the verdict.
        rival: For a metric named `METRIC_over_RIVAL`, which is a paired difference from a baseline or a control.
    """

    better: Literal["higher", "lower"] | None
    meaning: str
    is_main: bool = False
    is_detail: bool = False
    rival: str | None = None


# Any system measures a user's rewards and costs under these names.
COMMON_METRICS = {
    "reward_NAME": Metric("higher", "The mean of the reward `NAME`."),
    "cost_NAME": Metric("lower", "The mean of the cost `NAME`."),
}


@dataclass(frozen=True)
class Card:
    """What a system says about one model in its model card.

    Attributes:
        pipeline_tag: One of the Hub's tasks.
        summary: What the model does, in Markdown.
        usage: Python that uses the model, in which `{model}` stands for its name. Other braces stay as they are.
        limits: A sentence or two for each.
        sample: Takes the folder of the card. It does what `usage` does, and returns the text that came of it, or the
            path of a picture that it has saved in that folder as `sample.gif` or `sample.png`.
        sample_note: Where the sample's input is from. A card gets published, so it shows none of a user's examples.
    """

    title: str
    pipeline_tag: str
    summary: str
    usage: str
    limits: list[str]
    sample: Callable[[Path], str | Path] | None = None
    sample_note: str = ""


@dataclass(frozen=True)
class Stage:
    """One step of a recipe.

    Attributes:
        config: The dataclass whose fields are the stage's keys.
        run: Takes the `Run` and the config, trains, and saves through `Run.save`.
        needs: The stages whose outputs it reads, or a function of all the stages' settings that names them.
        makes_model: Whether its output is a model folder. The last such output becomes the run's model.
        shards: Whether DeepSpeed or FSDP applies to it. Other stages keep a whole model on every process.
        control_of: The stage that it is there to be compared with. It takes that stage's seed, and must come before
            it, or would become the run's model.
    """

    config: type
    run: Callable[[Any, Any], None]
    needs: tuple[str, ...] | Callable[[dict[str, dict[str, Any]]], tuple[str, ...]] = ()
    makes_model: bool = False
    shards: bool = False
    control_of: str | None = None

    def needs_in(self, stages: dict[str, dict[str, Any]]) -> tuple[str, ...]:
        return self.needs(stages) if callable(self.needs) else self.needs


@dataclass(frozen=True)
class Data:
    """A system's splits, and a line about each input that is not in them."""

    splits: DatasetDict
    left_out: list[str]


@dataclass(frozen=True)
class DataReader:
    """The part of a `System` that says how its data is read, which is all that its `load_data` needs.

    Attributes:
        data_config: The dataclass whose fields are the keys under `prepare`, which says how raw files are read.
        built_in_data: Makers of data that `data` can name in place of a path.
        read_raw: Takes a path, whether to skip invalid inputs, and a data config.
        columns: Those that prepared data must have. With none, all data that we did not prepare is converted.
        convert: Takes a Hub dataset or a saved one that lacks `columns`, and then what `read_raw` takes.
        read_named: As `read_raw`, for a source that is no path. Returns `None` if the name is not of its kind.
        later_columns: Those that older prepared data lacks. They follow from the rest, so the data's fingerprint leaves
            them out, and an older run still resumes.
    """

    name: str
    data_config: type
    built_in_data: dict[str, Callable[[], DatasetDict]]
    read_raw: Callable[[Path, bool, Any], Data]
    columns: tuple[str, ...]
    convert: Callable[[DatasetDict, bool, Any], Data] | None = None
    read_named: Callable[[str, bool, Any], Data | None] | None = None
    later_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Pipeline:
    """The part of a `System` that uses a trained model, which is all that `load` and `generate` need."""

    generate_config: type
    load: Callable[[Path], Callable[..., Any]]
    generate: Callable[[Path, str, Path | None, int | None, Any], str]


@dataclass(frozen=True)
class System:
    """A whole method, from files to results.

    Attributes:
        stages: A stage's seed follows from its place here, so a new one goes last.
        evaluation_config: The dataclass whose fields are the keys under a recipe's `evaluation`.
        data_config: The same for `prepare`, which says how raw files are read.
        generate_config: The same for the flags of `hf-rlft generate`.
        built_in_data: Makers of data that `data` can name in place of a path.
        read_raw: Takes a path, whether to skip invalid inputs, and a data config.
        columns: Those that prepared data must have.
        check: Takes the splits and the stages' configs, and refuses what could not work, before any training.
        evaluate: Takes model folders by their row's name, in the order of training, the splits, the name of one, an
            evaluation config and a seed.
        finish_model: Takes a copy of a model folder and the path that it is about to have.
        load: Takes a model folder, and returns a callable for the system's job.
        generate: Takes a model folder, an input, an output path or `None`, a seed and a generate config. Returns what
            to print.
        samples: Takes model folders by name and the examples, and returns `(label, {name: text or picture})` for the
            report.
        usage: Python that uses a model, with `{model}` for its name. Only a system with no `card` needs it.
        card: Takes a model folder, the held-out examples, and whether those are built in, so may be shown.
        metrics: What each metric of the results means. `NAME`, `NUMBER` or `METRIC` in a key makes it a family, such as
            `METRIC_distance_NUMBER`, and is filled in wherever the meaning has the same word.
        rows: What each row of the results is, in one line. A key may have `NAME` in it, as above.
        higher_is_better: Which way is better, for each main metric. It is filled in from `metrics`.
        checks: Rewards that every sample is meant to pass. The report says nothing of one that never varies.
        convert: Takes a Hub dataset or a saved one that lacks `columns`, and then what `read_raw` takes.
        annotate: Takes a model folder and examples, and returns the records of `hf-rlft annotate`.
        read_named: As `read_raw`, for a source that is no path. Returns `None` if the name is not of its kind.
        later_columns: As a `DataReader`'s.
    """

    name: str
    stages: dict[str, Stage]
    evaluation_config: type
    data_config: type
    generate_config: type
    built_in_data: dict[str, Callable[[], DatasetDict]]
    read_raw: Callable[[Path, bool, Any], Data]
    columns: tuple[str, ...]
    check: Callable[[DatasetDict, dict[str, Any]], None]
    evaluate: Callable[[dict[str, Path], DatasetDict, str, Any, int], Results]
    load: Callable[[Path], Callable[..., Any]]
    generate: Callable[[Path, str, Path | None, int | None, Any], str]
    samples: Callable[[dict[str, Path], Any], Samples]
    usage: str = ""
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    finish_model: Callable[[Path, Path], None] | None = None
    convert: Callable[[DatasetDict, bool, Any], Data] | None = None
    annotate: Callable[[Path, Any], list[dict[str, Any]]] | None = None
    read_named: Callable[[str, bool, Any], Data | None] | None = None
    checks: tuple[str, ...] = ()
    later_columns: tuple[str, ...] = ()
    card: Callable[[Path, Any, bool], Card] | None = None
    metrics: dict[str, Metric] = field(default_factory=dict)
    rows: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        main = {name: metric.better == "higher" for name, metric in self.metrics.items() if metric.is_main}
        object.__setattr__(self, "higher_is_better", main | self.higher_is_better)

    def metric(self, name: str) -> Metric:
        """Return what a metric means. The meaning is empty if the system does not say."""
        known = self.metrics | {key: metric for key, metric in COMMON_METRICS.items() if key not in self.metrics}
        for key, words in _fitting(known, name):
            metric = replace(known[key], meaning=_filled(known[key].meaning, words))
            if "METRIC" not in words:
                return metric
            if (inner := self.metric(words["METRIC"])).meaning:
                return replace(metric, better=inner.better)
        if name in self.higher_is_better:
            return Metric("higher" if self.higher_is_better[name] else "lower", "", is_main=True)
        return Metric(None, "")

    def row_meaning(self, name: str) -> str:
        """Return what a row of the results is, or nothing if the system does not say."""
        return next((_filled(self.rows[key], words) for key, words in _fitting(self.rows, name)), "")


def _fitting(keys: Iterable[str], name: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the keys that a name fits, its own first, each with what its placeholders stand for."""
    for key in sorted(keys, key=lambda key: key != name):
        if match := re.fullmatch(_PLACEHOLDER.sub(r"(?P<\g<0>>.+)", re.escape(key)), name):
            yield key, match.groupdict()


def _filled(text: str, words: dict[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: words.get(found[0], found[0]), text)
