"""Find the user's files, and read the documents in them."""

import glob
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

import datasets

_TABLES = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet"}


def find_files(sources: Sequence[str]) -> list[Path]:
    """The files that paths, folders and globs name, each once. No source means the Python standard library."""
    if not sources:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    files: list[Path] = []
    for source in sources:
        path = Path(source).expanduser()
        pattern = glob.escape(str(path)) if path.exists() else str(path)
        # Unlike pathlib's, this glob takes absolute patterns and leaves out hidden files, such as those of .git.
        matches = glob.glob(f"{pattern}/**" if path.is_dir() else pattern, recursive=True)  # noqa: PTH207
        if not (found := sorted(Path(match).absolute() for match in matches if Path(match).is_file())):
            raise ValueError(f"No file matches {source}.")
        files += found
    return list(dict.fromkeys(files))


def read_texts(path: Path, column: str) -> Iterator[str]:
    """A table holds one document a row; any other file is one document of UTF-8 text."""
    try:
        if builder := _TABLES.get(path.suffix.lower()):
            yield from _read_column(path, builder, column)
        else:
            yield path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Convert it, or leave it out.") from error
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error


def _read_column(path: Path, builder: str, column: str) -> Iterator[str]:
    rows = datasets.load_dataset(builder, data_files=glob.escape(str(path)), split="train", streaming=True)
    for number, row in enumerate(rows, 1):
        if not isinstance(text := row.get(column), str):
            raise ValueError(
                f"row {number} has no text in the column {column!r}. Its columns are {', '.join(row)}; "
                "choose one with --text-column."
            )
        yield text
