"""What `--data` names: files, and data sets of the Hugging Face hub."""

import glob
import hashlib
import os
import sysconfig
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import xxhash

from .errors import DataError
from .formats import kind_of
from .splits import split_files, split_names

HUB = "hf:"
"""Marks a hub name. Without it, a mistyped path could train on a stranger's data set."""


@dataclass(frozen=True)
class HubSet:
    """A data set of the hub: `hf:NAME`, `hf:NAME:CONFIG`, `hf:NAME:CONFIG:SPLIT` or `hf:NAME::SPLIT`."""

    name: str
    config: str
    split: str

    def __str__(self) -> str:
        return f"{HUB}{self.name}:{self.config}:{self.split}"

    def load(self) -> Any:
        """Download the data set once, and map the split from the cache. Without a split, return all of them."""
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # otherwise even a local folder costs a request to the hub
        cache = None
        if Path(self.name).is_dir():  # `datasets` would detect an edit only by the file's time
            content = " ".join(f"{file} {content_hash(file)}" for file in _files(self.name, None))
            cache = str(
                Path(datasets.config.HF_DATASETS_CACHE, "longshard", xxhash.xxh3_128_hexdigest(os.fsencode(content)))
            )
        try:
            return datasets.load_dataset(self.name, self.config or None, split=self.split or None, cache_dir=cache)
        except (ValueError, OSError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            cause = f"{error} ({error.__cause__})" if error.__cause__ else error
            raise DataError(f"{self} cannot be loaded as {HUB}NAME:CONFIG:SPLIT. {cause}") from error


Source = Path | HubSet
"""A file, or a data set of the Hugging Face hub."""


class Sources(NamedTuple):
    """The result of `find_sources`.

    Attributes:
        sources: The files and data sets to read.
        left_out: Files of the named folders that are not the data asked for, such as a README or another split.
        repeated: Further names of files that are among `sources`.
    """

    sources: list[Source]
    left_out: list[Source]
    repeated: Sequence[Source] = ()

    def __str__(self) -> str:
        return _listed(self.sources)

    def notes(self, flag: str) -> list[str]:
        """Describe the files that were left out or named twice.

        Args:
            flag: What the lines call the names, such as `--data`.

        Returns:
            Up to two lines for the user.
        """
        lines = [
            (self.left_out, "{} leaves out descriptions and other splits: {}. A glob takes all."),
            (self.repeated, "{} names some data more than once, and it counts once: {}."),
        ]
        return [line.format(flag, _listed(sources)) for sources, line in lines if sources]


def find_sources(names: Sequence[str], output: Path | None = None, *, held_out: bool = False) -> Sources:
    """Resolve names to files and data sets, each of which is listed once.

    Args:
        names: Files, folders, globs, and data sets of the hub as `hf:NAME:CONFIG:SPLIT`.
        output: A folder whose files are never data, because the run writes to it.
        held_out: Whether a folder or a data set with splits gives its held-out split, instead of its training split.

    Returns:
        The sources, the files that were left out of the named folders, and those that were named again.

    Raises:
        DataError: If a name matches no file, or leaves the split open.
    """
    named, taken = list[Source](), list[Source]()
    for name in names:
        if name.startswith(HUB):
            taken.append(_hub_set(name, held_out=held_out))
            continue
        named += (files := _files(name, output))
        folder = Path(name).expanduser().absolute()
        taken += (folder.is_dir() and split_files(folder, files, held_out=held_out)) or files
    once, repeated = dict[Hashable, Source](), list[Source]()
    for source in taken:
        if (identity := _identity(source)) in once:
            repeated.append(source)
        once.setdefault(identity, source)
    return Sources(list(once.values()), without(list(dict.fromkeys(named)), taken), repeated)


def builtin_sources() -> list[Source]:
    """List text that every machine has.

    Returns:
        The top-level modules of Python's standard library.
    """
    return [*sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]


def without(sources: Sequence[Source], held_out: Sequence[Source]) -> list[Source]:
    """Remove some sources from a list.

    Args:
        sources: The list.
        held_out: The sources to remove. They may name the same file by another path or link.

    Returns:
        The other sources, in their order.
    """
    taken = set(map(_identity, held_out))
    return [source for source in sources if _identity(source) not in taken]


def fingerprint(source: Source) -> tuple[str, ...]:
    """Return what decides the source's rows: its content and how that is read, but not its path or its time."""
    if isinstance(source, Path):
        return kind_of(source), source.suffix.lower(), content_hash(source)
    return source.split, *(content_hash(Path(file["filename"])) for file in source.load().cache_files)


def _listed(sources: Sequence[Source]) -> str:
    names = ", ".join(source.name if isinstance(source, Path) else str(source) for source in sources[:3])
    return f"{names} and {len(sources) - 3:,} more" if sources[3:] else names


def content_hash(path: Path) -> str:
    """Hash a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _identity(source: Source) -> Hashable:
    return (source.stat().st_dev, source.stat().st_ino or source.resolve()) if isinstance(source, Path) else source


def _hub_set(name: str, *, held_out: bool) -> HubSet:
    dataset, _, rest = name.removeprefix(HUB).partition(":")
    config, _, split = rest.partition(":")
    if not dataset:
        raise DataError(f"{name} names no data set. Write it as {HUB}NAME:CONFIG:SPLIT.")
    if (named := HubSet(os.path.expanduser(dataset), config, split)).split:  # noqa: PTH111
        return named
    splits = list(map(str, named.load()))
    chosen = ["train"] if "train" in splits and not held_out else split_names(name, splits, held_out=held_out)
    if len(chosen) > 1:
        raise DataError(
            f"{name} has the splits {', '.join(splits)}. Name one, as in {replace(named, split=chosen[0])}."
        )
    return replace(named, split=chosen[0])


def _files(name: str, output: Path | None) -> list[Path]:
    path = Path(name).expanduser()
    pattern = glob.escape(str(path)) if path.exists() else str(path)
    # Unlike pathlib's, this glob takes absolute patterns and leaves out hidden files, such as those of .git.
    matches = glob.glob(f"{pattern}/**" if path.is_dir() else pattern, recursive=True)  # noqa: PTH207
    paths = (Path(match).absolute() for match in matches)
    outside = (p for p in paths if not (output and p.parent.resolve().is_relative_to(output.resolve())))
    if found := sorted(filter(Path.is_file, outside)):
        return found
    where = ", outside --output" if output else ""
    raise DataError(f"No file matches {name}{where}. Write a data set of the hub as {HUB}NAME.")
