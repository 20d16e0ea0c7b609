"""The tasks of the packaged recipes, each with an answer that can be checked."""

import json
import random
import re
from collections.abc import Mapping

from datasets import Dataset, DatasetDict

from hf_rlft.errors import InputError
from hf_rlft.text.data.formats import Row

_QUESTION = 'Who speaks in this chat, and who speaks last? Answer in JSON: {"speakers": [names], "last": name}'
_FOODS = ["apples", "bread", "cheese", "eggs", "honey", "milk", "onions", "pasta", "rice", "salt", "soup", "tea"]
_NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana"]
_SIZES = {"train": 3000, "validation": 100, "test": 200}


def speakers(row: Row) -> Row:
    """Ask who speaks in a chat of `Name: text` lines, in the order of their first turns, and who speaks last.

    The column `first_two` is a guess that reads only two speakers' names, to measure a model against.
    """
    if not isinstance(chat := row.get("dialogue", row.get("document")), str):
        raise InputError("the task `speakers` reads a chat from the column `dialogue` or `document`. Add one.")
    chat = "\n".join(filter(None, map(str.strip, chat.splitlines())))
    if not (turns := [" ".join(name.split()) for name in re.findall(r"^([^:\n]{1,30}):", chat, re.MULTILINE)]):
        raise InputError("the chat has no turn. Write each as `Name: text`.")
    names = list(dict.fromkeys(turns))
    return {
        "prompt": [{"role": "user", "content": f"{chat}\n\n{_QUESTION}"}],
        "solution": json.dumps({"speakers": names, "last": turns[-1]}, ensure_ascii=False),
        "first_two": json.dumps({"speakers": names[:2], "last": names[:2][-1]}, ensure_ascii=False),
    }


TASKS = {"speakers": speakers}


def made_up_lists(sizes: Mapping[str, int] = _SIZES) -> DatasetDict:
    """Return notes that ask for two to four foods, each with its shopping list as `solution`. No note repeats.

    `completion` is a careless list for SFT to start from, in which about half of the entries are drawn from all foods.

    Args:
        sizes: The number of rows in each split, by the split's name.
    """
    generator, rows = random.Random(0), dict[str, Row]()
    while len(rows) < sum(sizes.values()):
        *others, last = wanted = generator.sample(_FOODS, generator.randint(2, 4))
        prompt = f"{generator.choice(_NAMES)} needs {', '.join(others)} and {last}. The list:"
        careless = [generator.choice(generator.choice([wanted, _FOODS])) for _ in range(generator.randint(2, 5))]
        rows[prompt] = {"prompt": prompt, "completion": json.dumps(careless), "solution": json.dumps(wanted)}
    # Short notes run out first, so the order of making them is not even.
    shuffled = iter(generator.sample(list(rows.values()), len(rows)))
    return DatasetDict({split: Dataset.from_list([next(shuffled) for _ in range(n)]) for split, n in sizes.items()})
