"""Let the ranks' hosts exchange bytes over gloo, without waiting for a device.

gloo would connect every pair of ranks, which passes the usual limit of 1,024 open files, and its all-gather takes one
hop for each rank. Bruck's all-gather takes log2(ranks) hops, and needs only twice as many connections.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .torch_private import lazy_gloo_group, timeout_of

_SIDE_GROUPS: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroupGloo] = WeakKeyDictionary()


def open_side_group(group: dist.ProcessGroup) -> dist.ProcessGroupGloo:
    """Connect the hosts of a group's ranks, unless they are connected.

    Args:
        group: The ranks, which all make this call or their first `agree`. Unlike `new_group`, it needs no others.

    Returns:
        The same ranks on gloo.
    """
    if group not in _SIDE_GROUPS:
        store = dist.PrefixStore("longshard/side", group.get_group_store())  # type: ignore[attr-defined]
        side = lazy_gloo_group(store, group.rank(), group.size(), timeout_of(group))
        _bruck(side, b"\0", [1] * group.size(), 0)  # makes every connection now, so that no two threads race to
        _SIDE_GROUPS[group] = side
    return _SIDE_GROUPS[group]


def all_gather_bytes(group: dist.ProcessGroup, mine: bytes, sizes: Sequence[int], channel: int = 0) -> list[bytes]:
    """Gather every rank's bytes on every rank.

    Args:
        group: The ranks, which all make this call.
        mine: This rank's bytes.
        sizes: How many bytes each rank has, at least one.
        channel: Threads that exchange at the same time share the connections, and each needs a number of its own.

    Returns:
        The ranks' bytes, in rank order.
    """
    return [mine] if group.size() == 1 else _bruck(open_side_group(group), mine, sizes, channel)


def gather_bytes(group: dist.ProcessGroup, mine: bytes, sizes: Sequence[int]) -> list[bytes]:
    """As `all_gather_bytes`, but only the first rank gets the bytes, through a tree of the same connections."""
    side, rank, ranks = open_side_group(group), group.rank(), group.size()
    subtree = rank & -rank or ranks
    ends = [0, *accumulate(sizes[rank : rank + subtree])]
    data, held, last = bytearray(mine).ljust(ends[-1]), 1, len(ends) - 1
    buffer = torch.frombuffer(data, dtype=torch.uint8)
    while held < last:
        side.recv([buffer[ends[held] : ends[min(2 * held, last)]]], rank + held, 0).wait()  # type: ignore[attr-defined]
        held *= 2
    if rank:
        side.send([buffer], rank - subtree, 0).wait()  # type: ignore[attr-defined]
    return [] if rank else [bytes(data[start:end]) for start, end in pairwise(ends)]


def _bruck(side: dist.ProcessGroupGloo, mine: bytes, sizes: Sequence[int], tag: int) -> list[bytes]:
    """A rank holds the parts of the ranks from itself on, and each hop doubles their number."""
    rank, ranks = side.rank(), side.size()
    ends = [0, *accumulate([*sizes[rank:], *sizes[:rank]])]
    data, held = bytearray(mine).ljust(ends[-1]), 1
    buffer = torch.frombuffer(data, dtype=torch.uint8)
    while held < ranks:
        count = min(held, ranks - held)
        received = side.recv([buffer[ends[held] : ends[held + count]]], (rank + held) % ranks, tag)  # type: ignore[attr-defined]
        sent = side.send([buffer[: ends[count]]], (rank - held) % ranks, tag)  # type: ignore[attr-defined]
        received.wait()
        sent.wait()
        held += count
    parts = [bytes(data[start:end]) for start, end in pairwise(ends)]
    return parts[ranks - rank :] + parts[: ranks - rank]
