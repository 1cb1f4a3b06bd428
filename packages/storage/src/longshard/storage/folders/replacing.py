"""Replace the model inside a folder, one file at a time, so that neither an error nor a kill loses the old one.

.export.partial/
    files/          the new model, until it has moved in
    old-1a2b3c4d/   the old model, once it has moved out
    moving.json     the journal, by which the next process knows the files that a killed one has moved in
"""

import glob
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path

from longshard.dtensor import UserError

from . import durable
from .model_files import ADAPTER_CONFIG, CONFIG, MODEL_FILES, TOKENIZER_FILES, has_tokenizer, indexed_files, matching

WORK_FOLDER, _OLD, _JOURNAL = ".export.partial", "old-", "moving.json"


def replace_files(staged: Path, folder: Path, overwrite: bool) -> None:
    """Move the old model's files out and the new ones in, with a rollback on failure. Deleting would take minutes."""
    durable.sync_tree(staged)
    patterns = (*MODEL_FILES, *(TOKENIZER_FILES if has_tokenizer(staged) else ()))
    new = [file.relative_to(staged) for file in reversed(matching(staged, (*patterns, "**/*")))]
    found = matching(folder, (*patterns, *_other_weights(folder), *(glob.escape(str(name)) for name in new)))
    # A subfolder that is a link belongs to another model, so only the link is removed.
    old = dict.fromkeys((file.parent if file.parent.is_symlink() else file).relative_to(folder) for file in found)
    if old and not overwrite:
        raise UserError(f"{folder / next(iter(old))} has appeared meanwhile, and is not overwritten.")

    journal = staged.with_name(_JOURNAL)
    journal.write_text(json.dumps({str(name): _stamp(staged / name) for name in new}))
    durable.sync(journal)
    durable.sync(journal.parent)

    backup = staged.with_name(_OLD + secrets.token_hex(4))
    moves = [(folder / name, backup / name) for name in old] + [(staged / name, folder / name) for name in new]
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


def old_models(work: Path) -> list[Path]:
    """List the subfolders of a work folder to which old models have moved."""
    return list(work.glob(f"{_OLD}*"))


def remove_unfinished(folder: Path) -> None:
    """Delete what `moved_before_a_kill` finds."""
    for moved in sorted(moved_before_a_kill(folder), reverse=True):
        if moved.is_dir():
            _remove_if_empty(moved)
        else:
            moved.unlink()


def moved_before_a_kill(folder: Path) -> set[Path]:
    """Find the files, and their subfolders, that a killed process moved into `folder` without completing the model."""
    try:
        stamps = json.loads((folder / WORK_FOLDER / _JOURNAL).read_bytes())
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
    try:
        names = indexed_files(folder)
    except (OSError, ValueError):
        return []
    return [glob.escape(name) for name in names if Path(name).name == name and name.endswith(".safetensors")]
