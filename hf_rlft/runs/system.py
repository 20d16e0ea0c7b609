"""What a system gives the core."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import DatasetDict

from hf_rlft.runs.results import Results

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Stage:
    """One step of a recipe.

    Attributes:
        config: The dataclass whose fields are the stage's keys.
        run: Takes the `Run` and the config, trains, and saves through `Run.save`.
        needs: The stages whose outputs it reads.
        makes_model: Whether its output is a model folder. The last such output becomes the run's model.
        shards: Whether DeepSpeed or FSDP applies to it. Other stages keep a whole model on every process.
    """

    config: type
    run: Callable[[Any, Any], None]
    needs: tuple[str, ...] = ()
    makes_model: bool = False
    shards: bool = False


@dataclass(frozen=True)
class Data:
    """A system's splits, and a line about each input that is not in them."""

    splits: DatasetDict
    left_out: list[str]


@dataclass(frozen=True)
class System:
    """A whole method, from files to results.

    Attributes:
        evaluation_config: The dataclass whose fields are the keys under a recipe's `evaluation`.
        built_in_data: Makers of data that `data` can name in place of a path.
        read_raw: Takes a path and whether to skip invalid inputs.
        columns: Those that prepared data must have.
        check: Takes the splits and the stages' configs, and refuses what could not work, before any training.
        evaluate: Takes model folders by their row's name, in the order of training, the splits, the name of one, an
            evaluation config and a seed.
        finish_model: Takes a copy of a model folder and the path that it is about to have.
        load: Takes a model folder, and returns a callable for the system's job.
        generate: Takes a model folder, an input, an output path or `None`, and a seed. Returns what to print.
        samples: Takes model folders by name and the examples, and returns `(label, {name: GIF})` for the report.
        usage: Python that uses a model, with `{model}` for its name.
    """

    name: str
    stages: dict[str, Stage]
    evaluation_config: type
    built_in_data: dict[str, Callable[[], DatasetDict]]
    read_raw: Callable[[Path, bool], Data]
    columns: tuple[str, ...]
    check: Callable[[DatasetDict, dict[str, Any]], None]
    evaluate: Callable[[dict[str, Path], DatasetDict, str, Any, int], Results]
    finish_model: Callable[[Path, Path], None]
    load: Callable[[Path], Callable[..., Any]]
    generate: Callable[[Path, str, Path | None, int | None], str]
    samples: Callable[[dict[str, Path], Any], list[tuple[str, dict[str, bytes]]]]
    usage: str
