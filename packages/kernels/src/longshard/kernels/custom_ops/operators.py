"""A `Backend` from plain functions."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ..backend import Attention, AttentionOutputs, Expansions, Indexer, Stats, Teacher
from ..latent import absorbed, expanded
from ..latent.problem import Form, Kernels
from ..short_documents import routed
from .attention import Attended, Passes, PassesFor, register_attention
from .latent import register_latent
from .losses import call_loss, register_loss
from .selection import Select, SoftmaxStats, register_selection, register_stats


class CustomOperators:
    def __init__(
        self,
        prefix: str,
        select: Select,
        softmax_stats: SoftmaxStats,
        sparse: Kernels,
        dense: Kernels,
        masked: PassesFor | None = None,
    ) -> None:
        """`masked` is sparse attention on dense kernels, if the backend has it: see `short_documents.py`."""
        self.masks = masked is not None
        self._needs_ranges = sparse.needs_ranges
        either = masked and partial(routed, Passes(sparse.forward, sparse.backward), masked)
        self._select = register_selection(f"{prefix}lightning_indexer", select)
        self._index_stats = register_stats(f"{prefix}indexer_softmax_stats", softmax_stats)
        self._attend, self._loss, self._latent, self._latent_loss = {}, {}, {}, {}
        for name, kernels in (("sparse", sparse), ("dense", dense)):
            self._attend[name] = register_attention(
                f"{prefix}{name}_attention", kernels.forward, kernels.backward, sparse=name == "sparse", routed=either
            )
            self._loss[name] = register_loss(f"{prefix}{name}_indexer_loss", kernels.loss)
        forms: dict[Form, Kernels] = {"sparse": sparse, "dense": dense, "expanded": dense}
        for form, kernels in forms.items():
            self._latent[form] = register_latent(f"{prefix}{form}_latent_attention", kernels, form, masked)
            loss = partial(expanded.loss if form == "expanded" else absorbed.loss, kernels)
            self._latent_loss[form] = register_loss(f"{prefix}{form}_latent_indexer_loss", loss)

    def lightning_indexer(self, indexer: Indexer, ranges: Tensor, topk: int) -> Tensor:
        return self._select(*indexer, ranges, topk)

    def sparse_attention(
        self, attention: Attention, value: Tensor, indices: Tensor, ranges: Tensor | None, with_target: bool
    ) -> AttentionOutputs:
        beside = ranges if self.masks or self._needs_ranges else None
        return _attend(self._attend["sparse"], attention, value, indices, with_target, beside)

    def sparse_indexer_loss(
        self, attention: Attention, teacher: Teacher, indexer: Indexer, indices: Tensor, ranges: Tensor | None
    ) -> Tensor:
        beside = ranges if self._needs_ranges else None
        return call_loss(self._loss["sparse"], attention, indexer, teacher, beside, indices)

    def dense_attention(self, attention: Attention, value: Tensor, ranges: Tensor) -> AttentionOutputs:
        return _attend(self._attend["dense"], attention, value, ranges, False, None)

    def indexer_softmax_stats(self, indexer: Indexer, ranges: Tensor) -> Stats:
        return Stats(*self._index_stats(*indexer, ranges))

    def dense_indexer_loss(
        self, attention: Attention, teacher: Teacher, indexer: Indexer, index_stats: Stats, ranges: Tensor
    ) -> Tensor:
        return call_loss(self._loss["dense"], attention, indexer, teacher, ranges, None, index_stats)

    def latent_attention(
        self,
        attention: Attention,
        expansions: Expansions,
        indices: Tensor | None,
        ranges: Tensor | None,
        with_target: bool,
    ) -> AttentionOutputs:
        query, latent, query_rope, key_rope, scale = attention
        tensors = (query, query_rope, latent, key_rope, expansions.key, expansions.value)
        operator = self._latent[_form(expansions, indices)]
        keys, beside = (
            (ranges, None) if indices is None else (indices, ranges if self.masks or self._needs_ranges else None)
        )
        output, *kept = operator(*tensors, keys, scale, with_target, beside)
        return _outputs(Attended(*kept)._replace(output=output), with_target)

    def latent_indexer_loss(
        self,
        attention: Attention,
        expansions: Expansions,
        teacher: Teacher,
        indexer: Indexer,
        indices: Tensor | None,
        ranges: Tensor | None,
    ) -> Tensor:
        if teacher.target is not None:  # nothing has to be absorbed
            return call_loss(self._loss["sparse"], attention, indexer, teacher, None, indices)
        operator = self._latent_loss[_form(expansions, indices)]
        if indices is not None:
            beside = ranges if self._needs_ranges else None
            return call_loss(operator, attention, indexer, teacher, beside, indices, expansion=expansions.key)
        index_stats = Stats(*self._index_stats(*(tensor.detach() for tensor in indexer), ranges))
        return call_loss(operator, attention, indexer, teacher, ranges, None, index_stats, expansions.key)


def _form(expansions: Expansions, indices: Tensor | None) -> Form:
    return "sparse" if indices is not None else "expanded" if expansions.applied else "dense"


def _attend(
    operator: Callable[..., tuple[Tensor, ...]],
    attention: Attention,
    value: Tensor,
    keys: Tensor,
    with_target: bool,
    ranges: Tensor | None,
) -> AttentionOutputs:
    query, key, query_rope, key_rope, scale = attention
    tensors = (query, query_rope, key, key_rope, None if value is key else value)
    results = operator(*tensors, keys, scale, with_target, ranges)
    return _outputs(Attended(*results), with_target)


def _outputs(results: Attended, with_target: bool) -> AttentionOutputs:
    return AttentionOutputs(
        results.output, Stats(results.row_max, results.row_sum), results.target if with_target else None
    )
