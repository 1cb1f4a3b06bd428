"""Complete a user's backend, which may have only some of the six operators and has no latent ones."""

from typing import Any, cast

import torch
from torch import Tensor

from . import tiled
from .backend import AttentionInputs, AttentionOutputs, Backend, CallKind, Expansions, IndexerInputs, Teacher

_OPERATOR_NAMES = (
    "lightning_indexer",
    "sparse_attention",
    "sparse_indexer_loss",
    "dense_attention",
    "indexer_softmax_stats",
    "dense_indexer_loss",
)


class RegisteredBackend:
    """A `DeviceBackend` around the object that was passed to `register_backend`."""

    def __init__(self, backend: Any) -> None:
        if isinstance(backend, type):
            raise ValueError(f"Pass an instance of {backend.__name__}, not the class.")
        self._backend = backend
        self._names = [name for name in _OPERATOR_NAMES if hasattr(backend, name)]
        if not self._names:
            raise ValueError(f"A backend needs at least one of these functions: {', '.join(_OPERATOR_NAMES)}.")
        self.OPERATORS = cast(Backend, _WithLatentOperators(backend, self._names))

    def unsupported_reason(self, kind: CallKind) -> str | None:
        """Refuse the operators that the backend lacks, and ask the backend about the others."""
        if kind.operator not in self._names:
            return f"it has no {kind.operator}"
        return self._backend.unsupported_reason(kind) if hasattr(self._backend, "unsupported_reason") else None

    def unsupported_keys_reason(self, kind: CallKind, ranges: Tensor | None, indices: Tensor | None) -> None:
        """Accept any key ranges and indices."""


class _WithLatentOperators:
    """A backend's operators, and latent ones that call them in the form that the call's `CallKind` describes."""

    def __init__(self, backend: Backend, names: list[str]) -> None:
        self._backend = backend
        for name in names:
            setattr(self, name, getattr(backend, name))

    def latent_attention(
        self,
        attention: AttentionInputs,
        expansions: Expansions,
        indices: Tensor | None,
        ranges: Tensor | None,
        with_target: bool,
    ) -> AttentionOutputs:
        value = expansions.expand_values(attention.key) if expansions.should_expand else attention.key
        attention = _without_expansions(attention, expansions)
        if indices is None:
            output, stats, target = self._backend.dense_attention(attention, value, cast(Tensor, ranges))
        else:
            output, stats, target = self._backend.sparse_attention(attention, value, indices, ranges, with_target)
        if not expansions.should_expand:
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
        attention = _without_expansions(attention, expansions)
        if indices is not None:
            return self._backend.sparse_indexer_loss(attention, teacher, indexer, indices, ranges)
        assert ranges is not None
        # The backend has been chosen, and checked, only for the loss.
        with torch.no_grad():
            index_stats = tiled.OPERATORS.indexer_softmax_stats(indexer, ranges)
        return self._backend.dense_indexer_loss(attention, teacher, indexer, index_stats, ranges)


def _without_expansions(attention: AttentionInputs, expansions: Expansions) -> AttentionInputs:
    """Apply the key expansion to the latent, or absorb it into the query."""
    if expansions.should_expand:
        return expansions.expand_keys(attention)
    return attention._replace(query=torch.einsum("snd,cnd->snc", attention.query, expansions.key))
