"""Register attention as a custom operator, with the schema, shapes and autograd wiring that all backends share.

The kernels read one tensor `kv` `[T, G, D + R (+ V)]`, which holds the key, the rope key and, unless it is the key, the
value. It exists only during a call. Backward saves the caller's own tensors instead, which other operators may share.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..backend import accumulation_dtype
from .registration import register
from .replay import replayable

AttentionGradients = tuple[Tensor, Tensor, Tensor]
"""The gradients of the query, the rope query and `kv`."""


class ForwardResults(NamedTuple):
    """What attention's forward kernel writes, and its backward kernel reads."""

    output: Tensor  # [S, N, V]
    row_max: Tensor  # [S, N]
    row_sum: Tensor  # [S, N]
    residual: Tensor
    """The rounding error of a dense output in half precision. In other calls it has width 0.

    Backward subtracts `d_output . output` from numbers that are close to it if the values share a mean. Computed from
    the rounded output alone, the query's gradient could be off by a quarter. The sparse kernels avoid this by using the
    probabilities instead.
    """
    target: Tensor
    """`[S, topk]`: each slot's probability, averaged over the heads, or 0 if unused. Its width is 0 if unwanted."""

    def of_queries(self, rows: slice) -> "ForwardResults":
        """Return views of these queries' results."""
        return ForwardResults(*(tensor[rows] for tensor in self))

    def store(self, rows: slice, exact: Tensor) -> None:
        """Downcast these queries' output, and write it with its residual."""
        self.output[rows] = exact
        if self.residual.shape[2]:
            self.residual[rows] = exact - self.output[rows]

    def exact(self, rows: slice) -> Tensor:
        """Return these queries' output as it was before the downcast."""
        output = self.output[rows].to(self.row_max.dtype)
        return output + self.residual[rows] if self.residual.shape[2] else output


def allocate_forward_results(query: Tensor, value_width: int, *, sparse: bool, target_width: int = 0) -> ForwardResults:
    """Allocate uninitialised results for a query `[S, N, D]`."""
    row_max = query.new_empty(query.shape[:2], dtype=accumulation_dtype(query))
    residual = query.new_empty(*row_max.shape, 0 if sparse or query.itemsize > 2 else value_width)
    output, target = query.new_empty(*row_max.shape, value_width), row_max.new_empty(len(query), target_width)
    return ForwardResults(output, row_max, torch.empty_like(row_max), residual, target)


class Problem(NamedTuple):
    """The inputs of one call of an attention kernel."""

    query: Tensor
    query_rope: Tensor
    kv: Tensor
    value_columns: slice
    """The columns of `kv` that hold the value."""
    indices_or_ranges: Tensor
    """The indices `[S, topk]` of a sparse call, or the ranges `[S, 2]` of a dense one."""
    scale: float
    with_target: bool = False
    """Whether a sparse forward fills `ForwardResults.target`."""
    ranges: Tensor | None = None
    """The ranges of a sparse call, if the backend asked for them."""
    is_block: bool = False
    """Whether the queries may also see keys outside `kv`, which backward's statistics and output then include."""

    @classmethod
    def of(
        cls,
        query: Tensor,
        query_rope: Tensor,
        key: Tensor,
        key_rope: Tensor,
        value: Tensor | None,
        indices_or_ranges: Tensor,
        scale: float,
        with_target: bool = False,
        ranges: Tensor | None = None,
    ) -> "Problem":
        """Pack the key, the rope key and the value into `kv`. A `value` of `None` means that the key is the value."""
        kv = torch.cat([key, key_rope] if value is None else [key, key_rope, value], 2)
        value_columns = slice(0, key.shape[2]) if value is None else slice(kv.shape[2] - value.shape[2], kv.shape[2])
        return cls(query, query_rope, kv, value_columns, indices_or_ranges, scale, with_target, ranges)

    def allocate_results(self, *, sparse: bool) -> ForwardResults:
        """Allocate forward's results, uninitialised."""
        target_width = self.indices_or_ranges.shape[1] if self.with_target else 0
        return allocate_forward_results(
            self.query, self.value_columns.stop - self.value_columns.start, sparse=sparse, target_width=target_width
        )

    def allocate_gradients(self) -> AttentionGradients:
        """Allocate backward's results, uninitialised."""
        query, query_rope, kv = (t.new_empty(t.shape) for t in self[:3])
        return query, query_rope, kv


Forward = Callable[[Problem], ForwardResults]
Backward = Callable[[Problem, Tensor, Tensor | None, ForwardResults], AttentionGradients]
"""A function that takes the problem, `d_output`, `d_lse` and forward's results, and returns the gradients.

`d_lse` `[S, N]` is the gradient of the log-sum-exp, if it has one: `d_logits = P * (dP - delta + d_lse)`.

A sparse backward never reads the output. If the output's width is not 0, backward must recompute the output into it,
unless the backend's `Kernels` set `keeps_output`.
"""


class Passes(NamedTuple):
    """The two passes of one attention kernel."""

    forward: Forward
    backward: Backward


PassesFor = Callable[[Tensor], Passes]
"""A function that takes key ranges, and returns the passes for a sparse problem whose indices lie within them."""


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    scale: float
    value_is_key: bool


_INPUTS = (
    "Tensor query, Tensor query_rope, Tensor key, Tensor key_rope, Tensor? value, Tensor indices_or_ranges, float scale"
)


def saved_for_backward(results: ForwardResults, *, sparse: bool) -> ForwardResults:
    """Drop what backward does not read from sparse results: the output and the target."""
    if not sparse:
        return results
    return results._replace(output=torch.empty_like(results.residual), target=torch.empty_like(results.target[:, :0]))


def incoming_gradients(
    d_output: Tensor | None, d_sum: Tensor | None, query: Tensor, value_width: int, row_sum: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return backward's `d_output` and `d_lse`, given the gradients of the output and of `row_sum`."""
    if d_output is None:
        d_output = query.new_zeros(*row_sum.shape, value_width)
    return d_output, None if d_sum is None else (d_sum * row_sum).contiguous()


def register_attention(
    name: str, forward: Forward, backward: Backward, *, sparse: bool, routed: PassesFor | None = None
) -> Callable[..., tuple[Tensor, ...]]:
    """Make a differentiable custom operator, which returns the fields of `ForwardResults`.

    A call that has key ranges beside its indices runs the passes that `routed` returns for them.
    """

    def passes(ranges: Tensor | None) -> Passes:
        return Passes(forward, backward) if routed is None or ranges is None else routed(ranges)

    forward_op = register(
        name,
        f"({_INPUTS}, bool with_target, Tensor? ranges) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        replayable(lambda *inputs: tuple(passes(inputs[-1]).forward(Problem.of(*inputs)))),
        lambda *inputs: tuple(Problem.of(*inputs[:-1]).allocate_results(sparse=sparse)),
    )
    backward_op = register(
        f"{name}_backward",
        f"({_INPUTS}, Tensor? ranges, Tensor d_output, Tensor? d_lse, Tensor[] results) -> (Tensor, Tensor, Tensor)",
        lambda *inputs: passes(inputs[-4]).backward(
            Problem.of(*inputs[:-4])._replace(ranges=inputs[-4]), inputs[-3], inputs[-2], ForwardResults(*inputs[-1])
        ),
        lambda *inputs: Problem.of(*inputs[:-4]).allocate_gradients(),
    )

    def save(ctx: _Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        query, query_rope, key, key_rope, value, indices_or_ranges, ctx.scale, _, ranges = inputs
        # The same number of tensors is saved either way, since a recomputation may get two where forward had one.
        ctx.value_is_key = value is None
        tensors = (query, query_rope, key, key_rope, key if value is None else value, indices_or_ranges, ranges)
        ctx.set_materialize_grads(False)
        results = ForwardResults(*output)
        ctx.mark_non_differentiable(results.row_max, results.residual, results.target)
        ctx.save_for_backward(*tensors, *saved_for_backward(results, sparse=sparse))

    def differentiate(
        ctx: _Context, d_output: Tensor | None, _d_max: None, d_sum: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        if d_output is None and d_sum is None:
            return (None,) * 9
        query, query_rope, key, key_rope, value, indices_or_ranges, ranges, *results = ctx.saved_tensors
        inputs = (
            query,
            query_rope,
            key,
            key_rope,
            None if ctx.value_is_key else value,
            indices_or_ranges,
            ctx.scale,
            ranges,
        )
        incoming = incoming_gradients(d_output, d_sum, query, value.shape[2], ForwardResults(*results).row_sum)
        d_query, d_query_rope, d_kv = backward_op(*inputs, *incoming, results)
        d_key, d_key_rope, d_value = d_kv.tensor_split([key.shape[2], key.shape[2] + key_rope.shape[2]], 2)
        return d_query, d_query_rope, d_key, d_key_rope, None if ctx.value_is_key else d_value, *[None] * 4

    forward_op.register_autograd(differentiate, setup_context=save)
    return forward_op
