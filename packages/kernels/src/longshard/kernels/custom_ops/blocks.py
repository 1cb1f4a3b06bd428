"""Register the three block operators as custom operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..backend import BlockBudget, BlockIndexerInputs
from ..block_problems import (
    BlockGradients,
    BlockKernels,
    BlockLossProblem,
    BlockLossResults,
    BlockProblem,
    warm_up_loss,
)
from ..problems import ForwardResults
from .losses import differentiate_loss
from .registration import register
from .replay import replayable


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    scale: float
    block_size: int


def register_block_selection(
    name: str, kernels: BlockKernels
) -> Callable[[BlockIndexerInputs, Tensor, BlockBudget], Tensor]:
    """Make a custom operator that returns the indices `[S, G, K]`."""

    def allocate(indexer: BlockIndexerInputs, ranges: Tensor, budget: BlockBudget) -> Tensor:
        return indexer.query.new_full((*indexer.query.shape[:2], budget.blocks), -1, dtype=torch.int32)

    def compute(indexer: BlockIndexerInputs, ranges: Tensor, budget: BlockBudget) -> Tensor:
        indices = allocate(indexer, ranges, budget)
        kernels.select(indexer, ranges, budget, indices)
        return indices

    operator = register(name, compute, allocate)
    return lambda indexer, ranges, budget: operator(*indexer, ranges, *budget)


def register_block_attention(name: str, kernels: BlockKernels) -> Callable[[BlockProblem], ForwardResults]:
    """Make a differentiable custom operator of attention's two passes."""

    @replayable
    def forward(problem: BlockProblem) -> ForwardResults:
        return kernels.forward(problem)

    def backward(problem: BlockProblem, d_output: Tensor, results: ForwardResults) -> BlockGradients:
        return kernels.backward(problem, d_output, results)

    forward_op = register(name, forward, BlockProblem.allocate_results)
    backward_op = register(f"{name}_backward", backward, lambda problem, *_: problem.allocate_gradients())

    def setup(ctx: _Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *tensors, ctx.scale, ctx.block_size = inputs
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*tensors, *output)

    def differentiate(ctx: _Context, d_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if d_output is None:
            return (None,) * len(BlockProblem._fields)
        query, key, value, indices, ranges, *results = ctx.saved_tensors
        problem = BlockProblem(query, key, value, indices, ranges, ctx.scale, ctx.block_size)
        return *backward_op(*problem, d_output, *results), None, None, None, None

    forward_op.register_autograd(differentiate, setup_context=setup)
    return lambda problem: ForwardResults(*forward_op(*problem))


def register_block_loss(name: str, kernels: BlockKernels) -> Callable[[BlockLossProblem], Tensor]:
    """Make a differentiable custom operator that returns the loss, averaged over the key heads."""

    def compute(problem: BlockLossProblem) -> BlockLossResults:
        return warm_up_loss(kernels, problem) if problem.indices is None else kernels.loss(problem)

    operator = register(name, compute, BlockLossProblem.allocate_results)
    differentiate_loss(operator)
    return lambda problem: operator(*problem)[0] / problem.key.shape[1]
