"""Atomic writes of files and folders, which also survive a crash of the machine."""

import os
import shutil
from pathlib import Path


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_name(path: Path) -> Path:
    """Return the hidden name under which `path` is written until it is complete."""
    return path.with_name(f".{path.name}.partial")


def write_text(path: Path, text: str) -> None:
    """Replace a text file atomically."""
    partial_name(path).write_text(text, encoding="utf-8")
    publish(path)


def publish(path: Path) -> None:
    """Rename the finished `partial_name(path)` to `path`. A folder that it replaces is deleted only afterwards."""
    partial, old = partial_name(path), path.with_name(f".{path.name}.old")
    for written in [*(partial.rglob("*") if partial.is_dir() else ()), partial]:
        sync(written)
    if path.is_dir():
        shutil.rmtree(old, ignore_errors=True)
        path.rename(old)
    partial.replace(path)
    sync(path.parent)
    shutil.rmtree(old, ignore_errors=True)


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted folder is never mistaken for a complete one."""
    shutil.rmtree(partial_name(folder), ignore_errors=True)
    shutil.rmtree(folder.rename(partial_name(folder)))
