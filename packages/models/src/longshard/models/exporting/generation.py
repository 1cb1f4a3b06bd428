"""An export's `generation_config.json`."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from longshard.dtensor import UserError

from .json_files import read_json, write_json

_FILE = "generation_config.json"
_ANSWER = "\ufdd2\ufdef\ufdd3"
"""Noncharacters, which no template writes by itself."""


def write_generation_config(
    config: PreTrainedConfig, folder: Path, source: Path | None, tokenizer: PreTrainedTokenizerBase | None
) -> None:
    """Copy the source's generation settings, and make them stop where the chat template ends an answer.

    Args:
        config: The model's config. Its token ids are used if the source has no generation settings.
        folder: Where to write. Nothing is written if there is nothing to copy or to add.
        source: The source's folder.
        tokenizer: The tokenizer with the chat template, or `None` to add no stop tokens.
    """
    try:
        settings = read_json(source / _FILE) if source else {}
    except UserError:  # transformers ignores a damaged file too
        settings = {}
    ids = {key: getattr(config, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    known = settings.get("eos_token_id", ids["eos_token_id"])
    stops = [known] if isinstance(known, int) else list(known or ())
    ends = dict.fromkeys(_turn_ends(tokenizer) if tokenizer is not None and tokenizer.chat_template else ())
    if added := [token for token in ends if token not in stops]:
        settings = settings or {key: value for key, value in ids.items() if value is not None}
        settings.pop("_from_model_config", None)  # it lets transformers derive the settings from config.json again
        write_json(folder / _FILE, settings | {"eos_token_id": stops + added})
    elif source and settings:
        shutil.copyfile(source / _FILE, folder / _FILE)


def _turn_ends(tokenizer: PreTrainedTokenizerBase) -> Iterator[int]:
    """Yield the special tokens that follow an answer: its end of turn, or else the markers of the next roles."""
    special = {token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}]
    ending = _after_answer(tokenizer, chat)
    if found := [(ending.find(token), -len(token), token) for token in special if token in ending]:
        yield special[min(found)[2]]
        # A tool call may have an ending of its own. Templates want its arguments as a mapping or as text.
        for arguments in ({"a": "?"}, '{"a": "?"}'):
            call = {"type": "function", "id": "a" * 9, "function": {"name": _ANSWER, "arguments": arguments}}
            ending = _after_answer(tokenizer, [chat[0], {"role": "assistant", "content": "", "tool_calls": [call]}])
            yield from (number for token, number in special.items() if ending.rstrip().endswith(token))
        return
    for speaker in ("user", "tool"):
        following = _after_answer(tokenizer, [*chat, {"role": speaker, "content": "?"}]).lstrip()
        if markers := [token for token in special if following.startswith(token)]:
            yield special[max(markers, key=len)]
        elif tokenizer.eos_token_id is not None:
            yield tokenizer.eos_token_id


def _after_answer(tokenizer: PreTrainedTokenizerBase, chat: list[Any]) -> str:
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except (TemplateError, TypeError, ValueError):  # it refuses such a chat, so none was trained
        return ""
    return str(text).partition(_ANSWER)[2]
