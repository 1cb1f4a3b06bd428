"""A causal convolution of each channel along the tokens, as linear attention has before its recurrence."""

from typing import cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.nn.functional import conv2d

from .backend import accumulation_dtype, without_autocast
from .cpu_matmuls import matmul_dtype

_BLOCK_VALUES = 2**18
"""This many products stay in a CPU's cache until they are summed."""


def causal_convolution(hidden: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """Convolve each row of `[B, S, C]` as one document. The last column of `[C, width]` multiplies the token itself."""
    if not hidden.numel():  # torch refuses to convolve nothing, and the weight needs its gradient of zeros
        return hidden * weight[:, -1].to(hidden.dtype)
    if hidden.is_cpu:
        return cast(Tensor, _OnCpu.apply(hidden, weight, dilation))  # type: ignore[no-untyped-call]
    return _padded(hidden, weight, dilation)[:, : hidden.shape[1]]


def _padded(hidden: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """Return the result for every position at which the weight overlaps the tokens."""
    reach, dtype = (weight.shape[1] - 1) * dilation, matmul_dtype(hidden)
    # As an image with its channels last, the input needs no transposing.
    image, kernel = hidden.to(dtype)[:, None].permute(0, 3, 1, 2), weight.to(dtype)[:, None, None]
    with without_autocast(hidden.device):
        output = conv2d(image, kernel, padding=(0, reach), dilation=(1, dilation), groups=len(weight))
    return output.permute(0, 2, 3, 1).squeeze(1).to(hidden.dtype)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    dilation: int


class _OnCpu(torch.autograd.Function):
    """torch's own gradient of the weight takes ten times as long as these sums of products."""

    @staticmethod
    def forward(ctx: _Context, hidden: Tensor, weight: Tensor, dilation: int) -> Tensor:
        ctx.dilation = dilation
        ctx.save_for_backward(hidden, weight)
        return _padded(hidden, weight, dilation)[:, : hidden.shape[1]]

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        hidden, weight = ctx.saved_tensors
        d_hidden = d_weight = None
        if ctx.needs_input_grad[0]:
            d_hidden = _padded(d_output, weight.flip(1), ctx.dilation)[:, -hidden.shape[1] :]
        if ctx.needs_input_grad[1]:
            lags = reversed(range(0, weight.shape[1] * ctx.dilation, ctx.dilation))
            d_weight = torch.stack([_correlation(hidden, d_output[:, lag:]) for lag in lags], 1).to(weight.dtype)
        return d_hidden, d_weight, None


def _correlation(hidden: Tensor, later: Tensor) -> Tensor:
    """Return `[C]`: the sum of the products of `later` with as many of the first tokens of `hidden`."""
    total = hidden.new_zeros(hidden.shape[2], dtype=accumulation_dtype(hidden))
    size = max(1, _BLOCK_VALUES // (len(hidden) * len(total)))
    for left, right in zip(hidden[:, : later.shape[1]].split(size, 1), later.split(size, 1), strict=True):
        total += (left.to(total.dtype) * right).sum((0, 1))
    return total
