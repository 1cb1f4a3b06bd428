"""Read a source a row at a time, and a file of plain text a block at a time."""

import csv
import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

import datasets
from pyarrow.parquet import ParquetFile

from .sources import HubSet, Source

LARGEST_ROW = 2**28
"""Characters in a row, or in a JSON file that is one array. Either is in memory whole."""

_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")

Rows = Iterator[tuple[str, object]]
"""Where each row is, such as "line 3", and the row."""


@contextmanager
def naming(source: Source) -> Iterator[None]:
    """Whatever goes wrong while `source` is read becomes a `ValueError` with its name."""
    try:
        yield
    except UnicodeError as error:
        raise ValueError(f"{source} is not UTF-8 text ({error}). Convert it, or leave it out.") from error
    except (ValueError, OSError, EOFError, csv.Error, zlib.error) as error:
        raise ValueError(f"{source} cannot be read: {error}") from error


def is_plain_text(path: Path) -> bool:
    return _kind(path) not in _TABLES


def read_blocks(path: Path) -> Iterator[str]:
    with _open(path) as file:
        yield from iter(partial(file.read, 2**16), "")


def read_rows(source: Source) -> Rows:
    if isinstance(source, HubSet):
        yield from _numbered(iter(source.load()))
    elif not source.stat().st_size:
        return
    elif (kind := _kind(source)) == ".arrow":
        yield from _numbered(iter(datasets.Dataset.from_file(str(source))))
    elif kind == ".parquet":
        # With a buffer it reads a page at a time. A row group can be the whole file.
        with ParquetFile(source, buffer_size=2**20, pre_buffer=False) as table:
            yield from _numbered(row for batch in table.iter_batches(32) for row in batch.to_pylist())
    else:
        # Not through Arrow, which wants one schema for a whole file, and reads text that looks like a date as one.
        with _open(source) as file:
            yield from _csv_rows(file, kind) if kind in (".csv", ".tsv") else _json_rows(file, kind)


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        if "\0" in file.read(2):
            raise UnicodeError("it begins with a zero byte, as UTF-16 does")
        file.seek(0)
        yield file


def _numbered(rows: Iterator[object]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _within_limit(text: str, what: str) -> str:
    if len(text) > LARGEST_ROW:
        raise ValueError(f"{what} has more than {LARGEST_ROW:,} characters. Save it as JSON Lines, in shorter rows.")
    return text


def _json_rows(file: TextIO, kind: str) -> Rows:
    """A `.json` file is one array, or JSON Lines as `datasets` writes them."""
    if kind == ".json" and file.read(2**10).lstrip().startswith("["):
        file.seek(0)
        yield from _numbered(iter(json.loads(_within_limit(file.read(LARGEST_ROW + 1), "the array"))))
        return
    file.seek(0)
    for number, line in enumerate(iter(partial(file.readline, LARGEST_ROW + 1), ""), 1):
        try:
            if _within_limit(line, f"line {number}").strip():
                yield f"line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg}). Each line must hold one row.") from error


def _csv_rows(file: TextIO, kind: str) -> Rows:
    csv.field_size_limit(LARGEST_ROW)
    # Strict, or a quote that is never closed would swallow the rows after it.
    lines = csv.reader(file, dialect="excel" if kind == ".csv" else "excel-tab", strict=True)
    header = [name.strip() for name in next((fields for fields in lines if "".join(fields).strip()), [])]
    for number, fields in enumerate(filter(None, lines), 1):
        if "".join(fields[len(header) :]).strip():
            raise ValueError(f"row {number} has more fields than the header. Quote text that holds the separator.")
        yield f"row {number}", dict.fromkeys(header) | dict(zip(header, fields, strict=False))
