"""Attention to whole blocks of keys, which each key head selects for itself, as in MiniMax-M3.

A selected block is named by the row of its first key. So a selection of blocks is renumbered, cut into chunks and saved
exactly as one of tokens is.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from typing_extensions import override

from longshard import kernels
from longshard.dtensor import UserError

from .queries import IndexOperands, SoftmaxStats
from .selectors import Selector


class BlockSelector(Selector):
    """Selects blocks by their largest `query . key`. Use it with `BlockQueries` of the same block size.

    The indexer has one query head for each of attention's key heads. Its weights must be positive: they scale the
    scores in the loss, and do not change the selection. The indices are `[B, S, G, topk / block_size]`.

    Args:
        topk: How many keys it selects for each query and key head.
        block_size: The keys in a block. Blocks count from the start of their document.
        local_blocks: How many of the latest blocks are always selected, counting the query's own.

    Raises:
        UserError: If `topk` is not a whole number of blocks.
    """

    def __init__(self, topk: int, block_size: int, local_blocks: int = 1) -> None:
        if block_size < 1 or topk % block_size:
            raise UserError(f"topk must be a multiple of the block size {block_size}, not {topk}.")
        super().__init__(topk)
        self.block_size, self.local_blocks = block_size, local_blocks

    @property
    @override
    def is_trusted(self) -> bool:
        return type(self) is BlockSelector

    @override
    def select(self, index: IndexOperands | None, key_ranges: Tensor) -> Tensor:
        assert index is not None
        return kernels.block_indexer(
            index.query,
            index.key,
            block_size=self.block_size,
            blocks=self.topk // self.block_size,
            local_blocks=self.local_blocks,
            key_ranges=key_ranges,
        )


class BlockQueries(NamedTuple):
    """The `Queries` of grouped-query attention to blocks. The keys are a key `[B, T, G, D]` and a value `[B, T, G, V]`.

    Its `topk_indices` are `[B, S, G, blocks]`, or `[B, S, 1, blocks]` if all key heads share them.
    """

    query: Tensor
    """The query, `[B, S, N, D]`, after RoPE."""
    scale: float
    """The factor on the logits, usually `D ** -0.5`."""
    block_size: int
    """The keys in a block."""

    def attend(
        self,
        keys: Sequence[Tensor],
        topk_indices: Tensor | None,
        key_ranges: Tensor,
        with_target: bool = False,
        *,
        check_indices: bool = True,
    ) -> tuple[Tensor, SoftmaxStats]:
        """Run `block_attention`, or `dense_attention` if there are no indices."""
        key, value = keys
        if topk_indices is None:
            results = kernels.dense_attention(self.query, key, value, scale=self.scale, key_ranges=key_ranges)
        else:
            results = kernels.block_attention(
                self.query,
                key,
                value,
                topk_indices.expand(-1, -1, key.shape[2], -1),
                block_size=self.block_size,
                scale=self.scale,
                key_ranges=key_ranges,
                check_indices=check_indices,
            )
        return results[0], SoftmaxStats(*results[1:])

    def softmax_stats(
        self, keys: Sequence[Tensor], topk_indices: Tensor | None, key_ranges: Tensor, *, check_indices: bool = True
    ) -> SoftmaxStats:
        """Run `attend`, and discard its output."""
        return self.attend(keys, topk_indices, key_ranges, check_indices=check_indices)[1]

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
        """Run `block_indexer_loss`."""
        return kernels.block_indexer_loss(
            self.query,
            keys[0],
            (index.query * index.weights[..., None]).to(index.query.dtype),
            index.key,
            None if topk_indices is None else topk_indices.expand(-1, -1, keys[0].shape[2], -1),
            stats.row_max,
            stats.row_sum,
            block_size=self.block_size,
            scale=self.scale,
            key_ranges=key_ranges,
            check_indices=check_indices,
        )
