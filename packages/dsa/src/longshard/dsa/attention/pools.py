"""Attention to the tokens of the pools that an indexer selects, as in Qwen's and GLM's hybrids.

A pool is a few consecutive tokens, counted from their document's start, for which the indexer has one key. A query also
attends to its *tail*, the tokens after its last complete pool. A selection names each pool and the tail by the row of
its first token, so it is renumbered, cut into chunks and saved exactly as one of tokens is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from typing_extensions import override

from longshard import kernels
from longshard.dtensor import UserError, to_device
from longshard.kernels.internal import pool_ranges, pooled_target

from .queries import GroupedQueries, IndexOperands, LatentQueries, SoftmaxStats
from .selectors import Selector


class PoolSelector(Selector):
    """Selects pools by the indexer's scores, and adds each query's tail. Use it with `PooledQueries` and `Pools`.

    The indices are `[B, S, 1, topk / pool_size + 1]`. Row `t // pool_size` of the index key is that of the pool that
    begins at the fetched token `t`.

    Args:
        topk: How many tokens the selected pools have together.
        pool_size: The tokens in a pool.

    Raises:
        UserError: If `topk` is not a whole number of pools.
    """

    def __init__(self, topk: int, pool_size: int) -> None:
        if pool_size < 1 or topk % pool_size:
            raise UserError(f"topk must be a multiple of the pool size {pool_size}, not {topk}.")
        super().__init__(topk)
        self.block_size = pool_size

    @property
    @override
    def is_trusted(self) -> bool:
        return type(self) is PoolSelector

    @override
    def select(self, index: IndexOperands | None, key_ranges: Tensor) -> Tensor:
        assert index is not None
        size = self.block_size
        pools = kernels.lightning_indexer(*index, topk=self.topk // size, key_ranges=pool_ranges(key_ranges, size))
        start, _ = _bounds(key_ranges, pools)
        return with_tails((pools * size + start % size).masked_fill_(pools < 0, -1), key_ranges, size)


def with_tails(firsts: Tensor, key_ranges: Tensor, size: int) -> Tensor:
    """Add a slot to the first rows of the selected pools, and put that of each query's tail after them."""
    start, end = _bounds(key_ranges, firsts)
    tail = end - (end - start) % size
    tail = tail.masked_fill(tail == end, -1).expand(len(firsts), -1, -1, -1)
    return pad(firsts, (0, 1), value=-1).scatter_(3, (firsts >= 0).sum(3, keepdim=True), tail)


class PooledQueries(NamedTuple):
    """The `Queries` of grouped-query or latent attention to the tokens of selected pools. They take the same keys."""

    queries: GroupedQueries | LatentQueries
    """The queries as they would be for a selection of single tokens. They must have no sinks."""
    block_size: int
    """The tokens in a pool."""

    def attend(
        self,
        keys: Sequence[Tensor],
        topk_indices: Tensor | None,
        key_ranges: Tensor,
        with_target: bool = False,
        *,
        check_indices: bool = True,
    ) -> tuple[Tensor, SoftmaxStats]:
        """Attend to the selected pools' tokens. The statistics' target has a slot for each token."""
        tokens = self.tokens(topk_indices, key_ranges)
        return self.queries.attend(keys, tokens, key_ranges, with_target and "always", check_indices=check_indices)

    def softmax_stats(
        self, keys: Sequence[Tensor], topk_indices: Tensor | None, key_ranges: Tensor, *, check_indices: bool = True
    ) -> SoftmaxStats:
        """Compute the statistics of the selected pools' tokens."""
        tokens = self.tokens(topk_indices, key_ranges)
        return self.queries.softmax_stats(keys, tokens, key_ranges, check_indices=check_indices)

    def indexer_loss(
        self,
        keys: Sequence[Tensor],
        topk_indices: Tensor | None,
        key_ranges: Tensor,
        stats: SoftmaxStats,
        index: IndexOperands,
        *,
        check_indices: bool = True,
    ) -> Tensor:
        """Compute the loss over the complete pools, with the largest probability in each as its target."""
        if stats.head_weights is not None:
            raise UserError("The loss of an indexer that selects pools is not implemented for attention with sinks.")
        if topk_indices is None:
            return self._dense_loss(keys, key_ranges, stats, index)
        assert stats.target is not None
        size, end = self.block_size, _bounds(key_ranges, topk_indices)[1]
        complete = (topk_indices >= 0) & (topk_indices + size <= end)
        # A tail in the last slot is never complete, and the kernels are fastest for the usual numbers of slots.
        target = pooled_target(stats.target, complete, size)[..., :-1]
        pools = (topk_indices // size).masked_fill_(~complete, -1)[..., :-1]
        # Beside a target, only the shapes of attention's inputs are read.
        ones = target.new_ones(len(target), 1, target.shape[1], 1)
        tensors = (index.query[:, :, :1], index.key, *index, pools, ones, ones)
        return kernels.sparse_indexer_loss(*tensors, scale=1.0, target=target, check_indices=check_indices)

    def tokens(self, topk_indices: Tensor | None, key_ranges: Tensor) -> Tensor | None:
        """List the visible tokens of a selection.

        Args:
            topk_indices: `[B, S, 1, slots]`: the first row of each selected pool or tail, and then -1.
            key_ranges: `[S, 2]` or `[B, S, 2]`: the rows `[start, end)` that each query sees.

        Returns:
            The rows, `[B, S, 1, slots * block_size]`, with -1 in unused slots. It is `None` if there is no selection.
        """
        if topk_indices is None:
            return None
        firsts, end = topk_indices[..., None], _bounds(key_ranges, topk_indices)[1][..., None]
        rows = firsts + torch.arange(self.block_size, dtype=firsts.dtype, device=firsts.device)
        return rows.masked_fill_((firsts < 0) | (rows >= end), -1).flatten(3)

    def _dense_loss(self, keys: Sequence[Tensor], ranges: Tensor, stats: SoftmaxStats, index: IndexOperands) -> Tensor:
        queries, rope, expansion = self.queries, (None, None), None
        if isinstance(queries, LatentQueries):
            rope, expansion = (queries.query_rope, keys[1]), queries.key_expansion  # type: ignore[assignment]
        tensors = (queries.query, keys[0], *index, *stats[:2], *rope)
        return kernels.pooled_indexer_loss(
            *tensors, pool_size=self.block_size, scale=queries.scale, key_ranges=ranges, key_expansion=expansion
        )


def _bounds(key_ranges: Tensor, like: Tensor) -> Sequence[Tensor]:
    """Return the ranges' starts and ends in the dtype of indices, on their device, and so that they broadcast."""
    return to_device(key_ranges, like.device).to(like.dtype)[..., None, :].chunk(2, -1)
