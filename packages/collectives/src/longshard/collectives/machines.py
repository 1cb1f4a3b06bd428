"""Find which ranks of a group share a machine, and therefore a fast link."""

import math
import os
from collections import Counter
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

_LOCAL_SIZES: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()


def ranks_per_block(ranks: Iterable[int], ranks_per_machine: int) -> int:
    """Return the size of the largest equal blocks of these ascending global ranks that each lie on one machine."""
    return math.gcd(*Counter(rank // ranks_per_machine for rank in ranks).values())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def local_size_of(group: dist.ProcessGroup) -> int:
    """Return how many adjacent ranks of `group` share a machine. All ranks get the same answer.

    A machine is assumed to hold `LOCAL_WORLD_SIZE` consecutive global ranks, or 8 if that is not set.
    """
    if group.size() == 1:
        return 1
    if group not in _LOCAL_SIZES:
        # Machines may differ, so the first rank that asks decides for all. None has to wait for another.
        store, proposed = group.get_group_store(), os.environ.get("LOCAL_WORLD_SIZE", "8")
        decided = store.compare_set("longshard/ranks_per_machine", "", proposed)
        _LOCAL_SIZES[group] = ranks_per_block(dist.get_process_group_ranks(group), int(decided))
    return _LOCAL_SIZES[group]
