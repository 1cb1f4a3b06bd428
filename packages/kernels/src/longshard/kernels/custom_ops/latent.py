"""Latent attention as a custom operator."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..latent import absorbed, expanded
from ..latent.problem import Kernels, LatentProblem
from .losses import Results
from .registration import register

_INPUTS = (
    "Tensor query, Tensor query_rope, Tensor latent, Tensor key_rope, Tensor key_expansion, Tensor value_expansion, "
    "Tensor keys, float scale"
)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    scale: float


def register_latent(name: str, kernels: Kernels, *, expands: bool) -> Callable[..., Results]:
    form, keeps_mixed = expanded if expands else absorbed, kernels.keep_results and not expands
    forward_op = register(
        name,
        f"({_INPUTS}) -> ({', '.join(['Tensor'] * 4)})",
        lambda *inputs: form.forward(kernels, LatentProblem(*inputs)),
        lambda *inputs: LatentProblem(*inputs).blank_results(keeps_mixed),
    )
    backward_op = register(
        f"{name}_backward",
        f"({_INPUTS}, Tensor[] given) -> ({', '.join(['Tensor'] * 6)})",
        lambda *inputs: form.backward(kernels, LatentProblem(*inputs[:-1]), *inputs[-1]),
        lambda *inputs: LatentProblem(*inputs[:-1]).blank_gradients(),
    )

    def save(ctx: _Context, inputs: tuple[Any, ...], output: Results) -> None:
        *tensors, ctx.scale = inputs
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*tensors, *output[1:3], output[0 if expands else 3])

    def differentiate(ctx: _Context, d_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        *inputs, top, total, kept = ctx.saved_tensors
        gradients = [None] * 6 if d_output is None else backward_op(*inputs, ctx.scale, [d_output, top, total, kept])
        return *gradients, None, None

    forward_op.register_autograd(differentiate, setup_context=save)
    return forward_op
