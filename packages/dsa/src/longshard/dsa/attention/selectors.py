"""Selectors, which choose the keys that each query attends to, and have the loss that trains that choice."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from longshard import kernels

from .queries import IndexOperands, Queries, SoftmaxStats
from .visible import VisibleKeys


class Selection(NamedTuple):
    """The keys that a layer has selected for this rank's queries."""

    indices: Tensor
    """int32 `[B, S, 1, topk]`: rows of the fetched keys, ascending, with -1 in unused slots. All heads share them.
    For blocks it is `[B, S, G, topk / block_size]`, and has the first row of each block that a key head reads."""
    visible: VisibleKeys
    """Describes the fetched keys."""
    block_size: int = 1
    """The consecutive keys that each index stands for, as far as its query sees them."""

    def positions(self) -> Tensor:
        """Return the indices as positions in the whole sequence, or among its entries, in the same shape."""
        return self.visible.to_positions(self.indices)


class Selector:
    """Selects each query's keys by the indexer's scores, as DeepSeek does. Subclass it to select in another way.

    A long sequence is selected in chunks, so a selector must treat each query alone. All layers share one, which is
    made anew for each call of a model, and so holds no parameters. It is not asked while no query sees over top-k keys.

    Args:
        topk: How many keys it selects for each query.
    """

    uses_indexer = True
    """Whether `select` needs the indexer's operands. If not, they are computed only for the loss."""
    block_size = 1
    """The consecutive keys that each of its indices stands for."""

    def __init__(self, topk: int) -> None:
        self.topk = topk

    @property
    def is_trusted(self) -> bool:
        """Whether the kernels take its selections unchecked. They check a subclass's, so that no later token leaks."""
        return type(self) is Selector

    def select(self, index: IndexOperands | None, key_ranges: Tensor) -> Tensor | None:
        """Select keys for `S` queries.

        Args:
            index: The indexer's query, its `T` keys and its head weights. It may be `None` without `uses_indexer`.
            key_ranges: int32 `[S, 2]`, on the host: the rows `[start, end)` of those keys that each query sees. In
                generation with padding, it is `[B, S, 2]` on the device.

        Returns:
            int32 `[B, S, 1, topk]`: distinct rows within each query's range, ascending, and then -1 in unused slots.
            In generation, `None` stands for all keys that the queries see.
        """
        assert index is not None
        return kernels.lightning_indexer(*index, topk=self.topk, key_ranges=key_ranges)

    def loss(
        self,
        queries: Queries,
        keys: Sequence[Tensor],
        indices: Tensor | None,
        key_ranges: Tensor,
        stats: SoftmaxStats,
        index: IndexOperands,
        *,
        check_indices: bool,
    ) -> Tensor:
        """Compute the loss that trains the indexer: the KL divergence of its softmax from attention's.

        Args:
            queries: Attention's queries.
            keys: Attention's keys, each `[B, T, ...]`.
            indices: The keys that attention has used, `[B, S, 1, topk]`, or `None` if it was dense.
            key_ranges: The key ranges that attention has used.
            stats: The statistics that attention has returned.
            index: The indexer's operands, which alone get gradients.
            check_indices: Whether the kernels check the values of `indices`.

        Returns:
            A scalar: the sum over the queries.
        """
        return queries.indexer_loss(keys, indices, key_ranges, stats, index, check_indices=check_indices)
