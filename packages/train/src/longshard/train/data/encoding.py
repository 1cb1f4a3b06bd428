"""From a source's rows to tokens: text, chats, and rows that are tokens already."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from .chats import ChatEncoder, Labelled
from .documents import IGNORED_LABEL
from .rows import is_plain_text, naming, read_blocks, read_rows
from .sources import Source

PART = 2**17
"""Characters that are tokenised at once. The tokenizer needs some hundred bytes for each."""

_COLUMNS = ("text", "messages", "input_ids")
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_BLANK = "blank rows or files are skipped"
# Tokenizers split between two words themselves, so a cut there changes no token.
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


class Part(NamedTuple):
    """A document, or a stretch of a long one."""

    content: str | NDArray[np.int32]
    """Text that is yet to be tokenised, or tokens. A token without a label is stored as `~id`."""
    last: bool


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, column: str | None) -> None:
        # A call changes a tokenizer's state, which is part of the cache's key.
        tokenizer = self._tokenizer = copy.deepcopy(tokenizer)
        self._column = column
        self.notes = Counter[str]()
        """What was left out, and how often."""
        # What it puts around a text goes around a document, not around each of its parts.
        probe = tokenizer("Some text.", return_special_tokens_mask=True)
        ids, added = probe["input_ids"], probe["special_tokens_mask"]
        head, tail = ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]
        if tokenizer.eos_token_id not in (None, *tail[-1:]):
            tail.append(tokenizer.eos_token_id)
        self._head, self._tail = np.array(head, np.int32), np.array(tail, np.int32)

    def parts(self, source: Source) -> Iterator[Part]:
        with naming(source):
            if isinstance(source, Path) and is_plain_text(source):
                yield from self._text(read_blocks(source))
                return
            for place, row in read_rows(source):
                try:
                    yield from self._row(row)
                except ValueError as error:
                    raise ValueError(f"{place}: {error}") from error

    def tokenize(self, parts: list[Part]) -> list[NDArray[np.int32]]:
        """Many at once, since the tokenizer spreads them over the cores."""
        texts = [part.content for part in parts if isinstance(part.content, str)]
        # A document that mentions a special token holds its characters, not the token.
        encoded = self._tokenizer(texts or [""], add_special_tokens=False, split_special_tokens=True, verbose=False)
        ids = iter(encoded["input_ids"])
        return [np.array(next(ids), np.int32) if isinstance(content, str) else content for content, _ in parts]

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer, self.notes)

    def _row(self, row: object) -> Iterator[Part]:
        if not isinstance(row, dict):
            raise ValueError(f"it is a {type(row).__name__}, not a row with columns.")
        column = self._choose_column(row)
        value = row[column]
        if value is None or value in ("", []):
            self.notes[_BLANK] += 1
        elif isinstance(value, str) and column.lower() not in ("messages", "input_ids"):
            value.encode()  # JSON can spell half a surrogate pair, which the tokenizer reports as a wrong type
            yield from self._text(value[start : start + PART] for start in range(0, len(value), PART))
        elif isinstance(value, list):
            is_chat = isinstance(value[0], dict)
            for tokens, counted in self._chats.encode(value, row.get("tools")) if is_chat else _tokens(row, column):
                yield Part(np.where(counted, tokens, ~tokens), last=True)
        else:
            raise ValueError(f"{column!r} holds a {type(value).__name__}, not text or a list of messages or token ids.")

    def _choose_column(self, row: Mapping[str, object]) -> str:
        wanted = [self._column] if self._column else _COLUMNS
        present = [name for name in wanted if name in row] or [name for name in row if name.lower() in wanted]
        if not present:
            names, columns = " or ".join(map(repr, wanted)), ", ".join(row) or "none"
            raise ValueError(f"it has no {names}. Its columns are {columns}; choose one with --text-column.")
        filled = [name for name in present if row[name] is not None]
        if len(filled) > 1:
            raise ValueError(f"it has both {filled[0]!r} and {filled[1]!r}. Choose one with --text-column.")
        return (filled or present)[0]

    def _text(self, blocks: Iterable[str]) -> Iterator[Part]:
        text, begun = "", False
        for block in blocks:
            text += block
            while len(text) > PART:
                cut = words.end() if (words := _UP_TO_LAST_WORD.match(text, 0, PART)) else PART
                if not begun:
                    yield Part(self._head, last=False)
                yield Part(text[:cut], last=False)
                text, begun = text[cut:], True
        if not begun and not text.strip():
            self.notes[_BLANK] += 1
            return
        if not begun:
            yield Part(self._head, last=False)
        yield Part(text, last=False)
        yield Part(self._tail, last=True)


def _tokens(row: Mapping[str, object], column: str) -> Iterator[Labelled]:
    """Without its padding, and as several documents if its `position_ids` restart."""
    ids = np.asarray(row[column])
    if ids.ndim != 1 or ids.dtype.kind != "i" or ids.min() < 0 or ids.max() >= 2**31:
        raise ValueError(f"{column!r} must be a list of token ids, or of messages.")

    def beside(name: str, default: NDArray[np.int64]) -> NDArray[np.int64]:
        values = default if row.get(name) is None else np.asarray(row[name])
        if values.shape != ids.shape or values.dtype.kind not in "ib":
            raise ValueError(f"{name!r} must hold an integer for each of the {len(ids)} tokens.")
        return values

    labels, ones = beside("labels", ids), np.ones_like(ids)
    real, counted = beside("attention_mask", ones) != 0, labels != IGNORED_LABEL
    if (labels != ids)[real & counted].any():
        raise ValueError(f"each label must be its own token's id, or {IGNORED_LABEL}. Do not shift the labels.")
    if not real.any():
        raise ValueError("its attention_mask leaves no token.")
    for name in _LOSS_MASKS:
        counted &= beside(name, ones) != 0
    starts = np.flatnonzero(np.diff(beside("position_ids", np.arange(len(ids)))[real]) <= 0) + 1
    return zip(np.split(ids[real].astype(np.int32), starts), np.split(counted[real], starts), strict=True)
