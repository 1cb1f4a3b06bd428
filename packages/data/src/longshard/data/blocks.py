"""The table that holds a corpus's tokens.

The documents lie end to end. A row is a block of that stream, with the statistics of the documents that end in it.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence

import datasets
import numpy as np
import pyarrow
import xxhash
from numpy.typing import NDArray
from tqdm.auto import tqdm

from .encoding import PART_CHARACTERS, Encoder, Part
from .errors import DataError
from .sources import Source

_STATS = ("lengths", "labels", "checksums", "hashes")
SCHEMA = pyarrow.schema(
    {
        "tokens": pyarrow.large_list(pyarrow.int32()),
        "size": pyarrow.int64(),
        "largest": pyarrow.int64(),
        "notes": pyarrow.string(),
        **dict.fromkeys(_STATS, pyarrow.large_list(pyarrow.int64())),
    }
)


def tokenized_blocks(sources: Sequence[Source], encoder: Encoder) -> Iterator[dict[str, object]]:
    """Yield the table's rows. Raises `DataError` if the sources cannot be read, or hold no document."""
    stats, empty = DocumentStats(), True
    with tqdm(desc="Tokenizing", unit=" rows", disable=datasets.are_progress_bars_disabled()) as bar:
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
        others = " or the other files" if sources[1:] else ""
        raise DataError(f"There is no text in {sources[0]}{others}.{skipped}")


class DocumentStats:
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
