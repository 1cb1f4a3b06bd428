"""Normalize a message, whichever dialect it is written in.

A normalized message has a `role` and a `content` of text. An answer may also have `reasoning_content`, `tool_calls` in
OpenAI's form with the arguments as a mapping, and a `weight` of 0. A field that would be empty is absent, and unknown
fields are kept.
"""

import json
import math
import re
from contextlib import suppress
from itertools import starmap
from typing import Any

from .columns import decoded
from .errors import DataError

Message = dict[str, Any]

CALL = "function_call"
"""ShareGPT's role for a call. It becomes part of an answer."""
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "function_result", "tool_response", "tool_result"), "tool"),
    **dict.fromkeys((CALL, "function_calls", "tool_call", "tool_calls"), CALL),
}
REASONING = ("reasoning_content", "reasoning", "thinking")
_SWITCHES = ("weight", "loss_weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_CALL_PARTS = ("tool_use", "tool_call", CALL, "function")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text")
_RESULT_PARTS = ("tool_result", "tool_response", "function_call_output")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


def normalized(given: object) -> list[Message]:
    """Normalize a message. It becomes several messages if it holds tools' results as parts."""
    if not isinstance(given := decoded(given, "the message"), dict):
        raise DataError(f"it needs a 'role' and a 'content', unlike {str(given)[:80]}.")
    is_share_gpt = given.get("role") is None and given.get("from") is not None
    if is_share_gpt or (given.get("content") is None and isinstance(given.get("value"), str)):
        names = {"from": "role"} if is_share_gpt else {}
        names |= {"value": "content"} if given.get("value") is not None or "content" not in given else {}
        given = {names.get(key, key): value for key, value in given.items() if key not in names.values()}
    message = {str(key): value for key, value in given.items() if value is not None}
    role = message["role"] = role_of(message.get("role"))
    # An answer that is null would be trained as empty. A prompt or a tool's result may well be.
    said = message if role in ("assistant", CALL) else given
    if given.get("role") is None or not said.keys() & {"content", "tool_calls", CALL, "refusal", *REASONING}:
        raise DataError(f"it needs a 'role' and a 'content', unlike {str(given)[:80]}.")
    if message.get("train_detail") or message.get("audio"):
        raise DataError("'train_detail' and 'audio' cannot be trained. Take them out, or give input_ids and labels.")

    thoughts = list(dict.fromkeys(_text(thought) for key in REASONING if (thought := message.pop(key, None))))
    calls = _listed(decoded(message.pop("tool_calls", None), "tool_calls") or decoded(message.get(CALL), CALL))
    content, results = message.pop("content", ""), list[Message]()
    message.pop(CALL, None)
    if role == CALL:
        thought, content = split_thought(content) if isinstance(content, str) else ("", content)
        thoughts, calls, content = [*thoughts, thought], calls + _listed(decoded(content, "the call")), ""
    elif isinstance(content, list | dict) and (role != "tool" or _kinds(content) & set(_RESULT_PARTS)):
        content = _read_parts(_listed(content), thoughts, calls, results)
    message["content"] = _text(content) + str(message.pop("refusal", ""))
    if reasoning := "".join(thoughts):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    switches = {key: message.pop(key) for key in _SWITCHES if key in message}
    masked = message.pop("masked", False)  # torchtune's switch, which is true for off
    if role in ("assistant", CALL) and (_is_on("masked", masked) or not all(starmap(_is_on, switches.items()))):
        message["weight"] = 0
    return results if results and not message["content"] else [*results, message]


def role_of(given: object) -> str:
    """Return the normalized name of a role, such as `user` for `human`."""
    return _ROLES.get(str(given).lower().replace("-", "_"), str(given).lower())


def holds_parts(content: object) -> bool:
    """Whether a message's content is in parts, and not just any JSON."""
    media = ("image", "image_url", "input_image", "input_audio", "audio", "video", "file", "document")
    return bool(_kinds(content) & {*_TEXT_PARTS, *REASONING, *_CALL_PARTS, *_RESULT_PARTS, *media})


def split_thought(content: str) -> tuple[str, str]:
    """Return the reasoning that opens a text between `<think>` tags, and the rest."""
    match = _THOUGHT.match(content)
    return (match[1].strip("\n"), match[2].lstrip("\n")) if match else ("", content)


def as_json(value: object, name: str) -> str:
    """Serialize a value as the templates' `tojson` filter does."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise DataError(
            f"{name!r} holds what JSON cannot ({error}). Arrow reads text that looks like a date as one, and its "
            "spelling is then lost. Give the rows as JSON Lines, or this field as a JSON string."
        ) from error


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] if value else []


def _kinds(content: object) -> set[str]:
    return {str(part.get("type")) for part in _listed(content) if isinstance(part, dict)}


def _is_on(key: str, value: object) -> bool:
    if value not in (0, 1):
        raise DataError(f"an answer's {key!r} must be 0 or 1, not {value!r}.")
    return bool(value)


def _text(content: object) -> str:
    """Return text as it is, parts of text joined, and any other value, such as a tool's result, as JSON."""
    if isinstance(content, str):
        return content
    if _kinds(content) & {*_TEXT_PARTS, "image", "image_url"}:
        return "".join(map(_part_text, _listed(content)))
    if isinstance(content, float) and math.isnan(content):
        raise DataError("a text is NaN, as pandas writes a missing value. Write null, or drop the row.")
    return as_json(content, "content")


def _part_text(part: object) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") or "text" if isinstance(part, dict) else None
    if isinstance(part, dict) and kind in (*_TEXT_PARTS, *REASONING):
        if any(part.get(key) not in (None, 1) for key in _SWITCHES):
            raise DataError("a part of its 'content' has a weight of its own. Give input_ids and labels for that.")
        if (text := _first(part, "text", kind, "value", "content", "summary")) is not None:
            return _text(text)
    raise DataError(f"its 'content' has a part that is not text, {str(part)[:80]}. Take it out.")


def _read_parts(parts: list[Any], thoughts: list[str], calls: list[Any], results: list[Message]) -> str:
    """Return the parts' text, and append each other part to the list for its kind."""
    texts = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in REASONING:
            thoughts.append(_part_text(part))
        elif kind in _CALL_PARTS:
            calls.append(part.get("tool_call") or part.get(CALL) or part)
        elif kind in _RESULT_PARTS:
            fields = {
                "content": _first(part, "content", "output", "result", "text", "value"),
                "tool_call_id": _first(part, "tool_use_id", "tool_call_id", "call_id"),
            }
            if fields["content"] is None and part.keys() - {"type", "content", "tool_use_id", "is_error"}:
                raise DataError(f"a tool's result needs a 'content', unlike {str(part)[:80]}.")
            results += normalized({"role": "tool", "name": part.get("name"), **fields})
        else:
            texts.append(_part_text(part))
    return "".join(texts)


def _first(fields: dict[str, Any], *keys: str) -> Any:
    """Return the first of these fields that is not null, and if possible not empty: a table may be padded with both."""
    values = [fields[key] for key in keys if fields.get(key) is not None]
    return next((value for value in values if value not in ("", [], {})), values[0] if values else None)


def _call(given: object) -> dict[str, Any]:
    call = decoded(given, "tool_calls")
    function = decoded(call.get("function") or call, "function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f"a call needs a 'name' and its 'arguments', unlike {str(given)[:80]}.")
    arguments = _first(function, "arguments", "input", "parameters", "args")
    if arguments is None and any(function[key] for key in function.keys() - {"name", "type", "id", "call_id", "index"}):
        raise DataError(f"a call needs a 'name' and its 'arguments', unlike {str(given)[:80]}.")
    # Arguments that are not a JSON object stay a string, which some templates take. An object may be encoded twice.
    with suppress(DataError):
        if isinstance(parsed := decoded(decoded(arguments, ""), ""), dict | None):
            arguments = parsed or {}
    spelled = arguments if isinstance(arguments, str) else as_json(arguments, "arguments")
    function = {"name": function["name"], "arguments": arguments if isinstance(arguments, dict) else spelled}
    identifier = _first(call, "id", "call_id")
    return ({} if identifier is None else {"id": identifier}) | {"type": "function", "function": function}
