"""A layer's queries, together with the kernels that run them against fetched keys.

`S` counts this rank's queries, `T` the keys that it fetches, `N` heads, `G` key heads and `I` indexer heads.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from longshard import kernels

from .merging import merge_attention


class IndexOperands(NamedTuple):
    """The arguments of `lightning_indexer`."""

    query: Tensor
    """The indexer's query, `[B, S, I, D]`."""
    key: Tensor
    """The indexer's key, `[B, T, 1, D]`."""
    weights: Tensor
    """The weight of each indexer head, `[B, S, I]`."""


class SoftmaxStats(NamedTuple):
    """The statistics of attention's softmax, which the indexer loss needs."""

    row_max: Tensor
    """`[B, G, S, N / G]`: the largest logit of each query and head."""
    row_sum: Tensor
    """`[B, G, S, N / G]`: the sum of `exp(logit - row_max)` for each query and head."""
    target: Tensor | None = None
    """`[B, S, 1, topk]`: the probabilities averaged over the heads. Without them, the loss computes them again."""
    head_weights: Tensor | None = None
    """`[B, S, N]`: how much each head counts in the target, if the softmax has more keys than the indexer scores."""


class Queries(Protocol):
    """A layer's queries, with the kernels for one form of attention. Implement it to add another form."""

    def attend(
        self,
        keys: Sequence[Tensor],
        topk_indices: Tensor | None,
        key_ranges: Tensor,
        with_target: bool = False,
        *,
        check_indices: bool = True,
    ) -> tuple[Tensor, SoftmaxStats]:
        """Compute attention.

        Args:
            keys: The fetched tensors, each `[B, T, ...]`, in the order of `AttentionSteps.keys`.
            topk_indices: int32 `[B, S, 1, topk]`: rows of the fetched keys, with -1 for none. `None` means dense
                attention.
            key_ranges: int32 `[S, 2]`: the fetched rows `[start, end)` that each query sees.
            with_target: Whether an indexer loss follows. The statistics should then include its target if they can.
            check_indices: Whether the kernels check the values of `topk_indices`.

        Returns:
            The heads' outputs, `[B, S, N, V]`, and their softmax statistics.
        """

    def softmax_stats(
        self, keys: Sequence[Tensor], topk_indices: Tensor | None, key_ranges: Tensor, *, check_indices: bool = True
    ) -> SoftmaxStats:
        """Compute only the softmax statistics of `attend`.

        Args:
            keys: The fetched tensors, each `[B, T, ...]`, in the order of `AttentionSteps.keys`.
            topk_indices: int32 `[B, S, 1, topk]`: rows of the fetched keys, with -1 for none. `None` means dense
                attention.
            key_ranges: int32 `[S, 2]`: the fetched rows `[start, end)` that each query sees.
            check_indices: Whether the kernels check the values of `topk_indices`.

        Returns:
            The statistics, without a target.
        """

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
        """Compute the KL divergence between the attention probabilities and the softmax of the index scores.

        Args:
            keys: The fetched tensors, each `[B, T, ...]`, in the order of `AttentionSteps.keys`.
            topk_indices: int32 `[B, S, 1, topk]`: rows of the fetched keys, with -1 for none. `None` means dense
                attention.
            key_ranges: int32 `[S, 2]`: the fetched rows `[start, end)` that each query sees.
            stats: The statistics that `attend` returned for the same arguments.
            index: The indexer's query, fetched key and head weights.
            check_indices: Whether the kernels check the values of `topk_indices`.

        Returns:
            A scalar: the sum over this rank's queries.
        """


def _return_target(with_target: bool | Literal["always"]) -> bool | Literal["auto"]:
    """Leave it to the kernels whether they return a wanted target, unless the loss cannot do without it."""
    return with_target == "always" or (with_target and "auto")


class GroupedQueries(NamedTuple):
    """The `Queries` of grouped-query attention. The keys are a key `[B, T, G, D]` and a value `[B, T, G, V]`."""

    query: Tensor
    """The query, `[B, S, N, D]`, after RoPE."""
    scale: float
    """The factor on the logits, usually `D ** -0.5`."""

    def attend(
        self,
        keys: Sequence[Tensor],
        topk_indices: Tensor | None,
        key_ranges: Tensor,
        with_target: bool | Literal["always"] = False,
        *,
        check_indices: bool = True,
    ) -> tuple[Tensor, SoftmaxStats]:
        """Run `sparse_attention`, or `dense_attention` if there are no indices."""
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
                return_target=_return_target(with_target),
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
        """Run `sparse_indexer_loss`, or `dense_indexer_loss` if there are no indices."""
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
    """The `Queries` of multi-head latent attention (MLA).

    The keys are a latent `[B, T, 1, C]` and a rope key `[B, T, 1, R]`, which all heads share.
    """

    query: Tensor
    """`[B, S, N, D]`: the part of the query without RoPE."""
    query_rope: Tensor
    """`[B, S, N, R]`: the part of the query with RoPE applied."""
    key_expansion: Tensor
    """`[C, N, D]`: the matrix that turns the latent into each head's key."""
    value_expansion: Tensor
    """`[C, N, V]`: the matrix that turns the latent into each head's value."""
    scale: float
    """The factor on the logits."""
    sinks: Tensor | None = None
    """`[N]`: each head's logit for one more key, which has no value. It is not scaled."""

    def attend(
        self,
        keys: Sequence[Tensor],
        topk_indices: Tensor | None,
        key_ranges: Tensor,
        with_target: bool | Literal["always"] = False,
        *,
        check_indices: bool = True,
    ) -> tuple[Tensor, SoftmaxStats]:
        """Run `latent_attention`, and merge any sinks into its softmax."""
        latent, key_rope = keys
        tensors = (self.query, latent, self.key_expansion, self.value_expansion, self.query_rope, key_rope)
        results = kernels.latent_attention(
            *tensors,
            scale=self.scale,
            topk_indices=topk_indices,
            key_ranges=key_ranges,
            return_lse=self.sinks is not None,
            # The kernel's target weights all heads equally, but a head must count less if its sink takes more of its
            # softmax.
            return_target=topk_indices is not None and self.sinks is None and _return_target(with_target),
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
        """Compute the statistics of the keys alone, without the sinks."""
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
        """Run `latent_indexer_loss`."""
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
