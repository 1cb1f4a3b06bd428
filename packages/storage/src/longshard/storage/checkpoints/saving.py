"""Save in the background, while training goes on."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count

import torch.distributed as dist
from torch import Tensor

from longshard.collectives import agree, failing_together, gather_objects
from longshard.dtensor import UserError

from ..digests import checksum
from ..folders import durable
from ..folders.sharing import check_shared
from .shard_files import METADATA, StagedShards, join_metadata
from .store import CheckpointStore

_CHANNELS = count(1)
"""Each save's messages get a channel of their own, chosen by the first rank, so that they never mix with others."""


class CheckpointSaver:
    """Writes one checkpoint at a time.

    Args:
        store: Where the checkpoints go. All ranks must share its folder.
        group: All ranks of the job. They make the same calls.
    """

    def __init__(self, store: CheckpointStore, group: dist.ProcessGroup) -> None:
        self._store, self._group = store, group
        self._running: tuple[int, Future[None]] | None = None

    @property
    def done(self) -> bool:
        """Whether this rank has no save under way."""
        return self._running is None or self._running[1].done()

    def start(
        self, step: int, shared: Mapping[str, Tensor], own: Mapping[str, Tensor], progress: Mapping[str, object]
    ) -> None:
        """Copy the tensors to the host, and start writing them. Call `finish` for the previous save first.

        Args:
            step: The checkpoint's number.
            shared: The tensors that all ranks have, sharded or whole.
            own: This rank's own tensors, under keys that no other rank uses.
            progress: The JSON to store beside them.
        """
        shapes = {f"the shape of {key}": tuple(shared[key].shape) for key in sorted(shared)}
        channel = agree(self._group, shapes, [next(_CHANNELS)])[0][0]
        thread = ThreadPoolExecutor(1)
        self._running = (step, thread.submit(self._save, step, StagedShards(shared, own), progress, channel))
        thread.shutdown(wait=False)

    def finish(self) -> None:
        """Wait for the save under way. If it failed, what it wrote is deleted, and this raises `OSError`."""
        if self._running is None:
            return
        (step, future), self._running = self._running, None
        try:
            future.result()
        except UserError as error:
            message = f"The checkpoint of step {step} could not be saved ({error}). The older ones are untouched."
            raise OSError(message) from error

    def _save(self, step: int, shards: StagedShards, progress: Mapping[str, object], channel: int) -> None:
        group, partial = self._group, durable.partial_name(self._store.path(step))
        try:
            check_shared(group, partial, channel)
            with failing_together(group, channel):
                own = {name: checksum(partial / name) for name in shards.write(partial)}
            checksums = {name: total for files in gather_objects(group, own, channel) for name, total in files.items()}
            with failing_together(group, channel):
                if group.rank() == 0:
                    join_metadata(partial, group.size())
                    self._store.publish(step, progress, checksums | {METADATA: checksum(partial / METADATA)})
        except UserError:
            with failing_together(group, channel):
                if group.rank() == 0:
                    self._store.remove_partial()
            raise
