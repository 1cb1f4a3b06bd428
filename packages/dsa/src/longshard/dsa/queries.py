"""A layer's queries, together with the kernels that run them against fetched keys.

`S` counts this rank's queries, `T` the keys that it fetches, `N` heads, `G` key heads and `I` indexer heads.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from longshard import kernels

from .merging import merge_attention


class IndexOperands(NamedTuple):
    """The arguments of `lightning_indexer`."""

    query: Tensor
    """`[B, S, I, D]`."""
    key: Tensor
    """`[B, T, 1, D]`."""
    weights: Tensor
    """`[B, S, I]`."""


class SoftmaxStats(NamedTuple):
    """What attention tells the indexer loss about its softmax."""

    row_max: Tensor
    """`[B, G, S, N / G]`, as is the sum."""
    row_sum: Tensor
    target: Tensor | None = None
    """`[B, S, 1, topk]`: the probabilities averaged over the heads. Without them, the loss computes them again."""
    head_weights: Tensor | None = None
    """`[B, S, N]`: how much each head counts in the target, if the softmax has more keys than the indexer scores."""


class Queries(Protocol):
    """One form of attention.

    In every method, `keys` holds the fetched tensors in the order of `AttentionSteps.keys`, and `key_ranges` is
    `[S, 2]`. `topk_indices` is `[B, S, 1, topk]`, or `None` for dense attention. `check_indices` is passed on to
    the kernels.
    """

    def attend(
        self,
        keys: Sequence[Tensor],
        topk_indices: Tensor | None,
        key_ranges: Tensor,
        with_target: bool = False,
        *,
        check_indices: bool = True,
    ) -> tuple[Tensor, SoftmaxStats]:
        """Returns the heads' outputs, `[B, S, N, V]`, and their softmax statistics.

        `with_target` says that an indexer loss follows, so the statistics should hold the target if they can.
        """

    def softmax_stats(
        self, keys: Sequence[Tensor], topk_indices: Tensor | None, key_ranges: Tensor, *, check_indices: bool = True
    ) -> SoftmaxStats:
        """Returns the statistics of `attend`, where the output is not needed."""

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
        """Returns the KL divergence of the index scores from the attention, summed over the queries."""


class GroupedQueries(NamedTuple):
    """Grouped-query attention. The keys are a key `[B, T, G, D]` and a value `[B, T, G, V]`."""

    query: Tensor
    """`[B, S, N, D]`, after RoPE."""
    scale: float

    def attend(
        self,
        keys: Sequence[Tensor],
        topk_indices: Tensor | None,
        key_ranges: Tensor,
        with_target: bool = False,
        *,
        check_indices: bool = True,
    ) -> tuple[Tensor, SoftmaxStats]:
        key, value = keys
        if topk_indices is None:
            results = kernels.dense_attention(self.query, key, value, scale=self.scale, key_ranges=key_ranges)
        else:
            results = kernels.sparse_attention(
                self.query,
                key,
                value,
                topk_indices,
                scale=self.scale,
                key_ranges=key_ranges,
                return_target="auto" if with_target else False,
                check_indices=check_indices,
            )
        return results[0], SoftmaxStats(*results[1:])

    def softmax_stats(
        self, keys: Sequence[Tensor], topk_indices: Tensor | None, key_ranges: Tensor, *, check_indices: bool = True
    ) -> SoftmaxStats:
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
        if topk_indices is not None:
            tensors = (self.query, keys[0], *index, topk_indices, *stats[:2])
            return kernels.sparse_indexer_loss(
                *tensors, scale=self.scale, key_ranges=key_ranges, target=stats.target, check_indices=check_indices
            )
        index_stats = kernels.indexer_softmax_stats(*index, key_ranges=key_ranges)
        return kernels.dense_indexer_loss(
            self.query, keys[0], *index, *stats[:2], *index_stats, self.scale, key_ranges=key_ranges
        )


class LatentQueries(NamedTuple):
    """Latent attention. The keys are a latent `[B, T, 1, C]` and a rope key `[B, T, 1, R]`, which all heads share."""

    query: Tensor
    """`[B, S, N, D]`: the part without RoPE."""
    query_rope: Tensor
    """`[B, S, N, R]`."""
    key_expansion: Tensor
    """`[C, N, D]`: turns the latent into each head's key."""
    value_expansion: Tensor
    """`[C, N, V]`."""
    scale: float
    sinks: Tensor | None = None
    """`[N]`: each head's logit for one more key, which has no value. It is not scaled."""

    def attend(
        self,
        keys: Sequence[Tensor],
        topk_indices: Tensor | None,
        key_ranges: Tensor,
        with_target: bool = False,
        *,
        check_indices: bool = True,
    ) -> tuple[Tensor, SoftmaxStats]:
        latent, key_rope = keys
        with_target = with_target and topk_indices is not None
        tensors = (self.query, latent, self.key_expansion, self.value_expansion, self.query_rope, key_rope)
        results = kernels.latent_attention(
            *tensors,
            scale=self.scale,
            topk_indices=topk_indices,
            key_ranges=key_ranges,
            return_lse=self.sinks is not None,
            # The kernel's target counts all heads alike, but a head counts less the more of it goes to its sink.
            return_target="auto" if with_target and self.sinks is None else False,
            check_indices=check_indices,
        )
        if self.sinks is None:
            return results[0], SoftmaxStats(*results[1:])
        output, row_max, row_sum, lse = results
        merged = merge_attention([output], [lse], self.sinks)
        return merged.output, SoftmaxStats(row_max, row_sum, head_weights=merged.head_weights(lse))

    def softmax_stats(
        self, keys: Sequence[Tensor], topk_indices: Tensor | None, key_ranges: Tensor, *, check_indices: bool = True
    ) -> SoftmaxStats:
        """Of the keys alone, without the sinks."""
        without_values = self._replace(value_expansion=self.value_expansion[..., :0], sinks=None)
        return without_values.attend(keys, topk_indices, key_ranges, check_indices=check_indices)[1]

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
        latent, key_rope = keys
        tensors = (self.query, latent, self.key_expansion, *index, *stats[:2], self.query_rope, key_rope)
        return kernels.latent_indexer_loss(
            *tensors,
            scale=self.scale,
            topk_indices=topk_indices,
            key_ranges=key_ranges,
            head_weights=stats.head_weights,
            target=stats.target,
            check_indices=check_indices,
        )
