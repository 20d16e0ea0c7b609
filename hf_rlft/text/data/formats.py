"""TRL's dataset formats: checking a row, and taking from a dataset what RL or SFT reads."""

from collections.abc import Callable
from typing import Any

from datasets import Dataset
from trl.data_utils import maybe_convert_to_chatml, maybe_extract_prompt

from hf_rlft.data.tables import column_name
from hf_rlft.data.textfiles import name_key
from hf_rlft.errors import InputError

Row = dict[str, Any]
# Plain text, or messages.
Text = str | list[dict[str, Any]]

TEXT_COLUMNS = ("prompt", "completion", "messages", "text", "chosen", "rejected")
KNOWN_COLUMNS = (*TEXT_COLUMNS, "conversations", "solution", "split")
# A reward is called with these keywords, beside the columns.
_RESERVED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
# A chat template takes any other spelling for a role of its own, or drops the message.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"human": "user", "gpt": "assistant"}
_MESSAGES = 'a list of messages, each as {"role": "user", "content": "..."}'


def text_of(text: Text) -> str:
    """Return a plain text, or the content of the last message."""
    return text if isinstance(text, str) else text[-1].get("content") or ""


def with_usual_names(row: Row) -> Row:
    """Return a row with TRL's columns and the usual roles in lower case, and ShareGPT's conversations as `messages`."""
    usual = {name: column_name(name) for name in row}
    row = {usual[name] if usual[name] in KNOWN_COLUMNS and usual[name] not in row else name: row[name] for name in row}
    turns = row.get("conversations")
    if "messages" not in row and isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns):
        row = maybe_convert_to_chatml(row)
    for name in TEXT_COLUMNS:
        for message in row[name] if isinstance(row.get(name), list) else []:
            if isinstance(message, dict) and isinstance(role := message.get("role"), str):
                message["role"] = _ROLES.get(column_name(name_key(role)), role)
    return row


def format_of(row: Row) -> tuple[str, str]:
    """Return the column that leads a row, and what it holds. All of a dataset's rows must agree in both."""
    for name in filter(row.__contains__, _RESERVED):
        raise InputError(f"a reward is called with `{name}`, so no column can have that name. Rename it.")
    for name in filter(row.__contains__, ("prompt", "messages", "chosen", "text")):
        return name, "messages" if isinstance(row[name], list) else "plain text"
    raise InputError(
        f"there is no column `prompt`, `messages` or `text` among {list(row)!r:.200}. "
        "Name the prompts' column with `--prepare.prompt_column NAME`."
    )


def check_row(row: Row) -> None:
    leader, kind = format_of(row)
    followers = {"prompt": ["completion"] if "completion" in row else [], "chosen": ["rejected"]}.get(leader, [])
    for name in (leader, *followers):
        value = row.get(name)
        if value is None or value == [] or (isinstance(value, str) and not value.strip()):
            raise InputError(f"`{name}` is empty. Write it, or delete the row.")
        if kind == "plain text" and name != "messages":
            if not isinstance(value, str):
                raise InputError(f"`{name}` is {value!r:.60}, but must be text. Put it in quotes.")
        elif name == "text" or not isinstance(value, list) or not all(map(_is_message, value)):
            raise InputError(f"`{name}` is {value!r:.60}, but must be {'text' if name == 'text' else _MESSAGES}.")
        elif any(message["role"] == "user" and not (message.get("content") or "").strip() for message in value):
            raise InputError(f"a user's message in `{name}` is empty. Write it, or delete the row.")
    if leader == "messages" and all(message["role"] == "assistant" for message in row[leader]):
        raise InputError("`messages` has no prompt. Begin it with a user's message.")


def _is_message(message: Any) -> bool:
    is_named = isinstance(message, dict) and isinstance(message.get("role"), str)
    return is_named and (isinstance(message.get("content"), str) or bool(message.get("tool_calls")))


def with_prompt(row: Row) -> Row:
    """Return a row that has a `prompt`, if it can have one. A known answer is also its `solution`, unless it has one.

    TRL does not show `completion` to rewards.
    """
    row = dict(row)
    if "prompt" not in row and "messages" in row:
        messages = row.pop("messages")
        has_answer = messages[-1]["role"] == "assistant"
        row |= {
            "prompt": messages[:-1] if has_answer else messages,
            "completion": messages[-1:] if has_answer else None,
        }
    elif "prompt" not in row and "chosen" in row:
        row |= maybe_extract_prompt(row)
    if "completion" in row and "solution" not in row:
        row["solution"] = row["completion"] and text_of(row["completion"])
    return row


def sample_rows(rows: Dataset, count: int | None) -> Dataset:
    """Return at most `count` of the rows, the same ones every time."""
    return rows if count is None or count >= len(rows) else rows.shuffle(0, keep_in_memory=True).take(count)


def mapped(rows: Dataset, function: Callable[[Row], Row]) -> Dataset:
    """Map in memory, so that neither this nor TRL leaves cache files in a folder of prepared data."""
    return rows.map(function, remove_columns=rows.column_names, keep_in_memory=True, on_mixed_types="use_json")
