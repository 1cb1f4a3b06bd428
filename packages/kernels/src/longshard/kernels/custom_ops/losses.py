"""Register an indexer loss as a custom operator.

A loss is a scalar, so its gradients are known up to a factor while each tile is still in memory. Forward computes them,
and backward only scales them. So attention's probabilities are not recomputed, and none of attention's inputs is saved.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..backend import AttentionInputs, IndexerInputs, SoftmaxStats, Teacher
from ..problems import LossProblem, LossResults
from .registration import register


def loss_problem(
    attention: AttentionInputs,
    teacher: Teacher,
    indexer: IndexerInputs,
    *,
    ranges: Tensor | None = None,
    indices: Tensor | None = None,
    index_stats: SoftmaxStats | None = None,
    expansion: Tensor | None = None,
) -> LossProblem:
    """Bring a backend's arguments into the form that a loss kernel takes."""
    return LossProblem(
        index_query=indexer.query,
        index_key=indexer.key,
        weights=indexer.weights,
        with_gradients=torch.is_grad_enabled() and any(tensor.requires_grad for tensor in indexer),
        query=attention.query,
        query_rope=attention.query_rope,
        kv=torch.cat([attention.key, attention.key_rope], 2) if teacher.target is None else attention.key[..., :0],
        scale=attention.scale,
        ranges=ranges,
        indices=indices,
        row_max=teacher.stats.max,
        row_sum=teacher.stats.sum,
        index_max=None if index_stats is None else index_stats.max,
        index_sum=None if index_stats is None else index_stats.sum,
        expansion=expansion,
        head_weights=teacher.head_weights,
        target=teacher.target,
    )


def register_loss(name: str, kernel: Callable[[LossProblem], LossResults]) -> Callable[[LossProblem], Tensor]:
    """Make a differentiable custom operator that returns the loss."""

    def compute(problem: LossProblem) -> LossResults:
        return kernel(problem)

    operator = register(name, compute, LossProblem.allocate_results)
    differentiate_loss(operator)
    return lambda problem: operator(*problem)[0]


def differentiate_loss(operator: Any) -> None:
    """Give a backward to an operator that returns a loss, and then the gradients of its first inputs."""
    operator.register_autograd(_scale, setup_context=_save)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]


def _save(ctx: _Context, inputs: tuple[object, ...], output: tuple[Tensor, ...]) -> None:
    _loss, *gradients = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*gradients)
    ctx.save_for_backward(*gradients)


def _scale(ctx: _Context, d_loss: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # create_graph=True
        raise NotImplementedError('The indexer losses have second derivatives only with backend="reference".')
    gradients = [None if d_loss is None else d_loss * gradient for gradient in ctx.saved_tensors]
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
