"""What the sparse and the dense attention operator share: their signature, shapes and autograd wiring.

Both read one `table` `[T, G, D + R (+ V)]`: key, rope key, and the value unless that is the key. `keys` holds the
indices or the ranges, and the value lies in the columns `[value_start, value_start + value_width)`.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..backend import wide_dtype

Triple = tuple[Tensor, Tensor, Tensor]


def blank_results(
    query: Tensor, query_rope: Tensor, table: Tensor, keys: Tensor, value_start: int, value_width: int, scale: float
) -> Triple:
    """Zeros for the output and the two statistics."""
    top = query.new_zeros(query.shape[:2], dtype=wide_dtype(query))
    return query.new_zeros(*query.shape[:2], value_width), top, top.clone()


def _gradient_shapes(d_output: Tensor, query: Tensor, query_rope: Tensor, table: Tensor, *_: object) -> Triple:
    return query.new_empty(query.shape), query_rope.new_empty(query_rope.shape), table.new_empty(table.shape)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    options: tuple[int, int, float]


def register(
    name: str, forward: Callable[..., Triple], backward: Callable[..., Triple], *, keep_results: bool
) -> Callable[..., Triple]:
    """Make a differentiable custom operator. `backward` gets forward's results too if `keep_results`."""
    forward_op = torch.library.custom_op(f"longshard::{name}", forward, mutates_args=())
    backward_op = torch.library.custom_op(f"longshard::{name}_backward", backward, mutates_args=())
    forward_op.register_fake(blank_results)
    backward_op.register_fake(_gradient_shapes)

    def save(ctx: _Context, inputs: tuple[Tensor, Tensor, Tensor, Tensor, int, int, float], output: Triple) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*inputs[:4], *(output if keep_results else ()))
        ctx.options = inputs[4:]

    def differentiate(ctx: _Context, d_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *backward_op(d_output, *ctx.saved_tensors, *ctx.options), None, None, None, None

    forward_op.register_autograd(differentiate, setup_context=save)
    return forward_op
