"""Attention as a custom operator: the schema, shapes and autograd wiring that all of them share.

They work on one `table` `[T, G, D + R (+ V)]`: the key, the rope key, and the value unless that is the key. It lives
only during a call; backward keeps the caller's own tensors, which other operators may share.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..backend import wide_dtype
from .registration import register

Triple = tuple[Tensor, Tensor, Tensor]


class Problem(NamedTuple):
    query: Tensor
    query_rope: Tensor
    table: Tensor
    values: slice
    """The table's columns that hold the value."""
    keys: Tensor
    """The indices, or the ranges."""
    scale: float

    @classmethod
    def of(
        cls,
        query: Tensor,
        query_rope: Tensor,
        key: Tensor,
        key_rope: Tensor,
        value: Tensor | None,
        keys: Tensor,
        scale: float,
    ) -> "Problem":
        table = torch.cat([key, key_rope] if value is None else [key, key_rope, value], 2)
        values = slice(0, key.shape[2]) if value is None else slice(table.shape[2] - value.shape[2], table.shape[2])
        return cls(query, query_rope, table, values, keys, scale)

    def blank_results(self) -> Triple:
        """Zeros for the output and the two statistics."""
        top = self.query.new_zeros(self.query.shape[:2], dtype=wide_dtype(self.query))
        return self.query.new_zeros(*top.shape, self.values.stop - self.values.start), top, top.clone()

    def blank_gradients(self) -> Triple:
        query, query_rope, table = (t.new_empty(t.shape) for t in self[:3])
        return query, query_rope, table


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    scale: float
    value_is_key: bool


_INPUTS = "Tensor query, Tensor query_rope, Tensor key, Tensor key_rope, Tensor? value, Tensor keys, float scale"
_OUTPUTS = "Tensor, Tensor, Tensor"


def register_attention(
    name: str, forward: Callable[[Problem], Triple], backward: Callable[..., Triple], *, keep_results: bool
) -> Callable[..., Triple]:
    """Make a differentiable custom operator.

    `backward` takes the problem, the output's gradient and, if `keep_results`, forward's results. It returns the
    gradients of the query, the rope query and the table.
    """

    forward_op = register(
        name,
        f"({_INPUTS}) -> ({_OUTPUTS})",
        lambda *inputs: forward(Problem.of(*inputs)),
        lambda *inputs: Problem.of(*inputs).blank_results(),
    )
    backward_op = register(
        f"{name}_backward",
        f"({_INPUTS}, Tensor[] given) -> ({_OUTPUTS})",
        lambda *inputs: backward(Problem.of(*inputs[:-1]), *inputs[-1]),
        lambda *inputs: Problem.of(*inputs[:-1]).blank_gradients(),
    )

    def save(ctx: _Context, inputs: tuple[Any, ...], output: Triple) -> None:
        query, query_rope, key, key_rope, value, keys, ctx.scale = inputs
        # The same is saved either way: a recomputation may be handed two tensors where forward had one.
        ctx.value_is_key = value is None
        tensors = (query, query_rope, key, key_rope, key if value is None else value, keys)
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*tensors, *(output if keep_results else ()))

    def differentiate(ctx: _Context, d_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        query, query_rope, key, key_rope, value, keys, *results = ctx.saved_tensors
        inputs = (query, query_rope, key, key_rope, None if ctx.value_is_key else value, keys, ctx.scale)
        d_query, d_query_rope, d_table = backward_op(*inputs, [d_output, *results])
        d_key, d_key_rope, d_value = d_table.tensor_split([key.shape[2], key.shape[2] + key_rope.shape[2]], 2)
        return d_query, d_query_rope, d_key, d_key_rope, None if ctx.value_is_key else d_value, None, None

    forward_op.register_autograd(differentiate, setup_context=save)
    return forward_op
