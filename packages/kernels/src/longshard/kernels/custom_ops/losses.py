"""Register an indexer loss as a custom operator.

A loss is a scalar, so its gradients are known up to a factor while each tile is still in memory. Forward computes them,
and backward only scales them. So attention's probabilities are not recomputed, and none of attention's inputs is saved.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..backend import AttentionInputs, IndexerInputs, SoftmaxStats, Teacher, accumulation_dtype
from ..ranges import KeyBlock
from .registration import register

LossResults = tuple[Tensor, Tensor, Tensor, Tensor]
"""The loss, and the gradients of the index query, the index key and the weights. Unwanted gradients have no rows."""


class LossProblem(NamedTuple):
    """The inputs of one call of a loss kernel. It is sparse if it has `indices`."""

    index_query: Tensor
    index_key: Tensor
    weights: Tensor
    with_gradients: bool
    query: Tensor
    query_rope: Tensor
    kv: Tensor
    """The key and the rope key, side by side."""
    scale: float
    ranges: Tensor | None
    indices: Tensor | None
    row_max: Tensor
    row_sum: Tensor
    index_max: Tensor | None
    index_sum: Tensor | None
    expansion: Tensor | None
    """The key expansion, if `kv` holds a latent."""
    head_weights: Tensor | None = None
    """`[S, N]`: each head's share of the target, in place of 1 / N. Each row sums to 1."""
    target: Tensor | None = None
    """`[S, topk]`, from sparse attention. With it, none of attention's inputs is read, and `kv` has width 0."""

    def of_queries(self, rows: slice) -> "LossProblem":
        """Return the problem for some of the queries, without the expansion."""
        whole = ("index_key", "kv", "expansion")
        tensors = {name: t for name, t in self._asdict().items() if isinstance(t, Tensor) and name not in whole}
        parts: dict[str, Any] = {name: tensor[rows] for name, tensor in tensors.items()}
        return self._replace(**parts, expansion=None)

    def allocate_results(self) -> LossResults:
        """Allocate the loss and its gradients, filled with zeros."""
        # They stay in fp32 until backward has scaled them. In fp16, small gradients would vanish before loss scaling.
        loss = self.index_query.new_zeros((), dtype=accumulation_dtype(self.index_query))
        d_query, d_key, d_weights = (
            loss.new_zeros(t.shape[0] if self.with_gradients else 0, *t.shape[1:]) for t in self[:3]
        )
        return loss, d_query, d_key, d_weights


_SCHEMA = (
    "(Tensor index_query, Tensor index_key, Tensor weights, bool with_gradients, Tensor query, Tensor query_rope, "
    "Tensor kv, float scale, Tensor? ranges, Tensor? indices, Tensor row_max, Tensor row_sum, Tensor? index_max, "
    "Tensor? index_sum, Tensor? expansion, Tensor? head_weights, Tensor? target) -> (Tensor, Tensor, Tensor, Tensor)"
)


def register_loss(name: str, compute: Callable[[LossProblem], LossResults]) -> Callable[..., LossResults]:
    """Make a differentiable custom operator that takes the fields of a `LossProblem`."""
    operator = register(
        name,
        _SCHEMA,
        lambda *inputs: compute(LossProblem(*inputs)),
        lambda *inputs: LossProblem(*inputs).allocate_results(),
    )
    operator.register_autograd(_scale, setup_context=_save)
    return operator


def call_loss(
    operator: Callable[..., LossResults],
    attention: AttentionInputs,
    indexer: IndexerInputs,
    teacher: Teacher,
    ranges: Tensor | None,
    indices: Tensor | None,
    index_stats: SoftmaxStats | None = None,
    expansion: Tensor | None = None,
) -> Tensor:
    """Call an operator from `register_loss` on a backend's arguments, and return the loss."""
    query, key, query_rope, key_rope, scale = attention
    with_gradients = torch.is_grad_enabled() and any(t.requires_grad for t in indexer)
    kv = torch.cat([key, key_rope], 2) if teacher.target is None else key[..., :0]
    rest = (*teacher.stats, *(index_stats or (None, None)), expansion, teacher.head_weights, teacher.target)
    return operator(*indexer, with_gradients, query, query_rope, kv, scale, ranges, indices, *rest)[0]


def sum_over_blocks(
    problem: LossProblem, blocks: Iterable[KeyBlock], compute: Callable[[LossProblem], LossResults]
) -> LossResults:
    """Compute a dense loss one block of keys at a time. With both softmaxes' statistics, the blocks are independent."""
    loss, d_query, d_key, d_weights = problem.allocate_results()
    for keys, rows, ranges in blocks:
        piece = problem.of_queries(rows)._replace(kv=problem.kv[keys], index_key=problem.index_key[keys], ranges=ranges)
        part, d_part, d_key[keys], d_part_weights = compute(piece)
        loss += part
        d_query[rows].add_(d_part)
        d_weights[rows].add_(d_part_weights)
        del d_part  # before the next block's is allocated
    return loss, d_query, d_key, d_weights


def divergence(target: Tensor, log_predicted: Tensor) -> Tensor:
    """Compute `KL(target || predicted)` over the last dimension. `log_predicted` must be finite everywhere."""
    log_target = target.clamp_min(torch.finfo(target.dtype).tiny).log_()
    return log_target.sub_(log_predicted).mul_(target).sum(-1)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]


def _save(ctx: _Context, inputs: tuple[object, ...], output: LossResults) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])


def _scale(ctx: _Context, d_loss: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # create_graph=True
        raise NotImplementedError('The indexer losses have second derivatives only with backend="reference".')
    gradients = [None if d_loss is None else d_loss * gradient for gradient in ctx.saved_tensors]
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
