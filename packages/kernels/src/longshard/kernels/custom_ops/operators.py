"""Assemble a `Backend` from a backend's plain kernel functions."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ..backend import AttentionInputs, AttentionOutputs, Expansions, IndexerInputs, SoftmaxStats, Teacher
from ..latent import absorbed, expanded
from ..latent.problem import Form, Kernels
from ..short_documents import routed
from .attention import ForwardResults, Passes, PassesFor, register_attention
from .latent import register_latent
from .losses import call_loss, register_loss
from .selection import ComputeStats, Select, register_selection, register_stats


class DenseAttentionOperators:
    """The part of a `Backend` that runs dense attention, also on a latent, as `torch.library` custom operators.

    Args:
        prefix: The start of the operators' names, which must differ between backends.
        dense: The kernels of dense attention.
    """

    masks = False
    """Whether sparse attention runs short documents on the dense kernels, under a mask."""
    _needs_ranges = False

    def __init__(self, prefix: str, dense: Passes) -> None:
        self._attend = {"dense": register_attention(f"{prefix}dense_attention", *dense, sparse=False)}
        forms: list[Form] = ["dense", "expanded"]
        self._latent = {form: register_latent(f"{prefix}{form}_latent_attention", dense, form) for form in forms}

    def dense_attention(self, attention: AttentionInputs, value: Tensor, ranges: Tensor) -> AttentionOutputs:
        """Attend with the dense kernels."""
        return _attend(self._attend["dense"], attention, value, ranges, False, None)

    def latent_attention(
        self,
        attention: AttentionInputs,
        expansions: Expansions,
        indices: Tensor | None,
        ranges: Tensor | None,
        with_target: bool,
    ) -> AttentionOutputs:
        """Attend in the absorbed or the expanded form, one piece at a time."""
        query, latent, query_rope, key_rope, scale = attention
        tensors = (query, query_rope, latent, key_rope, expansions.key, expansions.value)
        operator = self._latent[_form(expansions, indices)]
        keys, kernel_ranges = (
            (ranges, None) if indices is None else (indices, ranges if self.masks or self._needs_ranges else None)
        )
        output, *saved = operator(*tensors, keys, scale, with_target, kernel_ranges)
        return _outputs(ForwardResults(*saved)._replace(output=output), with_target)


class CustomOperators(DenseAttentionOperators):
    """A `Backend` whose operators are `torch.library` custom operators.

    Args:
        prefix: The start of the operators' names, which must differ between backends.
        select: The indexer's top-k kernel.
        softmax_stats: The kernel of the indexer's softmax statistics.
        sparse: The kernels of sparse attention and its loss.
        dense: The kernels of dense attention and its loss.
        masked: Sparse attention on the dense kernels, if the backend has that. See `short_documents.py`.
    """

    def __init__(
        self,
        prefix: str,
        select: Select,
        softmax_stats: ComputeStats,
        sparse: Kernels,
        dense: Kernels,
        masked: PassesFor | None = None,
    ) -> None:
        super().__init__(prefix, dense.passes)
        self.masks, self._needs_ranges = masked is not None, sparse.needs_ranges
        self._select = register_selection(f"{prefix}lightning_indexer", select)
        self._index_stats = register_stats(f"{prefix}indexer_softmax_stats", softmax_stats)
        self._attend["sparse"] = register_attention(
            f"{prefix}sparse_attention",
            *sparse.passes,
            sparse=True,
            routed=masked and partial(routed, sparse.passes, masked),
        )
        self._latent["sparse"] = register_latent(
            f"{prefix}sparse_latent_attention", sparse.passes, "sparse", masked, keeps_output=sparse.keeps_output
        )
        self._loss = {
            name: register_loss(f"{prefix}{name}_indexer_loss", kernels.loss)
            for name, kernels in (("sparse", sparse), ("dense", dense))
        }
        latent_losses = {
            "sparse": partial(absorbed.loss, sparse),
            "dense": partial(absorbed.loss, dense),
            "expanded": partial(expanded.loss, dense),
        }
        self._latent_loss = {
            form: register_loss(f"{prefix}{form}_latent_indexer_loss", loss) for form, loss in latent_losses.items()
        }

    def lightning_indexer(self, indexer: IndexerInputs, ranges: Tensor, topk: int) -> Tensor:
        """Select the top-k keys with the `select` kernel."""
        return self._select(*indexer, ranges, topk)

    def sparse_attention(
        self, attention: AttentionInputs, value: Tensor, indices: Tensor, ranges: Tensor | None, with_target: bool
    ) -> AttentionOutputs:
        """Attend with the sparse kernels, or with the masked ones where those are cheaper."""
        kernel_ranges = ranges if self.masks or self._needs_ranges else None
        return _attend(self._attend["sparse"], attention, value, indices, with_target, kernel_ranges)

    def sparse_indexer_loss(
        self,
        attention: AttentionInputs,
        teacher: Teacher,
        indexer: IndexerInputs,
        indices: Tensor,
        ranges: Tensor | None,
    ) -> Tensor:
        """Compute the sparse loss, and its gradients in the same pass."""
        kernel_ranges = ranges if self._needs_ranges else None
        return call_loss(self._loss["sparse"], attention, indexer, teacher, kernel_ranges, indices)

    def indexer_softmax_stats(self, indexer: IndexerInputs, ranges: Tensor) -> SoftmaxStats:
        """Compute the indexer's statistics with the `softmax_stats` kernel."""
        return SoftmaxStats(*self._index_stats(*indexer, ranges))

    def dense_indexer_loss(
        self,
        attention: AttentionInputs,
        teacher: Teacher,
        indexer: IndexerInputs,
        index_stats: SoftmaxStats,
        ranges: Tensor,
    ) -> Tensor:
        """Compute the dense loss, and its gradients in the same pass."""
        return call_loss(self._loss["dense"], attention, indexer, teacher, ranges, None, index_stats)

    def latent_indexer_loss(
        self,
        attention: AttentionInputs,
        expansions: Expansions,
        teacher: Teacher,
        indexer: IndexerInputs,
        indices: Tensor | None,
        ranges: Tensor | None,
    ) -> Tensor:
        """Compute the loss in the absorbed or the expanded form, one piece at a time."""
        if teacher.target is not None:  # nothing has to be absorbed
            return call_loss(self._loss["sparse"], attention, indexer, teacher, None, indices)
        operator = self._latent_loss[_form(expansions, indices)]
        if indices is not None:
            kernel_ranges = ranges if self._needs_ranges else None
            return call_loss(operator, attention, indexer, teacher, kernel_ranges, indices, expansion=expansions.key)
        index_stats = SoftmaxStats(*self._index_stats(*(tensor.detach() for tensor in indexer), ranges))
        return call_loss(operator, attention, indexer, teacher, ranges, None, index_stats, expansions.key)


def _form(expansions: Expansions, indices: Tensor | None) -> Form:
    return "sparse" if indices is not None else "expanded" if expansions.should_expand else "dense"


def _attend(
    operator: Callable[..., tuple[Tensor, ...]],
    attention: AttentionInputs,
    value: Tensor,
    keys: Tensor,
    with_target: bool,
    ranges: Tensor | None,
) -> AttentionOutputs:
    query, key, query_rope, key_rope, scale = attention
    tensors = (query, query_rope, key, key_rope, None if value is key else value)
    results = operator(*tensors, keys, scale, with_target, ranges)
    return _outputs(ForwardResults(*results), with_target)


def _outputs(results: ForwardResults, with_target: bool) -> AttentionOutputs:
    return AttentionOutputs(
        results.output, SoftmaxStats(results.row_max, results.row_sum), results.target if with_target else None
    )
