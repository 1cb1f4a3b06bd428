"""Write a model's safetensors files with all ranks at once.

Each file has one writer, because network file systems do not all keep concurrent writes to one file intact. So each
tensor is given to one rank, which holds some of it if that keeps the ranks' shares even. The other rows travel in
all-to-alls, in each of which a rank sends one small message and receives one. No rank gathers a whole tensor.
A rank that does not share the first rank's folder writes nothing, and sends all its rows.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from longshard.collectives import agree, failing_together
from longshard.dtensor import UserError

from ..folders import durable
from ..folders.sharing import ranks_sharing
from .writing import FileWriter, Item, Rows, file_names, into_files, rows_of, write_index

_MESSAGE_BYTES = 2**22
"""The size of one message. It is small because the allocator caches several, which adds to a rank's peak memory."""
_SLACK = 1.02
"""A tensor is written by a rank that holds part of it, unless that rank would then write over this many times the
mean."""


def write_together(
    group: dist.ProcessGroup,
    device: torch.device,
    folder: Path,
    items: Sequence[Item],
    single_files: Mapping[str, Sequence[Item]],
) -> None:
    """Write weight files and their index, and flush them to the disk.

    Args:
        group: The ranks, which all make this call with the same tensors.
        device: The device on which the group's collectives run.
        folder: An existing folder of the first rank. The ranks that share it write.
        items: The tensors for `model.safetensors`, or for its numbered parts.
        single_files: The tensors of other files, by file name, for formats that cannot be split into parts.

    Raises:
        UserError: On every rank, if one cannot read or write.
    """
    plan = WritePlan(group.rank(), group.size(), ranks_sharing(group, folder), items, single_files)
    rank, ranks = group.rank(), group.size()
    # The exchange is a ring shift: for each `distance`, rank `r` sends to rank `r + distance`.
    outgoing = [list(_messages(plan.sent[(rank + distance) % ranks])) for distance in range(1, ranks)]
    rounds = [max(counts) for counts in agree(group, {}, list(map(len, outgoing)))]
    with failing_together(group):
        files = FileWriter({folder / name: own for name, own in plan.own_files.items()})
    with failing_together(group):
        failure: Exception | None = None
        for distance, (sending, count) in enumerate(zip(outgoing, rounds, strict=True), 1):
            sent, received = iter(sending), _messages(plan.received[(rank - distance) % ranks])
            for _ in range(count):
                message = next(received, [])
                outgoing_rows = next(sent, [])
                try:
                    parts = [rows.read_bytes() for rows in outgoing_rows]
                except (OSError, UserError) as error:  # the others still wait for this rank's rows
                    parts, failure = [torch.zeros(rows.size, dtype=torch.uint8) for rows in outgoing_rows], error
                data = _shift(group, device, distance, parts, sum(rows.size for rows in message))
                try:
                    files.write(message, data)
                except OSError as error:
                    failure = error
        if failure:
            raise failure
    with failing_together(group):
        for rows in plan.received[rank]:
            files.write([rows], rows.read_bytes())
        if rank == 0:
            write_index(folder, plan.places, sum(item.size for item in items))
        for name in plan.own_files:
            durable.sync(folder / name)


class WritePlan:
    """What one rank writes, sends and receives. Every rank computes the same assignment, without communication."""

    def __init__(
        self,
        rank: int,
        ranks: int,
        may_write: Sequence[int],
        items: Sequence[Item],
        single_files: Mapping[str, Sequence[Item]],
    ) -> None:
        bundles = [*single_files.values(), *([item] for item in items)]
        writers = _choose_writers(bundles, ranks, may_write)
        by_rank: list[list[Item]] = [[] for _ in range(ranks)]
        for item, writer in zip(items, writers[len(single_files) :], strict=True):
            by_rank[writer].append(item)
        parts = [(writer, part) for writer, own in enumerate(by_rank) for part in into_files(own)]
        numbered = dict(zip(file_names(len(parts)), parts, strict=False))
        named = {name: (writer, own) for (name, own), writer in zip(single_files.items(), writers, strict=False)}
        self.places = {item.key: name for name, (_, own) in numbered.items() for item in own}
        """The file of each tensor in the index."""
        self.own_files = {name: own for name, (writer, own) in (numbered | named).items() if writer == rank}
        self.sent, self.received = defaultdict[int, list[Rows]](list), defaultdict[int, list[Rows]](list)
        """The rows to exchange, keyed by the other rank. This rank's own rows count as received from itself."""
        for bundle, writer in zip(bundles, writers, strict=True):
            for item in chain.from_iterable(whole.parts or [whole] for whole in bundle):
                replicas = item.replicas or [{writer: range(item.shape[0])}]
                holders = replicas[writer * len(replicas) // ranks]
                if writer == rank:
                    for holder, held in holders.items():
                        self.received[holder] += rows_of(item, held)
                elif rank in holders:
                    self.sent[writer] += rows_of(item, holders[rank])


def _choose_writers(bundles: Sequence[Sequence[Item]], ranks: int, may_write: Sequence[int]) -> list[int]:
    """Choose a rank to write each list of tensors. The largest go first, so that the small ones even out the loads."""
    sizes = [sum(item.size for item in bundle) for bundle in bundles]
    loads = [0 if rank in may_write else math.inf for rank in range(ranks)]
    writers, limit = [0] * len(bundles), _SLACK * sum(sizes) / len(may_write)
    for number in sorted(range(len(bundles)), key=lambda number: -sizes[number]):
        replicas = bundles[number][0].replicas
        writer = min(chain(*replicas) if replicas else range(ranks), key=loads.__getitem__, default=0)
        if loads[writer] + sizes[number] > limit:
            writer = loads.index(min(loads))
        writers[number] = writer
        loads[writer] += sizes[number]
    return writers


def _shift(group: dist.ProcessGroup, device: torch.device, distance: int, sent: Sequence[Tensor], size: int) -> Tensor:
    """Send bytes to the rank `distance` after this one, and return `size` bytes from the one as far before it."""
    rank, ranks, received = group.rank(), group.size(), torch.empty(size, dtype=torch.uint8, device=device)
    data = torch.cat([received[:0], *(part.to(device) for part in sent)])
    incoming, outgoing = [0] * ranks, [0] * ranks
    incoming[(rank - distance) % ranks], outgoing[(rank + distance) % ranks] = size, len(data)
    # Plain send and recv would open an NCCL communicator for each pair of ranks.
    dist.all_to_all_single(received, data, incoming, outgoing, group)
    return received


def _messages(all_rows: Sequence[Rows]) -> Iterator[list[Rows]]:
    message, size = list[Rows](), 0
    for rows in all_rows:
        if message and size + rows.size > _MESSAGE_BYTES:
            yield message
            message, size = [], 0
        message.append(rows)
        size += rows.size
    if message:
        yield message
