"""A folder of checkpoints: each appears whole or not at all, and is checked before it is trusted.

step-00000100/
    checkpoint.json     the format version, the run's progress, and every other file's checksum
    .metadata, *.distcp torch.distributed.checkpoint's
"""

import json
import re
import shutil
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch.distributed as dist

from longshard.collectives import agree, failing_together
from longshard.dtensor import UserError

from ..digests import checksum
from ..folders import durable

FORMAT = 1
MANIFEST = "checkpoint.json"


class CheckpointStore:
    """The files of a folder of checkpoints. It knows nothing of tensors.

    Args:
        folder: The folder, which need not exist yet.
        keep: How many checkpoints to keep.
        keep_steps: The steps whose checkpoints are never deleted.
    """

    def __init__(self, folder: Path, keep: int, keep_steps: Collection[int] = ()) -> None:
        self.folder, self._keep, self._keep_steps = folder, keep, frozenset(keep_steps)

    def path(self, step: int) -> Path:
        """Return the folder of a checkpoint, whether or not it exists.

        Args:
            step: The checkpoint's number.
        """
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        """List the steps that have a checkpoint, newest first."""
        # `glob` would treat a folder that cannot be read as an empty one.
        paths = self.folder.iterdir() if self.folder.exists() else ()
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in paths)
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def publish(self, step: int, progress: Mapping[str, object], checksums: Mapping[str, int]) -> None:
        """Complete a checkpoint. Only then are the oldest ones deleted.

        Args:
            step: Its number. Its files are in `durable.partial_name(self.path(step))`.
            progress: The JSON to store beside them.
            checksums: The files' checksums, by their names.
        """
        body = {"progress": progress, "checksums": checksums}
        manifest = {"format": FORMAT, **body, "checksum": _checksum_of(body)}
        staged = durable.partial_name(self.path(step))
        (staged / MANIFEST).write_text(json.dumps(manifest, indent=1))
        durable.publish(staged, self.path(step))
        for old in self.steps()[self._keep :]:
            if old not in self._keep_steps:
                durable.discard(self.path(old))

    def remove_partial(self) -> None:
        """Delete what unfinished saves have left."""
        for partial in self.folder.glob(".step-*.partial"):
            shutil.rmtree(partial, ignore_errors=True)

    def newest_intact(self, group: dist.ProcessGroup, say: Callable[[str], None]) -> tuple[Path, dict[str, Any]] | None:
        """Find the newest intact checkpoint, and rename newer ones that are damaged. Every rank calls this.

        Args:
            group: The ranks, which share the checking of the files.
            say: Is called with a message about each damaged checkpoint.

        Returns:
            The checkpoint's folder and its progress, or `None` if there is no checkpoint.

        Raises:
            UserError: If all are damaged, or one cannot be read or is of a later format.
        """
        with failing_together(group):
            steps, damaged = self.steps(), list[Path]()
        agree(group, {f"the checkpoints in {self.folder}, which all must share": steps})
        for path in map(self.path, steps):
            with failing_together(group):
                try:
                    progress, damage = _verify(path, group)
                except OSError as error:  # it may be temporary, and does not show that the content is damaged
                    raise UserError(f"{path} could not be read ({error}). Nothing was changed: try again.") from error
            try:
                agree(group, {}, problem=damage)
            except UserError as error:
                say(f"The checkpoint {path} is damaged. {error}")
                damaged.append(path)
                continue
            with failing_together(group):
                for broken in damaged if group.rank() == 0 else ():
                    names = (broken.with_name(f"damaged-{broken.name}-{number}") for number in count(1))
                    say(f"It is kept as {broken.rename(next(name for name in names if not name.exists()))}.")
            return path, progress
        if damaged:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or move them away to start over."
            )
        return None


def _checksum_of(body: Mapping[str, object]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def read_manifest(path: Path) -> tuple[dict[str, Any], dict[str, int], str | None]:
    """Read a checkpoint's `checkpoint.json`.

    Returns:
        The progress, the other files' checksums, and `None`. If the file is damaged, two empty mappings and a sentence
        that says how.

    Raises:
        UserError: If the checkpoint is of a later format.
    """
    if MANIFEST not in {file.name for file in path.iterdir()}:
        return {}, {}, f"{MANIFEST} is missing."
    version, intact = FORMAT, False
    with suppress(ValueError, KeyError, TypeError):
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = int(manifest["format"])
        body = {"progress": manifest["progress"], "checksums": manifest["checksums"]}
        intact = version == FORMAT and manifest["checksum"] == _checksum_of(body)
    if version > FORMAT:
        raise UserError(f"{path} has checkpoint format {version}, and this longshard reads up to {FORMAT}. Upgrade it.")
    return (body["progress"], body["checksums"], None) if intact else ({}, {}, f"{MANIFEST} is not as it was written.")


def _verify(path: Path, group: dist.ProcessGroup) -> tuple[dict[str, Any], str | None]:
    """Check the files, of which each rank takes a share. Returns the progress, and the damage if there is any."""
    (progress, checksums, damage), present = read_manifest(path), {file.name for file in path.iterdir()}
    for name, expected in sorted(checksums.items())[group.rank() :: group.size()]:
        if name not in present:
            return {}, f"{name} is missing."
        if checksum(path / name) != expected:
            return {}, f"{name} is not as it was written."
    return progress, damage
