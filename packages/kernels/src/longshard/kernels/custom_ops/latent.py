"""Latent attention as a custom operator."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..latent import absorbed, expanded
from ..latent.problem import Form, Kernels, LatentProblem
from .attention import Attended, incoming_gradients, kept_for_backward
from .registration import register

_INPUTS = (
    "Tensor query, Tensor query_rope, Tensor latent, Tensor key_rope, Tensor key_expansion, Tensor value_expansion, "
    "Tensor keys, float scale"
)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    scale: float


def register_latent(name: str, kernels: Kernels, form: Form) -> Callable[..., tuple[Tensor, ...]]:
    """The operator returns the output, and then the fields of the `Attended` that backward needs."""
    module = expanded if form == "expanded" else absorbed

    def blank(*inputs: Any) -> tuple[Tensor, ...]:
        output, kept = LatentProblem(*inputs).blank_results(form, kernels.keeps_output)
        return output, *kept

    def compute(*inputs: Any) -> tuple[Tensor, ...]:
        output, *kept = blank(*inputs)
        module.forward(kernels, LatentProblem(*inputs), output, Attended(*kept))
        return output, *kept

    forward_op = register(name, f"({_INPUTS}, bool with_target) -> ({', '.join(['Tensor'] * 6)})", compute, blank)
    backward_op = register(
        f"{name}_backward",
        f"({_INPUTS}, Tensor d_output, Tensor? d_lse, Tensor[] kept) -> ({', '.join(['Tensor'] * 6)})",
        lambda *inputs: module.backward(
            kernels, LatentProblem(*inputs[:-3]), inputs[-3], inputs[-2], Attended(*inputs[-1])
        ),
        lambda *inputs: LatentProblem(*inputs[:-3]).blank_gradients(),
    )

    def save(ctx: _Context, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *tensors, ctx.scale, _ = inputs
        kept = Attended(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(kept.output, kept.row_max, kept.residual, kept.target)
        kept = kept._replace(output=output[0]) if form == "expanded" else kept
        ctx.save_for_backward(*tensors, *kept_for_backward(kept, sparse=form == "sparse")._replace(output=kept.output))

    def differentiate(ctx: _Context, d_output: Tensor | None, *d_kept: Tensor | None) -> tuple[Tensor | None, ...]:
        if (d_sum := d_kept[2]) is None and d_output is None:
            return (None,) * 9
        saved = ctx.saved_tensors
        tensors, kept = saved[:7], Attended(*saved[7:])
        incoming = incoming_gradients(d_output, d_sum, tensors[0], tensors[5].shape[2], kept.row_sum)
        return *backward_op(*tensors, ctx.scale, *incoming, list(kept)), None, None, None

    forward_op.register_autograd(differentiate, setup_context=save)
    return forward_op
