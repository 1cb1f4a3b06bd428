"""Register attention as a custom operator, with the shapes and the autograd wiring that all backends share.

The kernels' `kv` exists only during a call. Backward saves the caller's own tensors, which other operators may share.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..problems import AttentionGradients, ForwardResults, Passes, Problem
from .registration import register
from .replay import replayable

NO_GRADIENTS = (None,) * 4
"""The gradients of `indices_or_ranges`, `scale`, `with_target` and `ranges`."""


class AttentionCall(NamedTuple):
    """The operator's arguments, which are those of a `Problem` before the keys and values are packed into `kv`."""

    query: Tensor
    query_rope: Tensor
    key: Tensor
    key_rope: Tensor
    value: Tensor | None
    """`None` if the key is the value."""
    indices_or_ranges: Tensor
    scale: float
    with_target: bool = False
    ranges: Tensor | None = None

    def problem(self) -> Problem:
        """Pack the key, the rope key and the value into `kv`."""
        if self.value is None:
            kv, columns = torch.cat([self.key, self.key_rope], 2), slice(0, self.key.shape[2])
        else:
            kv = torch.cat([self.key, self.key_rope, self.value], 2)
            columns = slice(kv.shape[2] - self.value.shape[2], kv.shape[2])
        return Problem(
            self.query, self.query_rope, kv, columns, self.indices_or_ranges, self.scale, self.with_target, self.ranges
        )


class Context(FunctionCtx):
    """What an attention operator's forward leaves for its backward."""

    saved_tensors: tuple[Tensor, ...]
    scale: float
    value_is_key: bool


def register_attention(name: str, passes: Passes, *, sparse: bool) -> Callable[[AttentionCall], ForwardResults]:
    """Make a differentiable custom operator of a kernel's two passes."""

    @replayable
    def forward(call: AttentionCall) -> ForwardResults:
        return passes.forward(call.problem())

    def backward(
        call: AttentionCall, d_output: Tensor, d_lse: Tensor | None, results: ForwardResults
    ) -> AttentionGradients:
        return passes.backward(call.problem(), d_output, d_lse, results)

    forward_op = register(name, forward, lambda call: call.problem().allocate_results(sparse=sparse))
    backward_op = register(f"{name}_backward", backward, lambda call, *_: call.problem().allocate_gradients())

    def setup(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        call, results = AttentionCall(*inputs), ForwardResults(*output)
        ctx.mark_non_differentiable(results.row_max, results.residual, results.target)
        if sparse:  # its backward does not read the output
            results = results._replace(output=torch.empty_like(results.residual))
        # The same number of tensors is saved either way, since a recomputation may get two where forward had one.
        ctx.value_is_key = call.value is None
        save(ctx, call._replace(value=call.key) if ctx.value_is_key else call, results)

    def differentiate(
        ctx: Context, d_output: Tensor | None, _d_max: None, d_sum: Tensor | None, *_: None
    ) -> tuple[Tensor | None, ...]:
        if d_output is None and d_sum is None:
            return (None,) * len(AttentionCall._fields)
        call, results = restore(ctx, AttentionCall)
        d_output, d_lse = incoming_gradients(d_output, d_sum, call.query, call.value.shape[2], results.row_sum)
        if ctx.value_is_key:
            call = call._replace(value=None)
        d_query, d_query_rope, d_kv = backward_op(*call, d_output, d_lse, *results)
        width, rope = call.key.shape[2], call.key_rope.shape[2]
        d_key, d_key_rope, d_value = d_kv.tensor_split([width, width + rope], 2)
        return d_query, d_query_rope, d_key, d_key_rope, None if ctx.value_is_key else d_value, *NO_GRADIENTS

    forward_op.register_autograd(differentiate, setup_context=setup)
    return lambda call: ForwardResults(*forward_op(*call))


def save(ctx: Context, call: Any, results: ForwardResults) -> None:
    """Save an `AttentionCall` or a `LatentProblem` for backward, and its results without the target."""
    results = results._replace(target=torch.empty_like(results.target[:, :0]))
    ctx.scale = call.scale
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*call._replace(scale=None, with_target=None), *results)


def restore(ctx: Context, call_type: Any) -> tuple[Any, ForwardResults]:
    """Return the call and the results that `save` was given."""
    saved, count = ctx.saved_tensors, len(call_type._fields)
    return call_type(*saved[:count])._replace(scale=ctx.scale, with_target=False), ForwardResults(*saved[count:])


def incoming_gradients(
    d_output: Tensor | None, d_sum: Tensor | None, query: Tensor, value_width: int, row_sum: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return backward's `d_output` and `d_lse`, given the gradients of the output and of `row_sum`."""
    if d_output is None:
        d_output = query.new_zeros(*row_sum.shape, value_width)
    return d_output, None if d_sum is None else (d_sum * row_sum).contiguous()
