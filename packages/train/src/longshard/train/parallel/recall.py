"""Measure how much of dense attention's probability falls on the keys that the indexers select."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from longshard.dsa import Queries, Selection, SoftmaxStats
from longshard.dtensor import to_device

from ..batches.sharding import MicroBatch
from ..layers.attention_kinds import outside_window
from ..state import parallel_state


class Recall(NamedTuple):
    """Shares of dense attention, from 0 to 1, that fall on top-k keys.

    Attributes:
        indexer: The share on the keys that the indexers select.
        random: The expected share on a uniformly random choice of the visible keys, as a baseline.
        last_k: The share on the most recent keys, as a baseline.
        distant: The share of attention's distant peaks that the indexers select. It counts only the keys outside a
            window of top-k keys, each with the square of its probability. Retrieval depends on these few keys, which
            `indexer` hardly notices.
    """

    indexer: float
    random: float
    last_k: float
    distant: float


class RecallSums(NamedTuple):
    """The sums behind a `Recall`, which can be added up over batches."""

    queries: float = 0
    indexer: float = 0
    random: float = 0
    last_k: float = 0
    selected_peaks: float = 0
    peaks: float = 0

    def recall(self) -> Recall | None:
        """Return the shares, or `None` if no query has counted."""
        if not self.queries:
            return None
        indexer, random, last_k = (total / self.queries for total in (self.indexer, self.random, self.last_k))
        return Recall(indexer, random, last_k, self.selected_peaks / self.peaks if self.peaks else 1.0)


def indexer_recall(model: nn.Module, micro: MicroBatch) -> Recall | None:
    """Measure how much of dense attention's probability falls on the keys that the indexers select.

    Every rank must make this call. It costs about two forward passes with dense attention.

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
    return recall_sums(model, micro).recall()


@torch.no_grad()
def recall_sums(model: nn.Module, micro: MicroBatch) -> RecallSums:
    """Compute the sums of `indexer_recall`, over all ranks."""
    state = parallel_state(model)
    if all(layer.indexer is None for layer in state.spec.layers(model)):
        return RecallSums()
    sums = torch.zeros(len(RecallSums._fields), device=micro["input_ids"].device)

    def observe(queries: Queries, keys: Sequence[Tensor], selection: Selection) -> None:
        indices, ranges = selection.indices, selection.visible.key_ranges[:, :2]
        topk, visible = indices.shape[-1] * selection.block_size, to_device(ranges.diff()[:, 0], indices.device)
        recent = torch.stack([torch.maximum(ranges[:, 0], ranges[:, 1] - topk), ranges[:, 1]], 1)
        dense, distant = queries.softmax_stats(keys, None, ranges), outside_window(ranges, topk, selection.block_size)

        def share(part: SoftmaxStats, power: int = 1) -> Tensor:
            # A query without any of these keys has a sum of 0, beside a maximum that may overflow.
            shares = (part.row_max - power * dense.row_max).exp() * part.row_sum / dense.row_sum**power
            return shares.where(part.row_sum > 0, 0)[0].mean((0, 2))

        chosen = share(queries.softmax_stats(keys, indices, ranges, check_indices=False))
        last = share(queries.softmax_stats(keys, None, recent))
        doubled = [2 * key for key in keys]  # twice the logit is the square of the probability
        peaks = share(queries.softmax_stats(doubled, None, distant), 2)
        found = share(queries.softmax_stats(doubled, _within(indices, distant), ranges, check_indices=False), 2)
        columns = [torch.ones_like(last), chosen, topk / visible, last, found, peaks]
        sums.add_(torch.stack(columns).where(visible > topk, 0).sum(1))

    model(**micro, observer=observe)
    dist.all_reduce(sums, group=state.group)
    return RecallSums(*sums.tolist())


def _within(indices: Tensor, ranges: Tensor) -> Tensor:
    """Keep the indices inside each query's range, in the order of a selection: ascending, and then -1."""
    start, end = to_device(ranges, indices.device)[None, :, None].chunk(2, -1)
    unused = torch.iinfo(indices.dtype).max
    kept = indices.masked_fill((indices < start) | (indices >= end), unused).sort().values
    return kept.masked_fill_(kept == unused, -1)
