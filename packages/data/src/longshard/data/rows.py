"""Read a source a row at a time, and a file of plain text a block at a time."""

import csv
import json
import lzma
import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import datasets
import pyarrow
from pyarrow.parquet import ParquetFile

from .arrow import rows_of
from .columns import choose_columns
from .errors import DataError
from .formats import kind_of, open_text
from .sources import HubSet, Source

LARGEST_ROW = 2**28
"""The most characters in a row, or in a JSON file that is one array. Either is in memory whole."""

Rows = Iterator[tuple[int, object]]
"""Pairs of a row's number and the row."""


@contextmanager
def naming(source: Source) -> Iterator[None]:
    """Enclose the reading of a source, so that an error's message names it.

    Args:
        source: The file or the data set that the block reads.

    Raises:
        DataError: If the block fails to open, decompress, decode or parse it.
    """
    try:
        yield
    except UnicodeError as error:
        raise DataError(f"{source} is not UTF-8 text ({error}). Convert it, or leave it out.") from error
    except (ValueError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"{source} cannot be read: {error}") from error


def read_blocks(path: Path) -> Iterator[str]:
    """Yield a file of plain text in blocks."""
    with open_text(path) as (file, _):
        if _begins_with_rows(first := file.read(2**16)):
            raise DataError("it holds JSON Lines, which would be trained as text. End its name with .jsonl.")
        yield first
        yield from iter(partial(file.read, 2**16), "")


def _begins_with_rows(text: str) -> bool:
    try:
        row = json.loads(text.partition("\n")[0]) if text.startswith("{") else {}
        return bool(choose_columns(row, None))
    except (ValueError, RecursionError):
        return False


def read_rows(source: Source, *, legacy: bool = False) -> tuple[str, Rows]:
    """Return what a source's row numbers count ("row" or "line"), and its numbered rows. `Corpus` explains `legacy`."""
    if isinstance(source, HubSet):
        return "row", _data_set_rows(source.load())
    if not source.stat().st_size:
        return "row", iter(())
    if (kind := kind_of(source)) == ".arrow":
        return "row", _arrow_rows(source)
    if kind == ".parquet":
        return "row", _parquet_rows(source)
    # Arrow does not read the text formats: it wants one schema for a file, and parses text that looks like a date.
    if kind in (".csv", ".tsv"):
        return "row", _csv_rows(source, kind, legacy=legacy)
    with open_text(source) as (file, beginning):
        if kind == ".json" and beginning.removeprefix(BOM_UTF8).lstrip().startswith(b"["):
            if len(text := file.read(LARGEST_ROW + 1)) > LARGEST_ROW:
                raise _too_large("the array")
            return "row", enumerate(json.loads(text), 1)
    return "line", _json_lines(source)  # `datasets` writes JSON Lines to `.json` files too


def _data_set_rows(rows: datasets.Dataset) -> Rows:
    return enumerate(rows_of(rows.with_format("arrow").iter(256)), 1)


def _arrow_rows(path: Path) -> Rows:
    """Read Arrow's format for files, which is also Feather's, or that for streams, which `datasets` writes."""
    with pyarrow.memory_map(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
        yield from enumerate(rows_of(slices), 1)


def _parquet_rows(path: Path) -> Rows:
    # With a buffer it reads a page at a time. A row group can be the whole file.
    with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
        yield from enumerate(rows_of(table.iter_batches(64, use_threads=False)), 1)


def _too_large(what: str) -> DataError:
    return DataError(f"{what} has more than {LARGEST_ROW:,} characters. Save it as JSON Lines, in shorter rows.")


def _json_lines(path: Path) -> Rows:
    with open_text(path) as (file, _):
        for number, line in enumerate(iter(partial(file.readline, LARGEST_ROW + 1), ""), 1):
            if len(line) > LARGEST_ROW:
                raise _too_large(f"line {number}")
            try:
                if not line.isspace():
                    yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise DataError(f"line {number} is not JSON ({error.msg}). Each line must hold one row.") from error


def _csv_rows(path: Path, kind: str, *, legacy: bool) -> Rows:
    with open_text(path) as (file, _):
        first = file.readline()
        opening = ["\n" if re.fullmatch(r"sep=[,;\t]\n", first) else first]  # Excel's hint is no header
        while opening[-1].isspace():
            opening.append(file.readline())
        # The header shows the separator. In the rows, text is full of commas.
        names = re.sub(r'"[^"]*"', "name", opening[-1])
        separator = max(",;\t" if kind == ".csv" else "\t,;", key=names.count)
        # Many files with tabs quote nothing, so a quote after a space is text there.
        skips_spaces = separator != "\t" and not legacy
        is_spaced = f"{separator} " in names
        records = _records(chain(opening, file), separator, skips_spaces=skips_spaces, is_spaced=is_spaced)
        header = [name.strip() for name in next((fields for fields in records if "".join(fields).strip()), [])]
        if repeated := next((name for name in header if name and header.count(name) > 1), None):
            raise DataError(f"its header has {repeated!r} twice. Rename one of the columns.")
        for number, fields in enumerate(records, 1):
            if "".join(fields[len(header) :]).strip():
                raise DataError(f"row {number} has more fields than the header. Quote text that holds the separator.")
            yield number, dict.fromkeys(header) | dict(zip(header, fields, strict=False))


def _without_indents(fields: list[str]) -> list[str]:
    return [field.lstrip(" ") for field in fields]


def _joins_too_much(lines: list[str], fields: int, columns: int) -> bool:
    """Tell whether a TSV record of `fields` fields would be whole rows of `columns` if its quotes were text."""
    apart = min(lines[0].count("\t"), lines[-1].count("\t")) + 1
    return apart >= min(fields, columns) if lines[1:] else fields < columns <= apart


def _records(file: Iterable[str], separator: str, *, skips_spaces: bool, is_spaced: bool) -> Iterator[list[str]]:
    """Yield the fields of each record that has any.

    Args:
        file: The lines.
        separator: The character between two fields.
        skips_spaces: Whether spaces may stand between a separator and a field, as in `1, "Hello"`.
        is_spaced: Whether the header has such spaces. If not, they are skipped only in a record that has them before a
            quote, because programs write a text that begins with a space, such as a completion, without quotes.
    """
    csv.field_size_limit(LARGEST_ROW)
    lines, width = list[str](), 0

    def remembered(line: str) -> str:
        lines.append(line)
        return line

    # Without `strict`, a quote that is never closed would swallow the rows after it.
    reader = csv.reader(map(remembered, file), delimiter=separator, skipinitialspace=skips_spaces, strict=True)
    try:
        for fields in reader:
            # Many TSV files quote nothing. There, a quote that opens a field and one that ends a later field are text.
            width = width or (len(fields) if "".join(fields).strip() else 0)
            if separator == "\t" and _joins_too_much(lines, len(fields), width):
                raise DataError(
                    f'a quote (") in line {reader.line_num - len(lines) + 1} is closed in line {reader.line_num}, '
                    "which would join rows or fields. Save the rows as JSON Lines or CSV."
                )
            plain = next(csv.reader(lines, delimiter=separator)) if skips_spaces and not is_spaced else fields
            lines.clear()
            if fields:
                yield plain if _without_indents(plain) == _without_indents(fields) else fields
    except csv.Error as error:
        raise DataError(
            f'line {reader.line_num - len(lines) + 1}: {error}. A field that begins with a quote (") must end with '
            "one, and have each quote inside it twice."
        ) from error
