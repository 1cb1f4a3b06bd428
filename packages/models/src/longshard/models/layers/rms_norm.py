"""An RMS norm that saves only its input for backward. That of transformers saves an fp32 copy and a normalised one."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable

from .token_blocks import in_token_blocks


def rms_norm(module: nn.Module, hidden_states: Tensor, *, downcasts_last: bool = False) -> Tensor:
    """Replace the `forward` of an RMS norm that has a `weight` and a `variance_epsilon`.

    Llama's norm downcasts to the input's dtype before it applies the weight. With `downcasts_last`, it does so
    afterwards.
    """

    def normalise(weight: Tensor, hidden: Tensor) -> Tensor:
        output: Tensor = _RMSNorm.apply(hidden, weight, module.variance_epsilon, downcasts_last)  # type: ignore[no-untyped-call]
        return output

    return in_token_blocks(normalise, cast(Tensor, module.weight), hidden_states)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]


# Dynamo must not look inside: in torch 2.11, it zeroes the gradient of a result that an in-place operator returns.
@torch.compiler.allow_in_graph
class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, hidden: Tensor, weight: Tensor, epsilon: float, downcasts_last: bool) -> Tensor:
        upcast = hidden.float()
        inverse_rms = upcast.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, inverse_rms)
        if downcasts_last:
            return (upcast * inverse_rms * weight).to(hidden.dtype)
        normalised = (upcast * inverse_rms).to(hidden.dtype)
        return normalised.mul_(weight) if weight.dtype == hidden.dtype else normalised * weight

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_output: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, inverse_rms = ctx.saved_tensors
        dtype = torch.promote_types(d_output.dtype, torch.float32)
        hidden, weight, d_scaled = hidden.to(dtype), weight.to(dtype), d_output * inverse_rms
        products = d_scaled * hidden
        d_weight = products.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[1] else None
        along_input = products.mul_(weight).mean(-1, keepdim=True).mul_(inverse_rms.square())
        return d_scaled.mul_(weight).addcmul_(hidden, along_input, value=-1), d_weight, None, None
