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
    """Call `write_bytes` with the text in UTF-8."""
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replace a file atomically, and keep its mode. Raises `OSError` if it is a folder, a pipe or a device."""
    partial = partial_name(path)
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a regular file, so it is not replaced.")
    partial.unlink(missing_ok=True)  # one that a killed process has left may be read-only
    with partial.open("xb") as file:
        if path.exists():
            shutil.copymode(path, partial)
        file.write(content)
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
    if folder.is_symlink():  # what it points to belongs to someone else
        folder.unlink()
        return
    shutil.rmtree(partial_name(folder), ignore_errors=True)
    shutil.rmtree(folder.rename(partial_name(folder)))
