"""Normalize a row's chat, whether it is written for OpenAI, Anthropic, TRL, ShareGPT or Alpaca."""

from typing import Any, NamedTuple

from .columns import Row, decoded
from .errors import DataError
from .messages import CALL, Message, as_json, holds_parts, normalized, role_of

_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_TOOLS = ("tools", "functions")


class Chat(NamedTuple):
    """A row's messages, the tools in OpenAI's form, and the variables that the row gives its template."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]


def chat_of(row: Row, answered: object, prompt: object = ()) -> Chat:
    """Return the chat of these messages, with what the row's other columns add. No answer in `prompt` is trained."""
    if media := next((name for name in _MEDIA if row.get(name)), None):
        raise DataError(f"its {media!r} cannot be trained, since the models read only text. Take the column out.")
    context, rest = _items(prompt), _items(answered)
    padded = any(map(_is_padded, context + rest))
    messages = list[Message]()
    for number, given in enumerate(context + rest):
        try:
            for message in normalized(_without_padding(given) if padded else given):
                _append(messages, message | {"weight": 0} if number < len(context) else message)
        except DataError as error:
            raise DataError(f"message {number + 1}: {error}") from error
    tools = list[dict[str, Any]]()
    for given in [*map(row.get, _TOOLS), *(message.pop(key, None) for message in messages for key in _TOOLS)]:
        listed = decoded(given, "tools") or []
        tools += [tool for tool in map(_tool, listed if isinstance(listed, list) else [listed]) if tool not in tools]
    variables = decoded(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise DataError("'chat_template_kwargs' must be a mapping.")
    return Chat(
        _with_system(messages, row.get("system") or row.get("system_prompt")),
        tools,
        {name: value for name, value in variables.items() if value is not None},
    )


def alpaca_messages(row: Row) -> list[Message]:
    """Return an Alpaca row's `history`, its `instruction` with the `input` on a new line, and its `output`."""
    question = [row["instruction"], row.get("input")]
    history = decoded(row.get("history"), "history") or []
    if not any(question) or not all(isinstance(text, str | None) for text in question):
        raise DataError("'instruction' and 'input' must be text.")
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise DataError("'history' must be a list of pairs, each a prompt and its answer.")
    turns = [*history, ["\n".join(filter(None, question)), row["output"]]]
    return [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _items(messages: object) -> list[Any]:
    if isinstance(messages, dict):
        # `datasets` before 4.0 stored a list of messages as one list for each field.
        if all(isinstance(values, list) for values in messages.values()):
            return [dict(zip(messages, values, strict=True)) for values in zip(*messages.values(), strict=True)]
        return [messages]
    if not isinstance(messages, list | tuple):
        raise DataError(f"a chat must be a list of messages, not {str(messages)[:80]!r}.")
    return list(messages)


def _append(messages: list[Message], message: Message) -> None:
    """Append a message. A call that has a role of its own joins the answer before it, or begins one."""
    if message["role"] != CALL:
        messages.append(message)
    elif (
        messages
        and messages[-1]["role"] == "assistant"
        and messages[-1].get("weight") == message.get("weight")
        and "reasoning_content" not in message
    ):
        messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
    else:
        messages.append(message | {"role": "assistant"})


def _with_system(messages: list[Message], system: object) -> list[Message]:
    if not system:
        return messages
    first = normalized({"role": "system", "content": system})[-1]
    if not messages or messages[0]["role"] != "system":
        return [first, *messages]
    if messages[0]["content"] != first["content"]:
        raise DataError("it has a 'system' column and another system message. Keep one.")
    return messages


def _is_padded(message: object) -> bool:
    """Detect a message that came from a table, whose schema gives even a user's message a null field for calls."""
    if not isinstance(message, dict):
        return False
    if role_of(message.get("role") or message.get("from")) != "user":
        return False
    parts = message["content"] if isinstance(message.get("content"), list) else []
    fields = ("tool_calls", CALL, "input", "arguments")
    return any(isinstance(item, dict) and item.get(key, 0) is None for item in (message, *parts) for key in fields)


def _without_padding(message: object) -> object:
    if not isinstance(message, dict):
        return message
    fields = ("tool_calls", CALL, "content") if holds_parts(message.get("content")) else ("tool_calls", CALL)
    return message | {key: _without_nulls(message[key]) for key in fields if key in message}


def _without_nulls(value: object, kept: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item, kept) for key, item in value.items() if item is not None or key in kept}
    return [_without_nulls(item, kept) for item in value] if isinstance(value, list) else value


def _tool(given: object) -> dict[str, Any]:
    # In a JSON schema, only these keys can mean null. Any other null is a table's padding.
    tool = _without_nulls(decoded(given, "tools"), kept=("default", "const"))
    function = decoded(tool.get("function") or tool, "tools") if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f"each of 'tools' needs a 'name', unlike {str(given)[:80]}.")
    names = dict.fromkeys(("input_schema", "inputSchema"), "parameters")
    function = {names.get(key, key): value for key, value in function.items() if key != "type"}
    if isinstance(function.get("parameters"), str):
        function["parameters"] = decoded(function["parameters"], "parameters") or {}
    as_json(function, "tools")
    return {"type": "function", "function": function}
