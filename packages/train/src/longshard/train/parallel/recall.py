"""Measure how much of dense attention's probability falls on the keys that the indexers select."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from longshard.dsa import Queries, SoftmaxStats, visible_keys
from longshard.dtensor import to_device

from ..batches.sharding import MicroBatch
from .state import parallel_state


class Recall(NamedTuple):
    """The share of dense attention's probability, from 0 to 1, that falls on top-k keys chosen in three ways.

    Attributes:
        indexer: The share on the keys that the indexers select.
        random: The expected share on a uniformly random choice of the visible keys, as a baseline.
        last_k: The share on the most recent keys, as a baseline.
    """

    indexer: float
    random: float
    last_k: float


@torch.no_grad()
def indexer_recall(model: nn.Module, micro: MicroBatch) -> Recall | None:
    """Measure how much of dense attention's probability falls on the keys that the indexers select.

    Every rank must make this call. It costs about one forward pass with dense attention.

    Args:
        model: A parallelized model, in any stage.
        micro: The result of `shard_batch`.

    Returns:
        The mean over layers, heads and all ranks' queries that see more than top-k keys. It is `None` if no query does,
        or if the model has no indexers. Where the indexers select compressed entries, only the probability on entries
        counts.

    Raises:
        UserError: If the model is not parallelized.
    """
    state = parallel_state(model)
    if not (patterns := [layer.pattern for layer in state.spec.layers(model) if layer.indexer is not None]):
        return None
    ranges, device = visible_keys(micro["shard"].layout, patterns[0]).key_ranges[:, :2], micro["input_ids"].device
    visible = to_device(ranges.diff()[:, 0], device)
    sums = torch.zeros(4, device=device)

    def observe(queries: Queries, keys: Sequence[Tensor], indices: Tensor) -> None:
        topk = indices.shape[-1]
        recent = torch.stack([torch.maximum(ranges[:, 0], ranges[:, 1] - topk), ranges[:, 1]], 1)
        dense = queries.softmax_stats(keys, None, ranges)

        def share(part: SoftmaxStats) -> Tensor:
            return ((part.row_max - dense.row_max).exp() * part.row_sum / dense.row_sum)[0].mean((0, 2))

        chosen = share(queries.softmax_stats(keys, indices, ranges, check_indices=False))
        last = share(queries.softmax_stats(keys, None, recent))
        sums.add_(torch.stack([chosen, topk / visible, last, torch.ones_like(last)]).where(visible > topk, 0).sum(1))

    model(**micro, observer=observe)
    dist.all_reduce(sums, group=state.group)
    *shares, queries = sums.tolist()
    return Recall(*(share / queries for share in shares)) if queries else None
