"""Latent attention as a custom operator."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..latent import absorbed, expanded, mixed
from ..latent.problem import Form, Gradients, Kernels, LatentProblem
from .attention import Attended, PassesFor, incoming_gradients, kept_for_backward
from .registration import register
from .replay import replayable

_INPUTS = (
    "Tensor query, Tensor query_rope, Tensor latent, Tensor key_rope, Tensor key_expansion, Tensor value_expansion, "
    "Tensor keys, float scale"
)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    scale: float


def register_latent(
    name: str, kernels: Kernels, form: Form, masked: PassesFor | None = None
) -> Callable[..., tuple[Tensor, ...]]:
    """The operator returns the output, and then the fields of the `Attended` that backward needs.

    A call that has key ranges beside its indices runs `masked` for its short documents.
    """
    module = expanded if form == "expanded" else absorbed

    def blank(*inputs: Any) -> tuple[Tensor, ...]:
        output, kept = LatentProblem(*inputs[:-1]).blank_results(form, kernels.keeps_output)
        return output, *kept

    @replayable
    def compute(*inputs: Any) -> tuple[Tensor, ...]:
        output, *kept = blank(*inputs)
        arguments = (kernels, LatentProblem(*inputs), output, Attended(*kept))
        if masked is None or (ranges := inputs[-1]) is None:
            module.forward(*arguments)
        else:
            mixed.forward(masked, ranges, *arguments)
        return output, *kept

    def gradients(*inputs: Any) -> Gradients:
        *fields, ranges, d_output, d_lse, kept = inputs
        arguments = (kernels, LatentProblem(*fields)._replace(ranges=ranges), d_output, d_lse, Attended(*kept))
        found: Gradients = (
            module.backward(*arguments)
            if masked is None or ranges is None
            else mixed.backward(masked, ranges, *arguments)
        )
        return found

    forward_op = register(
        name, f"({_INPUTS}, bool with_target, Tensor? ranges) -> ({', '.join(['Tensor'] * 6)})", compute, blank
    )
    backward_op = register(
        f"{name}_backward",
        f"({_INPUTS}, Tensor? ranges, Tensor d_output, Tensor? d_lse, Tensor[] kept) -> ({', '.join(['Tensor'] * 6)})",
        gradients,
        lambda *inputs: LatentProblem(*inputs[:-4]).blank_gradients(),
    )

    def save(ctx: _Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *tensors, ctx.scale, _, ranges = inputs
        kept = Attended(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(kept.output, kept.row_max, kept.residual, kept.target)
        kept = kept._replace(output=output[0]) if form == "expanded" else kept
        kept = kept_for_backward(kept, sparse=form == "sparse")._replace(output=kept.output)
        ctx.save_for_backward(*tensors, ranges, *kept)

    def differentiate(ctx: _Context, d_output: Tensor | None, *d_kept: Tensor | None) -> tuple[Tensor | None, ...]:
        if (d_sum := d_kept[2]) is None and d_output is None:
            return (None,) * 10
        saved = ctx.saved_tensors
        tensors, ranges, kept = saved[:7], saved[7], Attended(*saved[8:])
        incoming = incoming_gradients(d_output, d_sum, tensors[0], tensors[5].shape[2], kept.row_sum)
        return *backward_op(*tensors, ctx.scale, ranges, *incoming, list(kept)), *[None] * 4

    forward_op.register_autograd(differentiate, setup_context=save)
    return forward_op
