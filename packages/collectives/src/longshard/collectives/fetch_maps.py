"""One rank's part of a fetch plan: the sizes of its messages, and the index tensors that pack and unpack them."""

from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from longshard.dtensor import to_device

from .fetch_plan import FetchPlan, exclusive_cumsum, expand_runs


class FetchMaps:
    """The sizes and index tensors of one rank's messages under a plan.

    Each index tensor is computed, and copied to the device, when a transfer first needs it.

    Args:
        plan: The plan of all ranks.
        rank: This rank.
        local_size: The number of adjacent ranks that share a machine.
        device: The device of the index tensors.
    """

    def __init__(self, plan: FetchPlan, rank: int, local_size: int, device: torch.device) -> None:
        self._rank, self._local_size, self._device = rank, local_size, device
        self._held = plan.counts.new_tensor(plan.held_sizes)
        self._incoming = plan.segments.select(plan.segments.target == rank)
        self._outgoing = plan.segments.select(plan.segments.source == rank)
        self.takes_all_gather = plan.takes_all_gather(local_size)
        self.needs_collective = bool(plan.counts.sum() > plan.counts.trace())
        """Whether any rank wants a row of another."""
        self.sent: list[int] = plan.counts[rank].tolist()
        self.received: list[int] = plan.counts[:, rank].tolist()
        self.own = self.sent[rank]
        """The number of its own rows that the rank wants. `sent` and `received` do not count them."""
        self.sent[rank] = self.received[rank] = 0

    @cached_property
    def by_target(self) -> Tensor:
        """The shard's rows that the other ranks want, rank by rank, and then those that this one wants."""
        segments = self._outgoing.select((self._outgoing.target == self._rank).byte().argsort(stable=True))
        return self._expanded(segments.offset, segments.length)

    @cached_property
    def by_source(self) -> Tensor:
        """The fetched rows that are the rank's own, and then those of the other ranks, rank by rank."""
        order, lengths = self._source_order, self._incoming.length
        return self._expanded(exclusive_cumsum(lengths)[order], lengths[order])

    @cached_property
    def arrived(self) -> Tensor:
        """Where each fetched row lies in `by_source`."""
        order, lengths = self._source_order, self._incoming.length
        return self._expanded(exclusive_cumsum(lengths[order])[order.argsort()], lengths)

    @cached_property
    def gathered(self) -> Tensor:
        """Where each fetched row lies among all shards, if each is padded to the longest."""
        source, _, _, length, offset = self._incoming
        return self._expanded(source * self._held.max() + offset, length)

    @cached_property
    def by_local_rank(self) -> Tensor:
        """Where each fetched row lies among all shards, if the shards are sorted by their rank within a machine."""
        source, _, _, length, offset = self._incoming
        starts = exclusive_cumsum(self._held.view(-1, self._local_size).T.flatten()).view(self._local_size, -1)
        return self._expanded(starts.T.flatten()[source] + offset, length)

    @cached_property
    def _source_order(self) -> Tensor:
        source = self._incoming.source
        return source.masked_fill(source == self._rank, -1).argsort(stable=True)

    def _expanded(self, starts: Tensor, lengths: Tensor) -> Tensor:
        return to_device(expand_runs(starts, lengths), self._device)


# All layers of a step share a plan, so its maps are copied to the device only once.
_MAPS: WeakKeyDictionary[FetchPlan, dict[tuple[int, int, torch.device], FetchMaps]] = WeakKeyDictionary()


def fetch_maps(plan: FetchPlan, rank: int, local_size: int, device: torch.device) -> FetchMaps:
    """Return a rank's `FetchMaps`, which are cached for as long as the plan lives."""
    cache, key = _MAPS.setdefault(plan, {}), (rank, local_size, device)
    if key not in cache:
        cache[key] = FetchMaps(plan, *key)
    return cache[key]
