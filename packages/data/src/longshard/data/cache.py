"""Tokenize sources once, into a file that is checked against its digest whenever it is opened.

A folder is named after all that decides its tokens, except the date. Only tokenizing shows whether the date matters, so
it is in the file's name, which is `DATE.DIGEST.arrow`. A rename thus publishes the tokens and their digest at once.
"""

import datetime
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import xxhash
from datasets.fingerprint import Hasher
from filelock import FileLock
from transformers import PreTrainedTokenizerBase

from .blocks import SCHEMA, tokenized_blocks
from .encoding import Encoder
from .errors import DataError
from .legacy import legacy_blocks
from .sources import Source, content_hash, fingerprint
from .texts import asks_for_bos

_VERSION = 7
"""Part of the cache's key. Raise it when the same files give other tokens."""
_ANY_DATE = "any-date"
_BLOCKS_IN_A_BATCH = 8

_logger = logging.getLogger(__name__)


def cached_blocks(
    sources: Sequence[Source],
    column: str | None,
    tokenizer: PreTrainedTokenizerBase,
    variables: dict[str, Any],
    date: datetime.date,
    *,
    legacy: bool,
) -> pyarrow.Table:
    """Return the table of the sources' tokens, which is written unless the cache has it intact.

    The arguments are those of `Corpus`. One process writes, and any others wait for it.
    """
    contents = list(map(fingerprint, sources))
    if legacy and (table := legacy_blocks(contents, column, tokenizer, variables)) is not None:
        return table
    key = json.dumps([_VERSION, contents, column, variables, legacy, _tokenizer_content(tokenizer)])
    folder = Path(datasets.config.HF_DATASETS_CACHE, "longshard", f"tokens-{xxhash.xxh3_128_hexdigest(key.encode())}")
    if (table := _intact(folder, date)) is not None:
        return table
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if (table := _intact(folder, date)) is not None:  # another process has written it meanwhile
            return table
        for damaged in _files(folder, date):
            _logger.warning("The cache of tokens %s is damaged, so the data is tokenized again.", damaged)
            damaged.unlink()
        encoder, partial = Encoder(tokenizer, column, variables, date, legacy=legacy), folder / "partial"
        try:
            _write(partial, tokenized_blocks(sources, encoder))
            # Otherwise the tokens would be cached under the key of what the file held before.
            if changed := next((s for s, then in zip(sources, contents, strict=True) if fingerprint(s) != then), None):
                raise DataError(f"{changed} changed while it was read. Start again once it is written.")
            # A run that has recorded no date goes on with the one in its cache.
            valid_on = date if encoder.clock.was_read and not legacy else _ANY_DATE
            return _mapped(partial.replace(folder / f"{valid_on}.{content_hash(partial)}.arrow"))
        finally:
            partial.unlink(missing_ok=True)


def _tokenizer_content(tokenizer: PreTrainedTokenizerBase) -> list[object]:
    """Return what decides a tokenizer's output, without the path that it was loaded from."""
    # A tokenizer that is written in Python has no standard form, so all of it counts.
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else Hasher.hash(tokenizer)
    templates = json.dumps(tokenizer.chat_template, sort_keys=True)
    special = json.dumps(tokenizer.special_tokens_map, sort_keys=True)
    return [xxhash.xxh3_128_hexdigest(rules.encode()), templates, special, asks_for_bos(tokenizer)]


def _files(folder: Path, date: datetime.date) -> list[Path]:
    return [*folder.glob(f"{_ANY_DATE}.*.arrow"), *folder.glob(f"{date}.*.arrow")]


def _intact(folder: Path, date: datetime.date) -> pyarrow.Table | None:
    """Return the folder's table for this date, unless it is missing or damaged. This needs no lock."""
    for file in _files(folder, date):
        with suppress(OSError):  # the disk has lost a block, or another process has just deleted the file as damaged
            if file.name.endswith(f".{content_hash(file)}.arrow"):
                return _mapped(file)
    return None


def _mapped(file: Path) -> pyarrow.Table:
    return pyarrow.ipc.open_stream(pyarrow.memory_map(str(file))).read_all()


def _write(file: Path, blocks: Iterator[dict[str, object]]) -> None:
    try:
        with file.open("wb") as stream, pyarrow.ipc.new_stream(stream, SCHEMA) as writer:
            while batch := list(islice(blocks, _BLOCKS_IN_A_BATCH)):
                writer.write_batch(pyarrow.RecordBatch.from_pylist(batch, SCHEMA))
    except OSError as error:
        raise DataError(
            f"The tokens cannot be written to {file.parent} ({error}). Make room, or set HF_DATASETS_CACHE to another "
            "folder."
        ) from error
