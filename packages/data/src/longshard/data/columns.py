"""Which columns of a row hold its document."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .errors import DataError

Row = Mapping[str, Any]
PAIR = ("prompt", "completion")
ALPACA = ("instruction", "output")
NESTED = ("messages", "input_ids", "conversations", "conversation")
"""The columns that never hold plain text."""
_USUAL = ("text", "messages", "input_ids")
_PYTHON_CHAT = re.compile(r"\s*\[\{'(role|from|content|value)': .*'(role|from|content|value)': ", re.DOTALL)
_CHATS = (("conversations",), ("conversation",))


def choose_columns(row: Row, named: str | None) -> tuple[str, ...]:
    """Return the column that holds the row's document, or the two that hold its prompt and its answer."""
    wanted = [named] if named else _USUAL
    present = [name for name in wanted if name in row] or [name for name in row if name.lower() in wanted]
    # A table gives every row every column, so one that is null or empty decides nothing.
    filled = [name for name in present if row[name] not in (None, "")]
    if len(filled) > 1:
        raise DataError(f"it has both {filled[0]!r} and {filled[1]!r}. Choose one with --text-column.")
    if filled:
        return (filled[0],)
    others = [] if named else [names for names in (PAIR, *_CHATS, ALPACA) if all(name in row for name in names)]
    choices = [*(names for names in others if row[names[-1]] not in (None, "")), *zip(present), *others]
    if choices:
        return choices[0]
    advice = "" if named else " A prompt and its answer must be in 'prompt' and 'completion'."
    raise DataError(
        f"it has no {' or '.join(map(repr, wanted))}. Its columns are {', '.join(row) or 'none'}; "
        f"--text-column trains on one of them alone.{advice}"
    )


def lower_case(row: Row) -> Row:
    """Return the row with its columns' names in lower case, unless that would make two of them one."""
    return {name if name.lower() in row else name.lower(): value for name, value in row.items()}


def decoded(value: object, name: str) -> Any:
    """Return the value of a field that holds a list or a mapping, which may be written as a JSON string."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except json.JSONDecodeError as error:
        raise DataError(
            f"{name!r} holds a string that is not JSON ({error.msg}): {value[:60]!r}. Write it with json.dumps."
        ) from error


def messages_or_text(value: object) -> Any:
    """Return the list of messages that a JSON string holds, and any other value as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return value
    try:
        items = json.loads(value)
    except json.JSONDecodeError as error:
        if value.rstrip().endswith("}]") and _PYTHON_CHAT.match(value):
            raise DataError(
                f"it has messages as Python prints them, {value[:60]!r}. Write them with json.dumps, or as JSON Lines."
            ) from error
        return value
    is_chat = items and all(map(_is_message, items))
    return items if is_chat else value


def _is_message(item: object) -> bool:
    fields = item.keys() if isinstance(item, dict) else set[str]()
    return fields >= {"from", "value"} or (
        "role" in fields and bool(fields & {"content", "value", "tool_calls", "function_call"})
    )
