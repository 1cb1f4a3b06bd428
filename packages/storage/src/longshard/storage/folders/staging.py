"""Write a model's folder atomically.

The files are written to a hidden staging folder first. If the model's folder is new, the staging folder is renamed to
it. Otherwise only the model's files are replaced, because the folder may be a mount point, or hold logs that are open.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch.distributed as dist
from filelock import FileLock, Timeout

from longshard.collectives import agree, failing_together
from longshard.dtensor import UserError

from . import durable, replacing
from .model_files import CONFIG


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
            replacing.remove_unfinished(folder)
            shutil.rmtree(files, ignore_errors=True)  # left by a killed process
            files.mkdir()
            yield files
            if in_place:
                replacing.replace_files(files, folder, overwrite)
            else:
                durable.publish(files, folder)
        except BaseException:
            # Files of the old model stay, if they could not move back or a killed process has left them.
            shutil.rmtree(files if replacing.old_models(files.parent) else files.parent, ignore_errors=True)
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
    """Tell whether a model may be written into a folder without overwriting anything.

    Args:
        folder: It must exist, and hold nothing but the unfinished work of a killed `atomic_folder`.
    """
    if not folder.is_dir():
        return False
    # The files that a killed export has moved aside may be the only copy of the old model.
    work = folder / replacing.WORK_FOLDER
    if any(path.is_file() for old in replacing.old_models(work) for path in old.rglob("*")):
        return False
    return set(folder.iterdir()) <= {work, folder / "lost+found", *replacing.moved_before_a_kill(folder)}


def _staging_folder(folder: Path, in_place: bool) -> Path:
    return (folder / replacing.WORK_FOLDER if in_place else durable.partial_name(folder)) / "files"
