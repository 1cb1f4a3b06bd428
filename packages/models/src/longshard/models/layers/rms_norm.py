"""An RMS norm that saves only its input for backward. That of transformers saves an fp32 copy and a normalised one."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable
from transformers.activations import ACT2FN

from .cache_blocks import in_cache_blocks
from .token_blocks import in_token_blocks


def rms_norm(module: nn.Module, hidden_states: Tensor, *, downcasts_last: bool = False) -> Tensor:
    """Replace the `forward` of an RMS norm that has a `weight` and a `variance_epsilon`.

    Llama's norm downcasts to the input's dtype before it applies the weight. With `downcasts_last`, it does so
    afterwards.
    """
    return _normalise(hidden_states, cast(Tensor, module.weight), cast(float, module.variance_epsilon), downcasts_last)


def offset_rms_norm(module: Any, hidden: Tensor) -> Tensor:
    """Replace the `forward` of an RMS norm whose gain is 1 plus its `weight`. With a `group_size`, it has groups."""
    gain, size = 1 + module.weight.float(), getattr(module, "group_size", None)
    if size is None:
        return _normalise(hidden, gain, module.eps, downcasts_last=True)
    groups = hidden.unflatten(-1, (-1, size))
    return _normalise(groups, gain.view(-1, size), module.eps, downcasts_last=True).flatten(-2)


def gated_rms_norm(module: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    """Replace the `forward` of the RMS norm after linear attention, which multiplies by a gate's `activation`."""
    activation = ACT2FN[module.activation]

    def chain(hidden: Tensor, gate: Tensor, weight: Tensor) -> list[Tensor]:
        return [_normalise(hidden, weight, module.variance_epsilon, downcasts_last=True) * activation(gate)]

    return in_cache_blocks(chain, [hidden_states, gate], [module.weight])[0]


def scaled_to_length(heads: Tensor, length: float) -> Tensor:
    """Return `length * heads / sqrt(sum of squares + 1e-6)`, over the last dimension."""
    width = heads.shape[-1]
    gain = torch.full((width,), length * width**-0.5, dtype=torch.float32, device=heads.device)
    return _normalise(heads, gain, 1e-6 / width, downcasts_last=True)


def _normalise(hidden: Tensor, gain: Tensor, epsilon: float, downcasts_last: bool) -> Tensor:
    def of_block(gain: Tensor, block: Tensor) -> Tensor:
        return cast(Tensor, _RMSNorm.apply(block, gain, epsilon, downcasts_last))  # type: ignore[no-untyped-call]

    return in_token_blocks(of_block, gain, hidden)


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
        d_weight = products.reshape(-1, *weight.shape).sum(0) if ctx.needs_input_grad[1] else None
        along_input = products.mul_(weight).mean(-1, keepdim=True).mul_(inverse_rms.square())
        return d_scaled.mul_(weight).addcmul_(hidden, along_input, value=-1), d_weight, None, None
