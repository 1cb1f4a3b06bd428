"""The steps in which a model describes one call of an attention layer."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from .queries import Queries


class AttentionSteps(Protocol):
    """What one call of a layer computes from this rank's `S` tokens.

    Each method is called at most once, in the order below. The two for the indexer are called only if it selects keys
    or has a loss. They should detach their inputs, so that the indexer loss trains nothing else.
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
            `GroupedQueries`, `BlockQueries`, `LatentQueries`, `WindowedQueries`, or `Queries` of your own.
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


class CompressorSteps(AttentionSteps, Protocol):
    """The `AttentionSteps` of a layer whose `KeyPattern` has entries.

    `keys` returns only the window's key, `[B, S, 1, D]`. `index_key` returns rows to be pooled, as `entry_rows` does.
    """

    def entry_rows(self) -> Tensor:
        """Compute each token's contributions to the entries that pool it.

        Returns:
            `[B, S, 1 + overlap, W]`, for any width `W`: one row for each such entry, the latest entry's first.
        """

    def pool(self, groups: Tensor, positions: Tensor) -> Tensor:
        """Pool the rows of `entry_rows` into this rank's `E` entries.

        Args:
            groups: `[B, E, span, W]`: the rows of each entry's tokens, in order. Rows from before a document's start
                must get no weight.
            positions: `[E]`: where each entry's own group begins in its document.

        Returns:
            The entries, `[B, E, 1, D]`.
        """

    def pool_index(self, groups: Tensor, positions: Tensor) -> Tensor:
        """Pool the rows of `index_key` into the indexer's keys for the same entries.

        Args:
            groups: `[B, E, span, W]`: the rows of each entry's tokens, in order. Rows from before a document's start
                must get no weight.
            positions: `[E]`: where each entry's own group begins in its document.

        Returns:
            The indexer's keys, `[B, E, 1, D]`.
        """
