"""The rewards and costs that a text recipe can name: ours, TRL's, and classifiers."""

import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import trl.rewards

from hf_rlft.errors import InputError
from hf_rlft.rewards.classifier import ClassifierScore
from hf_rlft.rewards.reward import Reward
from hf_rlft.runs.scorers import Options, short_name
from hf_rlft.text.data.formats import Text, text_of

CLASSIFIER_OPTIONS = ("model", "label", "reads", "max_length")
_NOT_JSON = object()


def _parsed(text: Any) -> Any:
    """Return the value that a text spells in JSON. What is no text is a value already."""
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return _NOT_JSON


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each scalar of a JSON value with the keys that lead to it. A list's items share a path."""
    if isinstance(value, dict | list) and value:
        for name, inner in value.items() if isinstance(value, dict) else ((None, item) for item in value):
            yield from _leaves(inner, (*path, name))
    else:
        yield path, value


def _f1(found: Counter[Any], wanted: Counter[Any]) -> float:
    return 2 * (found & wanted).total() / (found.total() + wanted.total())


def exact_match(answer: str, solution: Any) -> float:
    """1 if the answer is the solution, as text without its outer spaces or as a JSON value."""
    if isinstance(solution, str) and answer.strip() == solution.strip():
        return 1.0
    found, wanted = _parsed(answer), _parsed(solution)
    # Python takes `true` for 1.
    return float(found is not _NOT_JSON and found == wanted and json_match(answer, solution) == 1)


def json_match(answer: str, solution: Any) -> float:
    """The F1 between the scalars of two JSON values, each under its keys. The order within a list does not count."""
    if (found := _parsed(answer)) is _NOT_JSON:
        return 0.0
    sides = (_leaves(found), _leaves(_parsed(solution)))
    return _f1(*(Counter((path, _comparable(value)) for path, value in leaves) for leaves in sides))


def _comparable(value: Any) -> Any:
    return value if type(value) in (int, float) else repr(value)


def json_format(answer: str, solution: Any) -> float:
    """0 unless the answer is JSON, and then from 0.25 to 1 by how far its keys and types are the solution's."""
    if (found := _parsed(answer)) is _NOT_JSON:
        return 0.0
    sides = (_leaves(found), _leaves(_parsed(solution)))
    kinds = ({(path, float if type(value) is int else type(value)) for path, value in leaves} for leaves in sides)
    return 0.25 + 0.75 * _f1(*map(Counter, kinds))


def word_recall(answer: str, solution: Any) -> float:
    """The share of the solution's distinct words that the answer has."""
    wanted = set(_words(solution if isinstance(solution, str) else json.dumps(solution, ensure_ascii=False)))
    return len(wanted & set(_words(answer))) / len(wanted) if wanted else 1.0


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _against_solution(compare: Callable[[str, Any], float], options: Options) -> Reward:
    def score(completions: list[Text], solution: list[Any]) -> list[float | None]:
        pairs = zip(completions, solution, strict=True)
        return [None if wanted is None else compare(text_of(answer), wanted) for answer, wanted in pairs]

    return Reward(score, name=compare.__name__, columns=["completions", "solution"], cache_size=0)


def _count_words(options: Options) -> Reward:
    def words(completions: list[Text]) -> list[int]:
        return [len(_words(text_of(answer))) for answer in completions]

    return Reward(words, columns=["completions"], cache_size=0)


def _count_tokens(options: Options) -> Reward:
    def tokens(completion_ids: list[list[int]]) -> list[int]:
        return list(map(len, completion_ids))

    return Reward(tokens, columns=["completion_ids"], cache_size=0)


def _of_trl(name: str, options: Options) -> Reward:
    """TRL's rewards read only messages. Those whose names begin with `get_` make the reward from arguments."""
    function = getattr(trl.rewards, name)
    is_maker = name.startswith("get_")
    try:
        inspect.signature(function).bind(**options.arguments) if is_maker else None
        function = function(**options.arguments) if is_maker else partial(function, **options.arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"'{name}' cannot be made ({error}). Set its `arguments` among its options.") from None
    parameters = inspect.signature(function).parameters.values()
    columns = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if "solution" in columns and not find_spec("math_verify"):
        raise InputError(f"'{name}' needs a library that is not installed. Run `pip install math-verify`.")

    def score(**given: list[Any]) -> Any:
        if "completions" in given:
            given["completions"] = [[{"role": "assistant", "content": text_of(text)}] for text in given["completions"]]
        return function(**given)

    return Reward(score, name=name, columns=columns, cache_size=0)


def _classifier(name: str, options: Options) -> Reward:
    settings = {setting: getattr(options, setting) for setting in ("reads", "max_length", "device")}
    return ClassifierScore(options.model or name, options.label, name=short_name(name), **settings)


TRLS = [name for name in dir(trl.rewards) if re.fullmatch(r"get_\w+|\w+_reward", name)]
BUILT_IN: dict[str, Callable[[Options], Reward]] = {
    **{f.__name__: partial(_against_solution, f) for f in (exact_match, json_match, json_format, word_recall)},
    "words": _count_words,
    "tokens": _count_tokens,
    **{name: partial(_of_trl, name) for name in TRLS},
}


def is_classifier(name: str, options: dict[str, Any]) -> bool:
    """A classifier is named by its Hub id or its path, or has a name of the user's and a `model`."""
    return ":" not in name and name not in BUILT_IN and ("/" in name or "model" in options)


def maker(name: str) -> Callable[[Options], Reward]:
    return BUILT_IN.get(name) or partial(_classifier, name)


def make_scorer(name: str, **options: Any) -> Reward:
    """Return a built-in reward or cost, or a classifier, as a TRL reward function.

    A recipe's `reward_funcs` and `costs` take the same names.

    | name | score |
    |---|---|
    | `exact_match` | 1 if the completion is the `solution`, as text without its outer spaces or as a JSON value. |
    | `json_match` | The F1 between the scalars of the completion and of the `solution`, each under its keys. |
    | `json_format` | 0 unless it is JSON, and then 0.25 to 1 by how far its keys and types are the `solution`'s. |
    | `word_recall` | The share of the `solution`'s distinct words that the completion has. |
    | `words`, `tokens` | The completion's length. |

    The names in `trl.rewards`, such as `accuracy_reward` and `think_format_reward`, work too, on plain text as well as
    on messages. Those that begin with `get_` take the option `arguments`, as in `arguments={"ngram_size": 2}`. The
    accuracy rewards need the package `math-verify`.

    A classifier is named by its Hub id or its path, or by any name with the option `model`. Its score is the
    probability of its `label` for the completion. A model with one label gives its raw score for the prompt and the
    completion, as in TRL. The option `reads` changes what it is given, to `completion` or `prompt_and_completion`.

    Args:
        name: One of the names above.
        options: What a recipe would give under `reward_options` for that name.
    """
    return maker(name)(Options(**options))
