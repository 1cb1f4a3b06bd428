"""Write a model's folder atomically.

The files are written to a hidden staging folder first. If the model's folder is new, the staging folder is renamed to
it. Otherwise only the model's files are replaced, because the folder may be a mount point, or hold logs that are open.
"""

import glob
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch.distributed as dist
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from longshard.collectives import agree, failing_together
from longshard.dtensor import UserError

from .. import durable
from .contents import INDEX, INDEXER_SETTINGS, INDEXER_WEIGHTS, SINGLE, TOKENIZER_FILES

CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS = "config.json", "adapter_config.json", "adapter_model.safetensors"
_PARTIAL, _OLD, _JOURNAL = ".export.partial", "old-", "moving.json"
_SECONDS_TO_APPEAR = 10
_MODEL_FILES = (
    *(CONFIG, ADAPTER_CONFIG, INDEX, SINGLE, "model-*-of-*.safetensors", ADAPTER_WEIGHTS),
    *(INDEXER_SETTINGS, INDEXER_WEIGHTS, "generation_config.json"),
    *("base_config/config.json", "base_config/README.md"),  # of an adapter; only older ones have the second
)
"""A model's files. Old ones are removed in this order, and new ones are added in the reverse order.

Nothing loads without a config, nor without the index of its files, so no reader sees a mixture of two models.
"""


@contextmanager
def atomic_folder(folder: Path, *, in_place: bool = False, overwrite: bool = False) -> Iterator[Path]:
    """Yield a staging folder whose files move to `folder` if the block succeeds, and are deleted otherwise.

    Args:
        folder: The model's folder.
        in_place: Move the files into `folder`, which exists. Otherwise it must be missing or empty at the end.
        overwrite: Whether, in place, they may replace a model's files.

    Raises:
        UserError: If another process is writing the folder, or a file is in the way that may not be replaced.
    """
    files = _staging_folder(folder, in_place)
    files.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(files.parent / "lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is writing {folder}.") from None
    with lock:
        try:
            for moved in sorted(_moved_before_a_kill(folder), reverse=True):
                if moved.is_dir():
                    _remove_if_empty(moved)
                else:
                    moved.unlink()
            shutil.rmtree(files, ignore_errors=True)  # left by a killed process
            files.mkdir()
            yield files
            for written in [*files.rglob("*"), files]:
                durable.sync(written)
            if in_place:
                _replace_files(files, folder, overwrite)
            else:
                files.rename(folder)  # unlike `durable.publish`, this fails if someone has put a file there meanwhile
                durable.sync(folder.parent)
        except BaseException:
            # Files of the old model stay, if they could not move back or a killed process has left them.
            shutil.rmtree(files if any(files.parent.glob(f"{_OLD}*")) else files.parent, ignore_errors=True)
            raise
        shutil.rmtree(files.parent, ignore_errors=True)


@contextmanager
def export_folder(
    group: dist.ProcessGroup, folder: str | Path, overwrite: bool, *, adapter: bool = False
) -> Iterator[Path]:
    """Enter `atomic_folder` on the first rank, and yield its staging folder on every rank.

    Args:
        group: The ranks that export. If one raises in the block, all must.
        folder: The export's folder.
        overwrite: Whether it may hold files already.
        adapter: Whether an adapter is exported, and not a model.

    Raises:
        UserError: On every rank, if the folder is refused or cannot be written. Nothing has changed.
    """
    folder, is_first_rank = Path(folder).expanduser().resolve(), group.rank() == 0
    with failing_together(group):
        if exists := is_first_rank and folder.exists():
            if not overwrite and not is_unused(folder):
                raise UserError(f"{folder} is not empty. Choose another folder, or pass overwrite=True.")
            # transformers applies an adapter that it finds beside a model, so a merged model would get it twice.
            if adapter and (folder / CONFIG).exists():
                raise UserError(f"{folder} holds a model. Give the adapter a folder of its own.")
    in_place = any(agree(group, {}, [exists])[0])
    with ExitStack() as publishing:
        try:
            with failing_together(group):
                if is_first_rank:
                    publishing.enter_context(atomic_folder(folder, in_place=in_place, overwrite=overwrite))
            yield _staging_folder(folder, in_place)
            with failing_together(group):
                publishing.close()
        except UserError as error:
            raise UserError(f"{folder} could not be written. {error}") from error


def is_unused(folder: Path) -> bool:
    """Whether this is a folder that holds nothing, apart from the unfinished work of a killed `atomic_folder`."""
    # The files that a killed export has moved aside may be the only copy of the old model.
    if not folder.is_dir() or any(path.is_file() for path in folder.glob(f"{_PARTIAL}/{_OLD}*/**/*")):
        return False
    return set(folder.iterdir()) <= {folder / _PARTIAL, folder / "lost+found", *_moved_before_a_kill(folder)}


def ranks_sharing(group: dist.ProcessGroup, folder: Path, channel: int = 0) -> list[int]:
    """Make a folder if it is missing, and find the ranks that can write to the first rank's files there.

    Args:
        group: The ranks, which all make this call.
        folder: The folder's path on this rank.
        channel: The channel that is passed to `longshard.collectives.agree`.

    Returns:
        Those ranks of the group, in ascending order. On the others, the path is missing or is another folder.

    Raises:
        UserError: On every rank, if the first cannot write to the folder.
    """
    # The name is random, so that neither an earlier run's file nor a network file system's cache can match it.
    probe = folder / f".shared-{agree(group, {}, [secrets.randbits(63)], channel=channel)[0][0]:x}"
    with ExitStack() as cleanup:
        with failing_together(group, channel):
            if group.rank() == 0:
                folder.mkdir(parents=True, exist_ok=True)
                probe.touch()
                cleanup.callback(probe.unlink, missing_ok=True)
        with failing_together(group, channel):
            shares = group.rank() == 0 or _appears(probe)
    return [rank for rank, theirs in enumerate(agree(group, {}, [shares], channel=channel)[0]) if theirs]


def check_shared(group: dist.ProcessGroup, folder: Path, channel: int = 0) -> None:
    """Raise `UserError` on every rank unless all share the folder. It takes the arguments of `ranks_sharing`."""
    if others := set(range(group.size())) - set(ranks_sharing(group, folder, channel)):
        raise UserError(
            f"Rank {min(others)} cannot see, or cannot write to, the first rank's files in {folder}. "
            "Every rank writes its own files, so choose a folder on a file system that all machines share."
        )


def has_tokenizer(folder: str | Path) -> bool:
    """Whether the folder holds a tokenizer's files."""
    return bool(_matching(Path(folder).expanduser(), ("tokenizer.json", "tokenizer_config.json", "tokenizer.model")))


def exported_files(folder: Path) -> list[str]:
    """List the files in `folder` that hold part of a model, an adapter or their tokenizer."""
    files = _matching(folder, (*_MODEL_FILES, *TOKENIZER_FILES))
    return [file.relative_to(folder).as_posix() for file in files if file.stat().st_size]


def is_intact(folder: Path, names: Sequence[str]) -> bool:
    """Whether an export loads: it has a config, weights and the named files, and none is truncated."""
    try:
        found = exported_files(folder)
        shards = json.loads((folder / INDEX).read_bytes())["weight_map"].values() if INDEX in found else [SINGLE]
        needed = [ADAPTER_CONFIG, ADAPTER_WEIGHTS] if ADAPTER_CONFIG in found else [CONFIG, *shards]
        for file in (folder / name for name in {*names, *needed, *found}):
            if not file.stat().st_size:
                return False
            if file.suffix == ".json":
                json.loads(file.read_bytes())
            elif file.suffix == ".safetensors":
                safe_open(file, "pt")  # it compares the header with the file's length
    except (FileNotFoundError, ValueError, KeyError, SafetensorError):
        return False
    return True


def _staging_folder(folder: Path, in_place: bool) -> Path:
    return (folder / _PARTIAL if in_place else durable.partial_name(folder)) / "files"


def _appears(file: Path) -> bool:
    """Wait for a file that another machine has made, and return whether it became visible and writable here."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not (found := os.access(file, os.W_OK)) and time.monotonic() < deadline:
        # A network file system remembers that a name was missing, until the folder around it is opened.
        for parent in reversed(file.parents):
            with suppress(OSError):
                os.close(os.open(parent, os.O_RDONLY))
        time.sleep(0.1)
    return found


def _moved_before_a_kill(folder: Path) -> set[Path]:
    """Find the files, and their subfolders, that a killed process moved into `folder` without completing the model."""
    try:
        stamps = json.loads((folder / _PARTIAL / _JOURNAL).read_bytes())
    except (OSError, ValueError):
        return set()
    if any((folder / name).exists() for name in (CONFIG, ADAPTER_CONFIG)):
        return set()
    moved = {folder / name for name, stamp in stamps.items() if _stamp(folder / name) == stamp}
    subfolders = {(folder / name).parent for name in stamps} - {folder}
    return moved | {each for each in subfolders if each.is_dir() and set(each.iterdir()) <= moved}


def _stamp(file: Path) -> list[int] | None:
    """Tell a file from any that takes its name later. A move keeps these numbers."""
    return [(status := file.lstat()).st_size, status.st_mtime_ns] if os.path.lexists(file) else None


def _replace_files(partial: Path, folder: Path, overwrite: bool) -> None:
    """Move the old model's files out and the new ones in, with a rollback on failure. Deleting would take minutes."""
    patterns = (*_MODEL_FILES, *(TOKENIZER_FILES if has_tokenizer(partial) else ()))
    new = [file.relative_to(partial) for file in reversed(_matching(partial, (*patterns, "**/*")))]
    found = _matching(folder, (*patterns, *_other_weights(folder), *(glob.escape(str(name)) for name in new)))
    # A subfolder that is a link belongs to another model, so only the link is removed.
    old = dict.fromkeys((file.parent if file.parent.is_symlink() else file).relative_to(folder) for file in found)
    if old and not overwrite:
        raise UserError(f"{folder / next(iter(old))} has appeared meanwhile, and is not overwritten.")
    journal = partial.with_name(_JOURNAL)
    journal.write_text(json.dumps({str(name): _stamp(partial / name) for name in new}))
    durable.sync(journal)
    durable.sync(journal.parent)
    backup = partial.with_name(_OLD + secrets.token_hex(4))
    moves = [(folder / name, backup / name) for name in old] + [(partial / name, folder / name) for name in new]
    done = list[tuple[Path, Path]]()
    try:
        for source, target in moves:
            done.append((source, target))
            _move(source, target)
    except BaseException:
        # The rollback runs in reverse and stops at an error, so that the old config returns only to a complete model.
        for source, target in reversed(done):
            if os.path.lexists(target) and not os.path.lexists(source):
                _move(target, source)
            _remove_if_empty(target.parent)
        _remove_if_empty(backup)
        raise


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
    durable.sync(source.parent)
    durable.sync(target.parent)
    _remove_if_empty(source.parent)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _other_weights(folder: Path) -> list[str]:
    """Return patterns for the files in the old model's index. They must go, since servers load all that they find."""
    names = list[str]()
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        listed = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
        names += [name for name in set(listed) if Path(name).name == name and name.endswith(".safetensors")]
    return list(map(glob.escape, names))


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """List the files and links to files that match, each once, in the order of the patterns."""
    found = (file for pattern in patterns for file in sorted(folder.glob(pattern)) if not file.is_dir())
    return list(dict.fromkeys(found))
