"""Atomic writes of files and folders, which also survive a crash of the machine.

Everything is written under another name on the same file system, and `publish` then gives it its own.
"""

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


def sync_tree(path: Path) -> None:
    """Flush a file, or a folder with everything in it, to the disk."""
    for written in path.rglob("*") if path.is_dir() else ():
        sync(written)
    sync(path)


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
    publish(partial, path)


def publish(staged: Path, path: Path, *, replace_folder: bool = False) -> None:
    """Flush a finished file or folder to the disk, and rename it to `path`.

    Args:
        staged: Where it was written.
        path: Its final name. A file replaces a file there, and a folder replaces an empty folder.
        replace_folder: Whether to replace a folder that has files too. It is deleted only afterwards.

    Raises:
        OSError: If something else is in the way. That is left as it is.
    """
    sync_tree(staged)
    old = path.with_name(f".{path.name}.old")
    if replace_folder and path.is_dir():
        shutil.rmtree(old, ignore_errors=True)
        path.rename(old)
    staged.replace(path)
    sync(path.parent)
    if replace_folder:
        shutil.rmtree(old, ignore_errors=True)


def discard(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted folder is never mistaken for a complete one."""
    if folder.is_symlink():  # what it points to belongs to someone else
        folder.unlink()
        return
    shutil.rmtree(partial_name(folder), ignore_errors=True)
    shutil.rmtree(folder.rename(partial_name(folder)))
