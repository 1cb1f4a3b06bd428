"""Exchange bytes between the ranks' hosts over gloo, without waiting for a device.

By default gloo connects every pair of ranks, which can exceed the usual limit of 1,024 open files, and its all-gather
takes one step for each rank. Bruck's all-gather takes log2(ranks) steps, with two connections for each step.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .torch_private import lazy_gloo_group, timeout_of

_SIDE_GROUPS: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroupGloo] = WeakKeyDictionary()


def open_side_group(group: dist.ProcessGroup) -> dist.ProcessGroupGloo:
    """Connect the hosts of a group's ranks over gloo, unless they are connected already.

    `agree` and `gather_objects` do this on first use. Unlike `new_group`, it does not involve ranks outside the group.

    Args:
        group: The process group. Every rank in it must make this call.

    Returns:
        A gloo group of the same ranks, with the same timeout.
    """
    if group not in _SIDE_GROUPS:
        store = dist.PrefixStore("longshard/side", group.get_group_store())  # type: ignore[attr-defined]
        side = lazy_gloo_group(store, group.rank(), group.size(), timeout_of(group))
        # Make every connection now, so that two threads never race to make one.
        _bruck(side, b"\0", [1] * group.size(), 0)
        _SIDE_GROUPS[group] = side
    return _SIDE_GROUPS[group]


def all_gather_bytes(group: dist.ProcessGroup, payload: bytes, sizes: Sequence[int], channel: int = 0) -> list[bytes]:
    """Gather every rank's bytes on every rank.

    Args:
        group: The process group. Every rank in it must make this call.
        payload: This rank's bytes.
        sizes: How many bytes each rank has, at least one.
        channel: Threads that exchange at the same time share the connections, and each needs a number of its own.

    Returns:
        The ranks' bytes, in rank order.
    """
    return [payload] if group.size() == 1 else _bruck(open_side_group(group), payload, sizes, channel)


def gather_bytes(group: dist.ProcessGroup, payload: bytes, sizes: Sequence[int]) -> list[bytes]:
    """Like `all_gather_bytes`, but only the first rank receives them, through a tree of the same connections."""
    side, rank, ranks = open_side_group(group), group.rank(), group.size()
    subtree = rank & -rank or ranks
    ends = [0, *accumulate(sizes[rank : rank + subtree])]
    data, parts_held, last = bytearray(payload).ljust(ends[-1]), 1, len(ends) - 1
    buffer = torch.frombuffer(data, dtype=torch.uint8)
    while parts_held < last:
        side.recv([buffer[ends[parts_held] : ends[min(2 * parts_held, last)]]], rank + parts_held, 0).wait()  # type: ignore[attr-defined]
        parts_held *= 2
    if rank:
        side.send([buffer], rank - subtree, 0).wait()  # type: ignore[attr-defined]
    return [] if rank else [bytes(data[start:end]) for start, end in pairwise(ends)]


def _bruck(side: dist.ProcessGroupGloo, payload: bytes, sizes: Sequence[int], tag: int) -> list[bytes]:
    """Run Bruck's all-gather. A rank holds the parts of the ranks from itself on, and each step doubles them."""
    rank, ranks = side.rank(), side.size()
    ends = [0, *accumulate([*sizes[rank:], *sizes[:rank]])]
    data, parts_held = bytearray(payload).ljust(ends[-1]), 1
    buffer = torch.frombuffer(data, dtype=torch.uint8)
    while parts_held < ranks:
        count = min(parts_held, ranks - parts_held)
        received = side.recv([buffer[ends[parts_held] : ends[parts_held + count]]], (rank + parts_held) % ranks, tag)  # type: ignore[attr-defined]
        sent = side.send([buffer[: ends[count]]], (rank - parts_held) % ranks, tag)  # type: ignore[attr-defined]
        received.wait()
        sent.wait()
        parts_held += count
    parts = [bytes(data[start:end]) for start, end in pairwise(ends)]
    return parts[ranks - rank :] + parts[: ranks - rank]
