"""What a model hands to the schedule: one call of a layer, as five steps."""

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
        """Returns the indexer's key, `[B, S, 1, D]`, whose visible rows are then fetched."""

    def keys(self) -> Sequence[Tensor]:
        """Returns the key-side tensors, each `[B, S, ...]`. They are fetched in one collective."""

    def queries(self) -> Queries:
        """Returns the queries. This runs while the keys travel."""

    def index_query(self) -> tuple[Tensor, Tensor]:
        """Returns the indexer's query, `[B, S, I, D]`, and its head weights, `[B, S, I]`, with all scales in them."""

    def output(self, heads: Tensor) -> Tensor:
        """Returns the layer's output, from the heads' outputs `[B, S, N, V]`."""
