"""From a source's rows to tokens: text, chats, and rows that are tokens already."""

import copy
import datetime
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from .chats import ChatEncoder, Labelled
from .clock import Clock
from .columns import ALPACA, NESTED, PAIR, Row, choose_columns, decoded, lower_case, messages_or_text
from .dialects import alpaca_messages, chat_of
from .errors import DataError
from .formats import is_plain_text
from .rows import naming, read_blocks, read_rows
from .sources import Source
from .switches import is_trained
from .templates import LONGEST_CHAT
from .texts import TextEncoder
from .token_ids import read_token_ids

PART_CHARACTERS = 2**17
"""Characters that are tokenized at once. The tokenizer needs some hundred bytes for each."""

_BLANK = "blank rows or files are skipped"
# Tokenizers split between two words themselves, so a cut there changes no token.
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)

Part = tuple[str | NDArray[np.int32], bool, bool]
"""A document or a slice of a long one, and whether it is the document's first and its last.

It is text that is yet to be tokenized, or tokens. A token without a label is stored as `~id`.
"""


class Encoder:
    """Turns sources into parts of documents, and parts into tokens. The arguments are those of `Corpus`."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        column: str | None,
        variables: dict[str, Any],
        date: datetime.date,
        *,
        legacy: bool = False,
    ) -> None:
        # A call changes a tokenizer's state, which is part of the cache's key.
        self._tokenizer = copy.deepcopy(tokenizer)
        self._column, self._variables, self._legacy = column, variables, legacy
        self.clock = Clock(date)
        self.notes = Counter[str]()
        """What was left out, and how often."""
        self.rows = 0
        """The number of rows and files of text that have been read."""
        self._texts = TextEncoder(self._tokenizer, self.notes)

    def parts(self, source: Source) -> Iterator[Part]:
        """Yield the source's documents in order, long text in several parts."""
        with naming(source):
            if isinstance(source, Path) and is_plain_text(source):
                self.rows += 1
                yield from self._text(read_blocks(source))
                return
            unit, rows = read_rows(source, legacy=self._legacy)
            for number, row in rows:
                self.rows += 1
                try:
                    yield from self._row(row)
                except (ValueError, RecursionError) as error:
                    raise DataError(f"{unit} {number}: {error}") from error

    def tokenize(self, parts: list[Part]) -> tuple[NDArray[np.int32], list[int]]:
        """Return the parts' tokens end to end, and the positions among them at which a document ends."""
        texts = [content for content, _, _ in parts if isinstance(content, str)]
        self._texts.count_special_spellings(texts)
        ids, prefix, suffix = iter(self._texts.ids(texts)), self._texts.prefix, self._texts.suffix
        stream, ends = array("i"), []
        for content, first, last in parts:
            if isinstance(content, str):
                stream.fromlist((prefix if first else []) + next(ids) + (suffix if last else []))
            else:
                stream.frombytes(content.tobytes())
            if last:
                ends.append(len(stream))
        return np.array(stream, np.int32), ends

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer, self._variables, self.notes, self.clock, legacy=self._legacy)

    def _row(self, row: object) -> Iterable[Part]:
        if not isinstance(row, dict):
            raise DataError(f"it is of type {type(row).__name__}, not a row with columns.")
        if not self._column and "text" not in row:
            row = lower_case(row)
        columns = choose_columns(row, self._column)
        value = row[column := columns[-1]]
        if column != "text":
            value = decoded(value, column) if column.lower() in NESTED else messages_or_text(value)
        if not value and value in (None, "", []):
            self.notes[_BLANK] += 1
            return ()
        if not is_trained(row, columns, self.notes, strict=not self._column):
            return ()
        if len(columns) == 1 and isinstance(value, str) and column.lower() not in NESTED:
            value.encode()  # JSON can spell half a surrogate pair, which the tokenizer reports as a wrong type
            if len(text := self._texts.without_bos_and_eos(value)) <= PART_CHARACTERS and text.strip():
                return ((text, True, True),)
            return self._text(text[start : start + PART_CHARACTERS] for start in range(0, len(text), PART_CHARACTERS))
        return ((np.where(trained, ids, ~ids), True, True) for ids, trained in self._labelled(row, columns, value))

    def _labelled(self, row: Row, columns: tuple[str, ...], value: object) -> Iterator[Labelled]:
        if columns in (PAIR, ALPACA) and row.get("label", row.get("kto_tag")) is False:
            raise DataError("its 'label' marks the answer as bad, and it would be trained as good. Take such rows out.")
        if columns == ALPACA:
            return self._chats.encode(chat_of(row, alpaca_messages(row)))
        if columns == PAIR:
            return self._pair(row, value)
        if not isinstance(value, list | dict):
            raise DataError(f"{columns[0]!r} is of type {type(value).__name__}, not text, messages or token ids.")
        if isinstance(value, dict) or isinstance(value[0], dict) or str(value[0]).lstrip().startswith("{"):
            return self._chats.encode(chat_of(row, value))
        return read_token_ids(row, columns[0])

    def _pair(self, row: Row, completion: object) -> Iterator[Labelled]:
        prompt = messages_or_text(row["prompt"])
        if isinstance(prompt, list | dict) and prompt and isinstance(completion, list | dict):
            return self._chats.encode(chat_of(row, completion, prompt))
        if not (isinstance(prompt, str) and isinstance(completion := row["completion"], str)):
            raise DataError("'prompt' and 'completion' must both be text, or both be lists of messages.")
        if row.get("system") or row.get("tools"):
            raise DataError("'system' and 'tools' need a chat template. Give the prompt and completion as messages.")
        if len(text := self._texts.without_bos_and_eos(prompt + completion)) > LONGEST_CHAT:
            raise DataError(f"the prompt and its completion have more than {LONGEST_CHAT:,} characters.")
        text.encode()
        self._texts.count_special_spellings([text])
        alone, both = self._texts.ids([prompt.removeprefix(self._texts.bos), text])
        # A token that spans the two belongs to the completion.
        start = len(self._texts.prefix) + len(commonprefix([alone, both]))  # noqa: RUF071
        tokens = np.array(self._texts.prefix + both + self._texts.suffix, np.int32)
        return iter([(tokens, np.arange(len(tokens)) >= start)])

    def _text(self, blocks: Iterable[str]) -> Iterator[Part]:
        text, first = "", True
        for block in blocks:
            text += block
            while len(text) > PART_CHARACTERS:
                cut = words.end() if (words := _UP_TO_LAST_WORD.match(text, 0, PART_CHARACTERS)) else PART_CHARACTERS
                yield text[:cut], first, False
                text, first = text[cut:], False
        if first and not text.strip():
            self.notes[_BLANK] += 1
        else:
            yield text, first, True
