"""Gather a sequence into global order, and sum its gradient back to the ranks that own the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from longshard.dtensor import Assignment, SequenceLayout

from .pending import Pending, Tensors, Transfer
from .rows import RowFormat

# torch 2.13 renames this collective, and warns about the only name that older releases have.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def start_gather(tensors: Sequence[Tensor], layout: SequenceLayout, dim: int = 1) -> Pending:
    """Begin to gather this rank's shards along `dim`, all in one collective, and return at once.

    `wait()` gives the whole tensors in global token order. A shard's gradient is the sum over all ranks.
    """
    if isinstance(tensors, Tensor) or not tensors:
        raise ValueError("start_gather takes a non-empty list of tensors, as in start_gather([key], layout).")
    for tensor in tensors:
        if tensor.shape[dim] != len(layout.positions):
            raise ValueError(
                f"The layout gives this rank {len(layout.positions)} tokens, but dimension {dim} of "
                f"{tuple(tensor.shape)} has {tensor.shape[dim]}. Cut the tensor with layout.shard(tensor, dim)."
            )
    return Pending(tensors, GatherRoute(layout.mesh.get_group(), layout.assignment, dim))


@dataclass
class GatherRoute:
    """An all-gather there; an all-to-all and a local sum back."""

    group: dist.ProcessGroup
    assignment: Assignment
    dim: int
    name: str = "gather"

    def send(self, tensors: Sequence[Tensor]) -> Transfer:
        rows = RowFormat(tensors, self.dim)
        received = mine = rows.pack(tensors, max(self.assignment.sizes))
        work = None
        if self.group.size() > 1:
            received = mine.new_empty(self.group.size() * len(mine), mine.shape[1])
            work = getattr(dist, _ALL_GATHER)(received, mine, group=self.group, async_op=True)
        return Transfer(work, lambda: rows.unpack(received, order=_maps(self.assignment, received.device).slots))

    def send_back(self, gradients: Sequence[Tensor]) -> Transfer:
        # Not a reduce-scatter: that sums in the gradient's dtype, in no fixed order, and on gloo sends twice the bytes.
        ranks, sizes = self.group.size(), self.assignment.sizes
        own = sizes[self.group.rank()]
        rows = RowFormat(gradients, self.dim)
        received = parts = rows.pack(gradients, sum(sizes), order=_maps(self.assignment, gradients[0].device).tokens)
        work = None
        if ranks > 1:
            received = parts.new_empty(ranks * own, parts.shape[1])
            work = dist.all_to_all_single(received, parts, [own] * ranks, list(sizes), group=self.group, async_op=True)

        def add_up() -> Tensors:
            return tuple(_sum_parts(stacked, ranks, self.dim) for stacked in rows.unpack(received))

        return Transfer(work, add_up)


def _sum_parts(stacked: Tensor, ranks: int, dim: int) -> Tensor:
    dim %= stacked.ndim
    parts = torch.unflatten(stacked, dim, (ranks, stacked.shape[dim] // ranks))
    return parts.sum(dim, dtype=torch.promote_types(parts.dtype, torch.float32)).to(parts.dtype)


@dataclass(frozen=True)
class _Maps:
    tokens: Tensor
    """The tokens, rank by rank."""
    slots: Tensor
    """Each token's row in the gathered buffer, where every shard is padded to the longest."""


# All layers of a step share an assignment, so its maps reach the device once.
_MAPS: WeakKeyDictionary[Assignment, dict[torch.device, _Maps]] = WeakKeyDictionary()


def _maps(assignment: Assignment, device: torch.device) -> _Maps:
    known = _MAPS.setdefault(assignment, {})
    if device not in known:
        order, sizes = assignment.order, assignment.sizes
        filled = torch.arange(max(sizes), device="cpu") < order.new_tensor(sizes)[:, None]
        slots = torch.empty_like(order).index_copy_(0, order, filled.flatten().nonzero()[:, 0])
        known[device] = _Maps(order.to(device, non_blocking=True), slots.to(device, non_blocking=True))
    return known[device]
