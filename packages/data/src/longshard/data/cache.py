"""Tokenize sources once, into the cache of `datasets`, which lets one process write while the others wait."""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow
import xxhash
from datasets.fingerprint import Hasher
from numpy.typing import NDArray
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from .encoding import PART_CHARACTERS, Encoder, Part
from .errors import DataError
from .sources import Source, fingerprint
from .texts import asks_for_bos

_VERSION = 6
"""Part of the cache's key. Raise it when the same files give other tokens."""

_STATS = ("lengths", "labels", "checksums", "hashes")
# The documents lie end to end. A row is a block of that stream, with the statistics of the documents that end in it.
_FEATURES = datasets.Features(
    tokens=datasets.LargeList(datasets.Value("int32")),
    size=datasets.Value("int64"),
    largest=datasets.Value("int64"),
    notes=datasets.Value("string"),
    **dict.fromkeys(_STATS, datasets.LargeList(datasets.Value("int64"))),
)


def cached_blocks(
    sources: Sequence[Source], column: str | None, tokenizer: PreTrainedTokenizerBase, variables: dict[str, Any]
) -> pyarrow.Table:
    """Return the table of the sources' tokens, which is written unless the same content has been read before."""
    contents = list(map(fingerprint, sources))
    key = Hasher.hash((_VERSION, json.dumps([contents, column, variables]), tokenizer, asks_for_bos(tokenizer)))
    quiet = datasets.are_progress_bars_disabled()

    def blocks() -> Iterator[dict[str, object]]:
        encoder, stats, empty = Encoder(tokenizer, column, variables), _DocumentStats(), True
        with tqdm(desc="Tokenizing", unit=" rows", disable=quiet) as bar:
            for parts in _batches(part for source in sources for part in encoder.parts(source)):
                stream, ends = encoder.tokenize(parts)
                ended, largest = stats.add(stream, ends), np.maximum(stream, ~stream).max(initial=0)
                yield {
                    "tokens": stream,
                    "size": len(stream),
                    "largest": largest,
                    "notes": json.dumps(encoder.notes),
                } | ended
                empty &= not len(ended["lengths"])
                bar.update(encoder.rows - bar.n)
        if empty:
            skipped = "".join(f" {count:,} {what}." for what, count in encoder.notes.items() if count)
            raise DataError(f"There is no text in {sources[0]}{' or the other files' * bool(sources[1:])}.{skipped}")
        # Otherwise the tokens would be cached under the key of what the file held before.
        if changed := next((s for s, then in zip(sources, contents, strict=True) if fingerprint(s) != then), None):
            raise DataError(f"{changed} changed while it was read. Start again once it is written.")

    try:
        if not quiet:
            datasets.disable_progress_bars()  # the bar of `datasets` would count blocks, not rows
        return datasets.Dataset.from_generator(blocks, _FEATURES, fingerprint=key, writer_batch_size=8).data
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None
    finally:
        if not quiet:
            datasets.enable_progress_bars()


class _DocumentStats:
    """Measures the documents of a stream that comes in blocks.

    The checksums make up the digest that stored runs hold. They are too short to tell documents apart, which is
    what the hashes are for.
    """

    def __init__(self) -> None:
        self._length, self._checksum, self._hash = 0, 0, xxhash.xxh3_64()

    def add(self, stream: NDArray[np.int32], ends: list[int]) -> dict[str, NDArray[np.int64]]:
        """Take the next block, and return the statistics of the documents that end at these positions in it."""
        bounds = np.array([0, *ends])
        lengths = np.diff(bounds)
        # Only text comes in several blocks, and all of it has labels. No first token is ever predicted.
        unlabelled = np.cumsum(np.insert(stream < 0, 0, False))
        ignored = unlabelled[bounds[1:]] - unlabelled[np.minimum(bounds[:-1] + 1, bounds[1:])]
        lengths[:1] += self._length
        tokens, start, checksums, hashes = stream.data, 0, [], []
        for end in ends:
            checksums.append(zlib.crc32(document := tokens[start:end], self._checksum))
            self._hash.update(document)
            hashes.append(self._hash.intdigest() >> 1)
            self._hash.reset()
            start, self._checksum, self._length = end, 0, 0
        self._length += len(stream) - start
        self._checksum = zlib.crc32(tokens[start:], self._checksum)
        self._hash.update(tokens[start:])
        columns = (lengths, lengths - 1 - ignored, checksums, hashes)
        return {name: np.array(values, np.int64)[lengths > 0] for name, values in zip(_STATS, columns, strict=True)}


def _batches(parts: Iterable[Part]) -> Iterator[list[Part]]:
    """Group parts into batches of bounded size. The last batch comes when all is read, and may be empty."""
    batch, size = [], 0
    for part in parts:
        batch.append(part)
        size += len(part[0])
        if size >= 8 * PART_CHARACTERS or len(batch) >= 2**14:
            yield batch
            batch, size = [], 0
    yield batch
