"""Register latent attention as a custom operator."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..latent import absorbed, expanded, hybrid
from ..latent.problem import Form, LatentGradients, LatentProblem
from .attention import ForwardResults, Passes, PassesFor, incoming_gradients, saved_for_backward
from .registration import register
from .replay import replayable

_INPUTS = (
    "Tensor query, Tensor query_rope, Tensor latent, Tensor key_rope, Tensor key_expansion, Tensor value_expansion, "
    "Tensor indices_or_ranges, float scale"
)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    scale: float


def register_latent(
    name: str, kernels: Passes, form: Form, masked: PassesFor | None = None, *, keeps_output: bool = False
) -> Callable[..., tuple[Tensor, ...]]:
    """Make a differentiable operator that returns the output, then the `ForwardResults` that backward needs.

    A call that has key ranges beside its indices runs `masked` for its short documents. `keeps_output` is
    that of the `Kernels`.
    """
    module = expanded if form == "expanded" else absorbed

    def allocate(*inputs: Any) -> tuple[Tensor, ...]:
        output, saved = LatentProblem(*inputs[:-1]).allocate_results(form, keeps_output)
        return output, *saved

    @replayable
    def compute(*inputs: Any) -> tuple[Tensor, ...]:
        output, *saved = allocate(*inputs)
        arguments = (kernels, LatentProblem(*inputs), output, ForwardResults(*saved))
        if masked is None or (ranges := inputs[-1]) is None:
            module.forward(*arguments)
        else:
            hybrid.forward(masked, ranges, *arguments)
        return output, *saved

    def gradients(*inputs: Any) -> LatentGradients:
        *fields, ranges, d_output, d_lse, saved = inputs
        arguments = (kernels, LatentProblem(*fields)._replace(ranges=ranges), d_output, d_lse, ForwardResults(*saved))
        found: LatentGradients = (
            module.backward(*arguments)
            if masked is None or ranges is None
            else hybrid.backward(masked, ranges, *arguments)
        )
        return found

    forward_op = register(
        name, f"({_INPUTS}, bool with_target, Tensor? ranges) -> ({', '.join(['Tensor'] * 6)})", compute, allocate
    )
    backward_op = register(
        f"{name}_backward",
        f"({_INPUTS}, Tensor? ranges, Tensor d_output, Tensor? d_lse, Tensor[] saved) -> ({', '.join(['Tensor'] * 6)})",
        gradients,
        lambda *inputs: LatentProblem(*inputs[:-4]).allocate_gradients(),
    )

    def save(ctx: _Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *tensors, ctx.scale, _, ranges = inputs
        saved = ForwardResults(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(saved.output, saved.row_max, saved.residual, saved.target)
        saved = saved._replace(output=output[0]) if form == "expanded" else saved
        saved = saved_for_backward(saved, sparse=form == "sparse")._replace(output=saved.output)
        ctx.save_for_backward(*tensors, ranges, *saved)

    def differentiate(ctx: _Context, d_output: Tensor | None, *d_saved: Tensor | None) -> tuple[Tensor | None, ...]:
        if (d_sum := d_saved[2]) is None and d_output is None:
            return (None,) * 10
        stored = ctx.saved_tensors
        tensors, ranges, saved = stored[:7], stored[7], ForwardResults(*stored[8:])
        incoming = incoming_gradients(d_output, d_sum, tensors[0], tensors[5].shape[2], saved.row_sum)
        return *backward_op(*tensors, ctx.scale, ranges, *incoming, list(saved)), *[None] * 4

    forward_op.register_autograd(differentiate, setup_context=save)
    return forward_op
