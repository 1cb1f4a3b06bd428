"""What a file's name says of its content."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow

from .errors import DataError

_TABLES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow")
_SYNONYMS = dict.fromkeys((".ndjson", ".jl", ".jsonlines", ".jsonline", ".ldjson", ".jsonnl"), ".jsonl")
_SYNONYMS |= {
    ".pq": ".parquet",
    ".parq": ".parquet",
    ".feather": ".arrow",
    ".tab": ".tsv",
    ".zstd": ".zst",
    ".gzip": ".gz",
}
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar")
_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pyarrow.input_stream(path, compression="zstd"),
}


def kind_of(path: Path) -> str:
    """Return the extension, ignoring compression. A name such as `a.jsonl.00`, from `split`, is still JSON Lines."""
    suffixes = [suffix for suffix in map(_normalized_suffix, path.suffixes) if suffix not in _OPENERS] or [""]
    if suffixes[-1] in _TABLES + _ARCHIVES:
        return suffixes[-1]
    is_shard = any(suffix.startswith((".jsonl", ".json-")) for suffix in suffixes)
    if suffixes[-1][1:].isdigit() and suffixes[-2:-1] in ([".csv"], [".tsv"]):
        return suffixes[-2]
    return ".jsonl" if is_shard or (".json" in suffixes and suffixes[-1][1:].isdigit()) else suffixes[-1]


def _normalized_suffix(suffix: str) -> str:
    return _SYNONYMS.get(suffix.lower(), suffix.lower())


def is_plain_text(path: Path) -> bool:
    """Whether the file is one document, not a table of rows."""
    return kind_of(path) not in _TABLES


@contextmanager
def open_text(path: Path) -> Iterator[tuple[io.TextIOWrapper, bytes]]:
    """Open a text file, decompressing it if necessary, and yield it with its first bytes."""
    if kind_of(path) in _ARCHIVES:
        raise DataError("it is an archive. Unpack it, and name its folder.")
    with io.BufferedReader(_OPENERS.get(_normalized_suffix(path.suffix), io.FileIO)(path)) as stream:
        if b"\0" in (beginning := stream.peek())[:2]:
            raise UnicodeError("it begins with a zero byte, as UTF-16 does")
        yield io.TextIOWrapper(stream, "utf-8-sig"), beginning
