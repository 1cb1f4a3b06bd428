"""Find the user's files, and read the documents in them."""

import csv
import glob
import gzip
import json
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import datasets


def find_files(sources: Sequence[str], output: Path) -> list[Path]:
    """The files that paths, folders and globs name, each once, outside `output`; by default, Python's own source."""
    if not sources:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    files: list[Path] = []
    for source in sources:
        path = Path(source).expanduser()
        pattern = glob.escape(str(path)) if path.exists() else str(path)
        # Unlike pathlib's, this glob takes absolute patterns and leaves out hidden files, such as those of .git.
        matches = glob.glob(f"{pattern}/**" if path.is_dir() else pattern, recursive=True)  # noqa: PTH207
        paths = (Path(match).absolute() for match in matches)
        if not (
            found := sorted(p for p in paths if p.is_file() and not p.parent.resolve().is_relative_to(output.resolve()))
        ):
            raise ValueError(f"No file matches {source}, outside --output.")
        files += found
    return list(dict.fromkeys(files))


def read_texts(path: Path, column: str) -> Iterator[str]:
    """A table holds one document a row; any other file is one document. Text is UTF-8, and may be gzipped."""
    try:
        for text in _documents(path, column):
            if "\0" in text[:2]:
                raise UnicodeError("it begins with a zero byte, as UTF-16 does")
            yield text
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Convert it, or leave it out.") from error
    except (ValueError, OSError, EOFError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error


def _documents(path: Path, column: str) -> Iterator[str]:
    name = path.name.lower()
    kind = Path(name.removesuffix(".gz")).suffix
    if kind in (".parquet", ".json") and path.stat().st_size:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or each local file costs a request to the hub
        rows = datasets.load_dataset(kind[1:], data_files=glob.escape(str(path)), split="train", streaming=True)
        yield from _column(enumerate(rows, 1), column)
        return
    with (gzip.open if name.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig") as file:
        # Row by row: Arrow wants one schema for a whole file, and reads text that looks like a date as one.
        if kind in (".jsonl", ".ndjson"):
            yield from _column(_json_rows(file), column)
        elif kind in (".csv", ".tsv"):
            csv.field_size_limit(2**31 - 1)
            yield from _column(
                enumerate(csv.DictReader(file, dialect="excel" if kind == ".csv" else "excel-tab"), 1), column
            )
        else:
            yield file.read()


def _json_rows(lines: Iterable[str]) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg}).") from error


def _column(rows: Iterable[tuple[int, object]], column: str) -> Iterator[str]:
    for number, row in rows:
        if not isinstance(row, dict) or column not in row:
            columns = ", ".join(map(str, row)) if isinstance(row, dict) else "none"
            raise ValueError(
                f"row {number} has no {column!r}. Its columns are {columns}; choose one with --text-column."
            )
        if None in row:
            raise ValueError(f"row {number} has more fields than the header. Quote text that holds the separator.")
        if not isinstance(row[column], str | None):
            raise ValueError(f"row {number} has a {type(row[column]).__name__} in {column!r}, not text.")
        yield row[column] or ""
