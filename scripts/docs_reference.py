"""Write the manual's reference pages to `docs/reference/`, from docstrings and help strings. `make docs` runs this."""

import ast
import gc
import inspect
import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, get_args

from hf_rlft.catalog import SYSTEM_MODULES, SYSTEMS
from hf_rlft.cli.arguments import build_parsers

REFERENCE = Path(__file__).parents[1] / "docs" / "reference"
# Each API page, and the package whose exports it shows.
PACKAGES = {"core": "hf_rlft", **{system: f"hf_rlft.{system}" for system in SYSTEMS}}
_SHARED_KEYS = "hf_rlft.runs.keys"


def exports(package: str) -> dict[str, Any]:
    module = import_module(package)
    return {name: getattr(module, name) for name in module.__all__}


def docstring(thing: Any) -> str:
    """Return what was written for a class or a function, or for an instance's class. Nothing is inherited."""
    thing = thing if inspect.isclass(thing) or inspect.isroutine(thing) else type(thing)
    text = (vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__) or ""
    # A dataclass or a named tuple with no docstring is given its signature for one.
    return "" if text.startswith(f"{thing.__name__}(") else inspect.cleandoc(text)


def _is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "hf_rlft"


def _declared_by(config: type, name: str) -> type:
    return next(base for base in config.__mro__ if name in inspect.get_annotations(base))


def our_keys(config: type) -> list[Field[Any]]:
    """Return the keys that a config adds to those of transformers or TRL, or declares again."""
    return [key for key in fields(config) if key.init and _is_ours(_declared_by(config, key.name))]


def _is_config(thing: Any) -> bool:
    return inspect.isclass(thing) and is_dataclass(thing) and any("help" in key.metadata for key in fields(thing))


def _nested(annotation: Any) -> Iterator[type]:
    if _is_config(annotation) and _is_ours(annotation):
        yield annotation
    for inner in get_args(annotation):
        yield from _nested(inner)


def key_sections() -> dict[str, dict[type, str]]:
    """Return the configs of each page of keys, with their headings."""
    from hf_rlft.runs.recipe import Recipe
    from hf_rlft.runs.scorers import Options

    pages: dict[str, dict[type, str]] = {
        "recipe": {Recipe: "The top of a recipe", Options: "The options of a reward or a cost"},
        "trainers": {kind: f"`{name}`" for name, kind in exports("hf_rlft").items() if _is_config(kind)},
    }
    for name in SYSTEMS:
        system, stages = import_module(SYSTEM_MODULES[name]).SYSTEM, dict[type, list[str]]()
        for stage_name, stage in system.stages.items():
            stages.setdefault(stage.config, []).append(f"`{stage_name}`")
        pages[name] = {
            system.data_config: "Reading data: `prepare`",
            **{kind: f"Stage{'s' * (len(names) > 1)} {', '.join(names)}" for kind, names in stages.items()},
            system.evaluation_config: "Measuring: `evaluation`",
            system.generate_config: "Using a model: `generate`",
        }
        for exported, kind in exports(PACKAGES[name]).items():
            if _is_config(kind):
                pages[name].setdefault(kind, f"In Python: `{exported}`")
    for sections in pages.values():
        for key in [key for config in sections for key in our_keys(config)]:
            for kind in _nested(key.type):
                sections.setdefault(kind, f"Inside `{key.name}`")
    return pages


def _default(key: Field[Any]) -> str:
    if key.default is MISSING and key.default_factory is MISSING:
        return "required"
    value = key.default if key.default_factory is MISSING else key.default_factory()
    return f"default `{json.dumps(value, ensure_ascii=False, default=str)}`"


def _describe(key: Field[Any]) -> str:
    kind = key.type if isinstance(key.type, str) else inspect.formatannotation(key.type)
    kind, rules = re.sub(r"\b(?:[a-z_]+\.)+(?=\w)", "", kind), key.metadata
    sentences = [rules.get("help", "")]
    if "choices" in rules:
        sentences.append(f"The choices are {', '.join(f'`{choice}`' for choice in rules['choices'])}.")
    if "least" in rules:
        sentences.append(f"It must be at least {rules['least']}.")
    if "formerly" in rules:
        sentences.append(f"Its former name, `{rules['formerly']}`, also works.")
    return f"**`{key.name}`** <small>`{kind}`, {_default(key)}</small>\n:   {' '.join(sentences)}"


def _config_section(config: type, sections: dict[type, str], shared: dict[type, str]) -> Iterator[str]:
    """Yield a config's paragraphs. The keys of the `shared` trainers' configs are left to their own page."""
    yield f"## {sections[config]}"
    # A list of attributes is for whoever maintains the class.
    yield docstring(config).partition("\n\nAttributes:")[0]
    keys, inherited = our_keys(config), []
    if base := next((kind for kind in config.__mro__[1:] if kind in shared), None):
        inherited.append(f"[`hf_rlft.{base.__name__}`](trainers.md)")
        keys = [key for key in keys if key not in fields(base)]
    libraries = [kind for kind in config.__mro__ if is_dataclass(kind) and not _is_ours(kind)]
    nearest = [kind for kind in libraries if not any(kind in other.__mro__[1:] for other in libraries)]
    inherited += [f"`{kind.__module__.partition('.')[0]}.{kind.__name__}`" for kind in nearest]
    if inherited:
        yield f"The keys that it inherits also apply, but are not listed here. See {', '.join(inherited)}."
    # Those that many configs share go last.
    yield from map(_describe, sorted(keys, key=lambda key: _declared_by(config, key.name).__module__ == _SHARED_KEYS))


def keys_page(name: str, pages: dict[str, dict[type, str]]) -> str:
    openings = {
        "recipe": "# Keys of every recipe\n\nEach key is also a flag of `hf-rlft run`, as in `--seed 1`. "
        "See [Recipes and runs](../../runs.md).",
        "trainers": "# Keys of the trainers\n\nThese are the fields that our configs add to TRL's.",
    }
    of_system = (
        f"# Keys of `{name}`\n\nIn [a recipe](recipe.md), a key stands under its stage, under `prepare` or under "
        "`evaluation`. It is also a flag of `hf-rlft run`, as `--STAGE.KEY VALUE`. The commands `prepare`, `evaluate` "
        "and `generate` take their keys as `--KEY VALUE`. A packaged recipe may set other values than these defaults."
    )
    paragraphs = [text for config in pages[name] for text in _config_section(config, pages[name], pages["trainers"])]
    return "\n\n".join([openings.get(name, of_system), *filter(None, paragraphs)])


def _exports_in_order(package: str) -> list[str]:
    """Return a package's exports as its `__init__` imports them, which keeps those of one module together."""
    nodes = ast.walk(ast.parse(inspect.getsource(module := import_module(package))))
    names = [alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names]
    return [name for name in names if name in module.__all__]


def api_page(name: str) -> str:
    package, keys = PACKAGES[name], "trainers" if name == "core" else name
    things, constants = exports(package), []
    paragraphs = [f"# `{package}`", inspect.cleandoc(import_module(package).__doc__ or "").partition("\n\n")[0]]
    for export in _exports_in_order(package):
        if _is_config(thing := things[export]):
            paragraphs.append(f"::: {package}.{export}\n    options: {{members: false, merge_init_into_class: false}}")
            paragraphs.append(f"Its fields are listed with [the keys](../keys/{keys}.md).")
        elif inspect.isclass(thing) or inspect.isroutine(thing):
            paragraphs.append(f"::: {package}.{export}")
        else:
            summary = docstring(thing).partition("\n\n")[0]
            constants += [f"## `{export}`", f"An instance of `{type(thing).__name__}`. {summary}"]
    return "\n\n".join([*paragraphs, *constants])


def command_page() -> str:
    paragraphs = [
        "# The command",
        "`hf-rlft` and `python -m hf_rlft` are the same command. Each section below is what `hf-rlft COMMAND --help` "
        "prints. [Recipes and runs](../runs.md) shows how the commands fit together.",
    ]
    for name, parser in build_parsers()[1].items():
        paragraphs += [f"## `{name}`", f"```text\n{parser.format_help()}```"]
    return "\n\n".join(paragraphs)


def main() -> None:
    # Collecting takes a quarter of the time of importing torch and transformers, and this process is short.
    gc.disable()
    # argparse wraps its help to the terminal.
    os.environ["COLUMNS"] = "100"
    from scripts import docs_metrics

    sections = key_sections()
    pages = {
        **{f"api/{name}": api_page(name) for name in PACKAGES},
        **{f"keys/{name}": keys_page(name, sections) for name in sections},
        "metrics": docs_metrics.page(),
        "command": command_page(),
    }
    shutil.rmtree(REFERENCE, ignore_errors=True)
    for name, text in pages.items():
        (path := REFERENCE / f"{name}.md").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.rstrip() + "\n", encoding="utf-8")
    gc.freeze()


if __name__ == "__main__":
    main()
