"""The five steps in which a model describes one call of a layer to `context_parallel_attention`."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from .queries import Queries


class AttentionSteps(Protocol):
    """What one call of a layer computes from this rank's `S` tokens.

    Each method is called at most once, in the order below. The two for the indexer are called only if it selects keys
    or has a loss. They should detach their inputs, so that the indexer loss trains nothing else. In a checkpointed
    layer, `longshard.train` calls `index_query` a second time, and expects the same result.
    """

    def index_key(self) -> Tensor:
        """Compute the indexer's key, whose visible rows are then fetched.

        Returns:
            `[B, S, 1, D]`, after RoPE.
        """

    def keys(self) -> Sequence[Tensor]:
        """Compute the key-side tensors of attention, which are then fetched in one collective.

        Returns:
            Tensors `[B, S, ...]`, in the order that the result of `queries` expects.
        """

    def queries(self) -> Queries:
        """Compute the queries. This overlaps with the fetch of the keys.

        Returns:
            `GroupedQueries`, `LatentQueries`, `WindowedQueries`, or your own implementation of `Queries`.
        """

    def index_query(self) -> tuple[Tensor, Tensor]:
        """Compute the indexer's query and head weights.

        Returns:
            The query, `[B, S, I, D]`, and the weights, `[B, S, I]`. They must include all scale factors.
        """

    def output(self, heads: Tensor) -> Tensor:
        """Compute the layer's output, usually with the output projection.

        Args:
            heads: The heads' outputs, `[B, S, N, V]`.

        Returns:
            What `context_parallel_attention` returns as its `output`.
        """
