"""Which ranks of a group share a machine, and so a fast link."""

import math
import os
from collections import Counter
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

_TOGETHER: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()


def ranks_together(ranks: Iterable[int], ranks_per_machine: int) -> int:
    """The size of the largest equal blocks of these ascending global ranks that each lie on one machine."""
    return math.gcd(*Counter(rank // ranks_per_machine for rank in ranks).values())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def group_ranks_together(group: dist.ProcessGroup) -> int:
    """`ranks_together` for a group, with machines of `LOCAL_WORLD_SIZE` ranks, or else of 8. All ranks get the same."""
    if group.size() == 1:
        return 1
    if group not in _TOGETHER:
        # Machines may differ, so the first rank that asks decides for all. None has to wait for another.
        store, mine = group.get_group_store(), os.environ.get("LOCAL_WORLD_SIZE", "8")
        decided = store.compare_set("longshard/ranks_per_machine", "", mine)
        _TOGETHER[group] = ranks_together(dist.get_process_group_ranks(group), int(decided))
    return _TOGETHER[group]
