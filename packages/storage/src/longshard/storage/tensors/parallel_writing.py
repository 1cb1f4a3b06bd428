"""Write a model's safetensors files with all ranks at once.

Each file has one writer, because network file systems do not all keep concurrent writes to one file intact. So each
tensor is given to one rank, which holds some of it if that keeps the ranks' shares even. The other rows travel in
all-to-alls, in each of which a rank sends one small message and receives one. No rank gathers a whole tensor.
A rank that does not share the first rank's folder writes nothing, and sends all its rows.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from longshard.collectives import agree, failing_together

from .. import durable
from ..folders.staging import ranks_sharing
from .chunking import row_chunks
from .writing import TensorHeader, file_header, file_names, into_files, write_index

_MESSAGE_BYTES = 2**22
"""The size of one message. It is small because the allocator caches several, which adds to a rank's peak memory."""
_SLACK = 1.02
"""A tensor is written by a rank that holds part of it, unless that rank would then write over this many times the
mean."""


@dataclass(frozen=True)
class ShardedItem(TensorHeader):
    """A tensor to write, whose rows are spread over several ranks."""

    replicas: Sequence[Mapping[int, range]]
    """For each replica of the tensor, in the order of the ranks, a map from each rank to the rows that it holds."""
    read: Callable[[slice], Tensor]
    """Returns rows that this rank holds, in any dtype and on any device. It must not wait for other ranks."""
    parts: "Sequence[ShardedItem]" = ()
    """In a result of `stacked`, the tensors that are written in its place."""
    offset: int = 0
    """In one of those parts, its offset in bytes within the stacked tensor."""


def stacked(parts: Sequence[ShardedItem]) -> ShardedItem:
    """Stack tensors of one key and shape along a new first dimension, as fused experts are stored."""
    placed = [replace(part, offset=number * part.size) for number, part in enumerate(parts)]
    return replace(parts[0], shape=(len(parts), *parts[0].shape), parts=placed)


_Rows = tuple[ShardedItem, slice]


def write_together(
    group: dist.ProcessGroup,
    device: torch.device,
    folder: Path,
    items: Sequence[ShardedItem],
    single_files: Mapping[str, Sequence[ShardedItem]],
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
    rank, ranks, files = group.rank(), group.size(), _LocalFiles(folder, plan.own_files)
    # The exchange is a ring shift: for each `distance`, rank `r` sends to rank `r + distance`.
    outgoing = [list(_messages(plan.sent[(rank + distance) % ranks])) for distance in range(1, ranks)]
    rounds = [max(counts) for counts in agree(group, {}, list(map(len, outgoing)))]
    with failing_together(group):
        files.create()
    with failing_together(group):
        failure = None
        for distance, (sending, count) in enumerate(zip(outgoing, rounds, strict=True), 1):
            sent, received = iter(sending), _messages(plan.received[(rank - distance) % ranks])
            for _ in range(count):
                message = next(received, [])
                data = _shift(group, device, distance, next(sent, []), sum(map(_size, message)))
                try:
                    files.write(message, data)
                except OSError as error:  # the others still wait for this rank's rows
                    failure = error
        if failure:
            raise failure
    with failing_together(group):
        for rows in plan.received[rank]:
            files.write([rows], _as_bytes(rows))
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
        items: Sequence[ShardedItem],
        single_files: Mapping[str, Sequence[ShardedItem]],
    ) -> None:
        bundles = [*single_files.values(), *([item] for item in items)]
        writers = _choose_writers(bundles, ranks, may_write)
        by_rank: list[list[ShardedItem]] = [[] for _ in range(ranks)]
        for item, writer in zip(items, writers[len(single_files) :], strict=True):
            by_rank[writer].append(item)
        parts = [(writer, part) for writer, own in enumerate(by_rank) if own for part in into_files(own).values()]
        numbered = dict(zip(file_names(len(parts)), parts, strict=False))
        named = {name: (writer, own) for (name, own), writer in zip(single_files.items(), writers, strict=False)}
        self.places = {item.key: name for name, (_, own) in numbered.items() for item in own}
        """The file of each tensor in the index."""
        self.own_files = {name: own for name, (writer, own) in (numbered | named).items() if writer == rank}
        self.sent, self.received = defaultdict[int, list[_Rows]](list), defaultdict[int, list[_Rows]](list)
        """The rows to exchange, keyed by the other rank. This rank's own rows count as received from itself."""
        for bundle, writer in zip(bundles, writers, strict=True):
            for item in chain.from_iterable(whole.parts or [whole] for whole in bundle):
                holders = item.replicas[writer * len(item.replicas) // ranks]
                if writer == rank:
                    for holder, held in holders.items():
                        self.received[holder] += [(item, rows) for rows in row_chunks(held, item.shape)]
                elif rank in holders:
                    self.sent[writer] += [(item, rows) for rows in row_chunks(holders[rank], item.shape)]


def _choose_writers(bundles: Sequence[Sequence[ShardedItem]], ranks: int, may_write: Sequence[int]) -> list[int]:
    """Choose a rank to write each list of tensors. The largest go first, so that the small ones even out the loads."""
    sizes = [sum(item.size for item in bundle) for bundle in bundles]
    loads = [0 if rank in may_write else math.inf for rank in range(ranks)]
    writers, limit = [0] * len(bundles), _SLACK * sum(sizes) / len(may_write)
    for number in sorted(range(len(bundles)), key=lambda number: -sizes[number]):
        writer = min(chain(*bundles[number][0].replicas), key=loads.__getitem__, default=0)
        if loads[writer] + sizes[number] > limit:
            writer = loads.index(min(loads))
        writers[number] = writer
        loads[writer] += sizes[number]
    return writers


class _LocalFiles:
    """The files that this rank writes. Their rows may arrive in any order."""

    def __init__(self, folder: Path, files: Mapping[str, Sequence[ShardedItem]]) -> None:
        self._headers, self._offsets = dict[Path, bytes](), dict[str, tuple[Path, int]]()
        for name, items in files.items():
            self._headers[folder / name], starts = file_header(items)
            self._offsets |= {key: (folder / name, start) for key, start in starts.items()}

    def create(self) -> None:
        for path, header in self._headers.items():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(header)

    def write(self, message: Sequence[_Rows], data: Tensor) -> None:
        by_file = defaultdict[Path, list[tuple[int, Tensor]]](list)
        for (item, rows), part in zip(message, data.cpu().split(list(map(_size, message)) or [0]), strict=False):
            path, start = self._offsets[item.key]
            by_file[path].append((start + item.offset + _size((item, slice(0, rows.start))), part))
        for path, parts in by_file.items():
            with path.open("r+b") as file:
                for offset, part in parts:
                    file.seek(offset)
                    file.write(part.numpy().data)


def _shift(group: dist.ProcessGroup, device: torch.device, distance: int, sent: Sequence[_Rows], size: int) -> Tensor:
    """Send rows to the rank `distance` after this one, and return `size` bytes from the one as far before it."""
    rank, ranks, received = group.rank(), group.size(), torch.empty(size, dtype=torch.uint8, device=device)
    data = torch.cat([received[:0], *(_as_bytes(rows).to(device) for rows in sent)])
    incoming, outgoing = [0] * ranks, [0] * ranks
    incoming[(rank - distance) % ranks], outgoing[(rank + distance) % ranks] = size, len(data)
    # Plain send and recv would open an NCCL communicator for each pair of ranks.
    dist.all_to_all_single(received, data, incoming, outgoing, group)
    return received


def _messages(all_rows: Sequence[_Rows]) -> Iterator[list[_Rows]]:
    message, size = list[_Rows](), 0
    for rows in all_rows:
        if message and size + _size(rows) > _MESSAGE_BYTES:
            yield message
            message, size = [], 0
        message.append(rows)
        size += _size(rows)
    if message:
        yield message


def _size(rows: _Rows) -> int:
    item, span = rows
    return int(span.stop - span.start) * math.prod(item.shape[1:]) * item.dtype.itemsize


def _as_bytes(rows: _Rows) -> Tensor:
    item, span = rows
    return item.read(span).to(item.dtype).contiguous().view(-1).view(torch.uint8)
