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
from .replay import replayable

Triple = tuple[Tensor, Tensor, Tensor]


class Attended(NamedTuple):
    """Forward's results."""

    output: Tensor  # [S, N, V]
    row_max: Tensor  # [S, N]
    row_sum: Tensor  # [S, N]
    residual: Tensor
    """What rounding took from a dense output in half precision. In other calls it has no width.

    Backward subtracts `d_output . output` from numbers that are close to it where the values share a mean. From the
    rounded output alone, the query's gradient could be a quarter wrong. Sparse kernels use the probabilities instead.
    """
    target: Tensor
    """`[S, topk]`: each slot's probability, averaged over all heads; 0 if unused. It has no width unless asked for."""

    def of_queries(self, rows: slice) -> "Attended":
        return Attended(*(tensor[rows] for tensor in self))

    def store(self, rows: slice, exact: Tensor) -> None:
        """Write these queries' output and residual."""
        self.output[rows] = exact
        if self.residual.shape[2]:
            self.residual[rows] = exact - self.output[rows]

    def exact(self, rows: slice) -> Tensor:
        """These queries' output before it was rounded."""
        output = self.output[rows].to(self.row_max.dtype)
        return output + self.residual[rows] if self.residual.shape[2] else output


def blank_attended(query: Tensor, value_width: int, *, sparse: bool, target_width: int = 0) -> Attended:
    """Uninitialised results for a query `[S, N, _]`."""
    row_max = query.new_empty(query.shape[:2], dtype=wide_dtype(query))
    residual = query.new_empty(*row_max.shape, 0 if sparse or query.itemsize > 2 else value_width)
    output, target = query.new_empty(*row_max.shape, value_width), row_max.new_empty(len(query), target_width)
    return Attended(output, row_max, torch.empty_like(row_max), residual, target)


class Problem(NamedTuple):
    query: Tensor
    query_rope: Tensor
    table: Tensor
    values: slice
    """The table's columns that hold the value."""
    keys: Tensor
    """The indices, or the ranges."""
    scale: float
    with_target: bool = False
    """Whether a sparse forward fills `Attended.target`."""
    ranges: Tensor | None = None
    """Beside the indices, if the backend asked for them."""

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
        with_target: bool = False,
        ranges: Tensor | None = None,
    ) -> "Problem":
        table = torch.cat([key, key_rope] if value is None else [key, key_rope, value], 2)
        values = slice(0, key.shape[2]) if value is None else slice(table.shape[2] - value.shape[2], table.shape[2])
        return cls(query, query_rope, table, values, keys, scale, with_target, ranges)

    def blank_results(self, *, sparse: bool) -> Attended:
        target_width = self.keys.shape[1] if self.with_target else 0
        return blank_attended(
            self.query, self.values.stop - self.values.start, sparse=sparse, target_width=target_width
        )

    def blank_gradients(self) -> Triple:
        query, query_rope, table = (t.new_empty(t.shape) for t in self[:3])
        return query, query_rope, table


Forward = Callable[[Problem], Attended]
Backward = Callable[[Problem, Tensor, Tensor | None, Attended], Triple]
"""From `d_output`, `d_lse` and forward's results, to the gradients of the query, the rope query and the table.

`d_lse` `[S, N]` is the gradient of the log-sum-exp, if it has one: `d_logits = P * (dP - delta + d_lse)`.

A sparse backward never reads the output. If that has any width, it is a buffer to compute the output into again,
unless the backend's `Kernels` say `keeps_output`.
"""


class Passes(NamedTuple):
    forward: Forward
    backward: Backward


PassesFor = Callable[[Tensor], Passes]
"""From key ranges, to the passes of a sparse problem whose indices lie within them."""


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    scale: float
    value_is_key: bool


_INPUTS = "Tensor query, Tensor query_rope, Tensor key, Tensor key_rope, Tensor? value, Tensor keys, float scale"


def kept_for_backward(results: Attended, *, sparse: bool) -> Attended:
    """Only a dense backward reads the output, and none the target."""
    if not sparse:
        return results
    return results._replace(output=torch.empty_like(results.residual), target=torch.empty_like(results.target[:, :0]))


def incoming_gradients(
    d_output: Tensor | None, d_sum: Tensor | None, query: Tensor, value_width: int, row_sum: Tensor
) -> tuple[Tensor, Tensor | None]:
    """A backward's `d_output` and `d_lse`, from the gradients of the output and of the softmax's sum."""
    if d_output is None:
        d_output = query.new_zeros(*row_sum.shape, value_width)
    return d_output, None if d_sum is None else (d_sum * row_sum).contiguous()


def register_attention(
    name: str, forward: Forward, backward: Backward, *, sparse: bool, routed: PassesFor | None = None
) -> Callable[..., tuple[Tensor, ...]]:
    """Make a differentiable custom operator, which returns the fields of `Attended`.

    A call that has key ranges beside its indices runs the passes that `routed` returns for them.
    """

    def passes(ranges: Tensor | None) -> Passes:
        return Passes(forward, backward) if routed is None or ranges is None else routed(ranges)

    forward_op = register(
        name,
        f"({_INPUTS}, bool with_target, Tensor? ranges) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        replayable(lambda *inputs: tuple(passes(inputs[-1]).forward(Problem.of(*inputs)))),
        lambda *inputs: tuple(Problem.of(*inputs[:-1]).blank_results(sparse=sparse)),
    )
    backward_op = register(
        f"{name}_backward",
        f"({_INPUTS}, Tensor? ranges, Tensor d_output, Tensor? d_lse, Tensor[] results) -> (Tensor, Tensor, Tensor)",
        lambda *inputs: passes(inputs[-4]).backward(
            Problem.of(*inputs[:-4])._replace(ranges=inputs[-4]), inputs[-3], inputs[-2], Attended(*inputs[-1])
        ),
        lambda *inputs: Problem.of(*inputs[:-4]).blank_gradients(),
    )

    def save(ctx: _Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        query, query_rope, key, key_rope, value, keys, ctx.scale, _, ranges = inputs
        # The same is saved either way: a recomputation may be handed two tensors where forward had one.
        ctx.value_is_key = value is None
        tensors = (query, query_rope, key, key_rope, key if value is None else value, keys, ranges)
        ctx.set_materialize_grads(False)
        results = Attended(*output)
        ctx.mark_non_differentiable(results.row_max, results.residual, results.target)
        ctx.save_for_backward(*tensors, *kept_for_backward(results, sparse=sparse))

    def differentiate(
        ctx: _Context, d_output: Tensor | None, _d_max: None, d_sum: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        if d_output is None and d_sum is None:
            return (None,) * 9
        query, query_rope, key, key_rope, value, keys, ranges, *results = ctx.saved_tensors
        inputs = (query, query_rope, key, key_rope, None if ctx.value_is_key else value, keys, ctx.scale, ranges)
        incoming = incoming_gradients(d_output, d_sum, query, value.shape[2], Attended(*results).row_sum)
        d_query, d_query_rope, d_table = backward_op(*inputs, *incoming, results)
        d_key, d_key_rope, d_value = d_table.tensor_split([key.shape[2], key.shape[2] + key_rope.shape[2]], 2)
        return d_query, d_query_rope, d_key, d_key_rope, None if ctx.value_is_key else d_value, *[None] * 4

    forward_op.register_autograd(differentiate, setup_context=save)
    return forward_op
