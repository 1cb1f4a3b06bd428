"""Find out which ranks see the same folder. The same path on another machine may lead to that machine's own disk."""

import os
import secrets
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import torch.distributed as dist

from longshard.collectives import agree, failing_together
from longshard.dtensor import UserError

_SECONDS_TO_APPEAR = 10


def check_shared(group: dist.ProcessGroup, folder: Path, channel: int = 0) -> None:
    """Make a folder if it is missing, and check that all ranks can write to it.

    Args:
        group: The ranks, which all make this call.
        folder: The folder's path on this rank.
        channel: The channel that is passed to `longshard.collectives.agree`.

    Raises:
        UserError: On every rank, if one cannot write to the first rank's files there.
    """
    if others := set(range(group.size())) - set(ranks_sharing(group, folder, channel)):
        raise UserError(
            f"Rank {min(others)} cannot see, or cannot write to, the first rank's files in {folder}. "
            "Every rank writes its own files, so choose a folder on a file system that all machines share."
        )


def ranks_sharing(group: dist.ProcessGroup, folder: Path, channel: int = 0) -> list[int]:
    """Like `check_shared`, but return the ranks that share the first rank's folder, in ascending order."""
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
