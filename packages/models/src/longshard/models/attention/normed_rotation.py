"""A fused RMS norm (without a weight) and RoPE. It saves only its output for backward, which attention saves anyway."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from longshard.dsa.internal import token_pieces
from longshard.kernels.backend import accumulation_dtype

from ..rope import Angles, rotate_last_pairs


def normed_rotation(heads: Tensor, angles: Angles, epsilon: float) -> Tensor:
    """Normalise each head of `[B, S, N, D]`, and apply `rotate_last_pairs`."""
    output: Tensor = _NormedRotation.apply(heads, *angles, epsilon)  # type: ignore[no-untyped-call]
    return output


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]


class _NormedRotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, heads: Tensor, cos: Tensor, sin: Tensor, epsilon: float) -> Tensor:
        output, rotary = torch.empty_like(heads), slice(-cos.shape[-1], None)
        inverse_rms = heads.new_empty(*heads.shape[:3], 1, dtype=accumulation_dtype(heads))
        for rows in token_pieces(heads):
            norm = torch.linalg.vector_norm(heads[:, rows], dim=3, keepdim=True, dtype=inverse_rms.dtype)
            inverse_rms[:, rows] = (norm.square() / heads.shape[3] + epsilon).rsqrt()
            normed = heads[:, rows] * inverse_rms[:, rows]
            normed[..., rotary] = rotate_last_pairs(normed[..., rotary], (cos[:, rows], sin[:, rows]))
            output[:, rows] = normed
        ctx.save_for_backward(output, inverse_rms, cos, sin)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_output: Tensor) -> tuple[Tensor, None, None, None]:
        output, inverse_rms, cos, sin = ctx.saved_tensors
        cos, sin = cos.to(inverse_rms.dtype), sin.to(inverse_rms.dtype)
        # RoPE's inverse is its transpose divided by this gain. YaRN and rounding both move the gain away from 1.
        gain = (cos.square() + sin.square())[:, :, None]
        d_heads, rotary = torch.empty_like(output), slice(-cos.shape[-1], None)
        for rows in token_pieces(output):
            upcast = d_output[:, rows].to(inverse_rms.dtype)
            radial = output[:, rows] * (upcast * output[:, rows]).mean(3, keepdim=True)
            radial[..., rotary] /= gain[:, rows]
            d_normed = radial.neg_().add_(upcast)
            d_normed[..., rotary] = rotate_last_pairs(d_normed[..., rotary], (cos[:, rows], -sin[:, rows]))
            d_heads[:, rows] = d_normed.mul_(inverse_rms[:, rows])
        return d_heads, None, None, None
