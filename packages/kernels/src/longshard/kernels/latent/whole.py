"""The latent operators of a backend that has differentiable operators instead of kernels: the reference, or a user's.

These hold all the absorbed queries or expanded keys at once. Pieces would need a backward that recomputes forward, and
a dense loss that accepts the statistics of keys that it does not see. `Backend` promises neither.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from ..backend import (
    OPERATOR_NAMES,
    AttentionInputs,
    AttentionOutputs,
    Expansions,
    IndexerInputs,
    SoftmaxStats,
    Teacher,
)


class WithLatentOperators:
    """A backend's own operators, and the two latent ones, which call those.

    Args:
        backend: An object with any of the other operators.
        index_stats: What computes the statistics that the dense loss takes, or `None` if it does not read them.
        always_expands: Whether to expand even where absorbing is cheaper. Otherwise the form is the one that the
            call's `CallKind` describes.
    """

    def __init__(
        self,
        backend: Any,
        *,
        index_stats: Callable[[IndexerInputs, Tensor], SoftmaxStats] | None = None,
        always_expands: bool = False,
    ) -> None:
        self._backend, self._index_stats, self._always_expands = backend, index_stats, always_expands
        for name in OPERATOR_NAMES:
            setattr(self, name, getattr(backend, name, None))

    def latent_attention(
        self,
        attention: AttentionInputs,
        expansions: Expansions,
        indices: Tensor | None,
        ranges: Tensor | None,
        with_target: bool,
    ) -> AttentionOutputs:
        """Attend to the expanded keys and values, or to the latent itself and then expand the output."""
        expands = self._always_expands or expansions.should_expand
        value = expansions.expand_values(attention.key) if expands else attention.key
        attention = self._without_expansions(attention, expansions)
        if indices is None:
            output, stats, target = self._backend.dense_attention(attention, value, ranges)
        else:
            output, stats, target = self._backend.sparse_attention(attention, value, indices, ranges, with_target)
        if not expands:
            output = torch.einsum("snc,cnv->snv", output, expansions.value)
        return AttentionOutputs(output, stats, target)

    def latent_indexer_loss(
        self,
        attention: AttentionInputs,
        expansions: Expansions,
        teacher: Teacher,
        indexer: IndexerInputs,
        indices: Tensor | None,
        ranges: Tensor | None,
    ) -> Tensor:
        """Compute the loss on the expanded keys, or on the absorbed queries."""
        attention = self._without_expansions(attention, expansions)
        if indices is None:
            assert ranges is not None
            index_stats = self._index_stats(indexer, ranges) if self._index_stats else None
            loss = self._backend.dense_indexer_loss(attention, teacher, indexer, index_stats, ranges)
        else:
            loss = self._backend.sparse_indexer_loss(attention, teacher, indexer, indices, ranges)
        return cast(Tensor, loss)

    def _without_expansions(self, attention: AttentionInputs, expansions: Expansions) -> AttentionInputs:
        """Apply the key expansion to the latent, or absorb it into the query."""
        if self._always_expands or expansions.should_expand:
            return expansions.expand_keys(attention)
        return attention._replace(query=torch.einsum("snd,cnd->snc", attention.query, expansions.key))
