"""Hyper-connections that save little but the residual streams for backward.

Hyper-connections replace the residual with several streams. Attention or the MLP reads a weighted sum of them, and its
output is added to each with another weight. transformers' implementation saves up to two more copies of the streams in
fp32, and every step of Sinkhorn's iteration.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable

from longshard.dsa.internal import token_pieces
from longshard.kernels.backend import accumulation_dtype, without_autocast


class _HyperConnection(nn.Module):
    """The attributes of transformers' module that are used here."""

    fn: nn.Parameter
    base: nn.Parameter
    scale: nn.Parameter
    input_norm: nn.Module
    hc_eps: float
    hc_sinkhorn_iters: int
    hc_post_magnitude: float


class _HyperHead(nn.Module):
    """The attributes of transformers' module that are used here."""

    hc_fn: nn.Parameter
    hc_base: nn.Parameter
    hc_scale: nn.Parameter
    input_norm: nn.Module
    eps: float


def hyper_connection(module: nn.Module, hidden_streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Replace the `forward` of DeepSeek-V4's hyper-connection.

    Args:
        module: transformers' hyper-connection.
        hidden_streams: The `C` residual streams, `[B, S, C, D]`.

    Returns:
        How much of the branch's output each stream gets, `[B, S, C]`; the doubly stochastic matrix that mixes the
        streams, `[B, S, C, C]`; and the branch's input, `[B, S, D]`.
    """
    connection, count = cast(_HyperConnection, module), hidden_streams.shape[2]
    pre, post, mixing = _logits(connection, hidden_streams, [count, count, count * count])
    epsilon = connection.hc_eps
    # The tokens become the last dimension, so that Sinkhorn's many small steps run along contiguous memory.
    mixing = mixing.unflatten(2, (count, count)).permute(2, 3, 0, 1).contiguous().softmax(1) + epsilon
    mixing = _Sinkhorn.apply(mixing, [0, *[1, 0] * (connection.hc_sinkhorn_iters - 1)], epsilon)  # type: ignore[no-untyped-call]
    weighted_sum = _WeightedSum.apply(hidden_streams, pre.sigmoid() + epsilon)  # type: ignore[no-untyped-call]
    return 2 * post.sigmoid(), mixing.permute(2, 3, 0, 1).contiguous(), weighted_sum


def independent_hyper_connection(module: nn.Module, hidden_streams: Tensor) -> tuple[Tensor, Tensor]:
    """Replace the `forward` of a hyper-connection that does not mix its streams, and so returns no matrix."""
    connection = cast(_HyperConnection, module)
    pre, post = _logits(connection, hidden_streams, [hidden_streams.shape[2]] * 2)
    weighted_sum = _WeightedSum.apply(hidden_streams, pre.sigmoid() + connection.hc_eps)  # type: ignore[no-untyped-call]
    return connection.hc_post_magnitude * post.sigmoid() + connection.hc_eps, weighted_sum


def hyper_head(module: nn.Module, x: Tensor) -> Tensor:
    """Replace the `forward` of the module that joins the streams, `[B, S, C, D]`, after the last layer."""
    head = cast(_HyperHead, module)
    logits = _NormedLinear.apply(x, head.hc_fn.to(accumulation_dtype(x)), head.input_norm.variance_epsilon)  # type: ignore[no-untyped-call]
    weighted_sum: Tensor = _WeightedSum.apply(x, (logits * head.hc_scale + head.hc_base).sigmoid() + head.eps)  # type: ignore[no-untyped-call]
    return weighted_sum


def _logits(module: _HyperConnection, streams: Tensor, sizes: list[int]) -> list[Tensor]:
    """Project the streams to logits, split those into parts of the given sizes, and scale and shift each part."""
    weight = module.fn.to(accumulation_dtype(streams))
    logits = _NormedLinear.apply(streams, weight, module.input_norm.variance_epsilon)  # type: ignore[no-untyped-call]
    parts = zip(logits.split(sizes, -1), module.scale.unbind(), module.base.split(sizes), strict=True)
    return [part * scale + base for part, scale, base in parts]


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    dims: list[int]


class _NormedLinear(torch.autograd.Function):
    """An RMS norm without a weight, then a linear layer. The norm is applied to the few outputs instead."""

    @staticmethod
    def forward(ctx: _Context, streams: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, inverse_rms = (weight.new_empty(*streams.shape[:2], width) for width in (len(weight), 1))
        with without_autocast(streams.device):
            for rows in token_pieces(streams):
                flat = streams[:, rows].flatten(2).to(weight.dtype)
                norm = torch.linalg.vector_norm(flat, dim=2, keepdim=True)
                inverse_rms[:, rows] = (norm.square() / flat.shape[2] + epsilon).rsqrt()
                output[:, rows] = flat @ weight.T * inverse_rms[:, rows]
        ctx.save_for_backward(streams, weight, output, inverse_rms)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_output: Tensor) -> tuple[Tensor, Tensor, None]:
        streams, weight, output, inverse_rms = ctx.saved_tensors
        d_streams, d_weight = streams.new_empty(streams.shape), torch.zeros_like(weight)
        d_matmul = d_output * inverse_rms
        radial = (d_matmul * output).sum(2, keepdim=True) * inverse_rms / weight.shape[1]
        with without_autocast(streams.device):
            for rows in token_pieces(streams):
                flat = streams[:, rows].flatten(2).to(weight.dtype)
                d_weight.addmm_(d_matmul[:, rows].flatten(0, 1).T, flat.flatten(0, 1))
                d_streams.flatten(2)[:, rows] = (d_matmul[:, rows] @ weight).addcmul_(flat, radial[:, rows], value=-1)
        return d_streams, d_weight, None


@torch.compiler.allow_in_graph  # for the same reason as the RMS norm
class _Sinkhorn(torch.autograd.Function):
    """Divides by the sums along each of `dims` in turn. Backward undoes the steps, so it needs only those sums."""

    @staticmethod
    def forward(ctx: _Context, matrices: Tensor, dims: list[int], epsilon: float) -> Tensor:
        matrices, sums = matrices.clone(), []
        for dim in dims:
            sums.append(matrices.sum(dim).add_(epsilon))
            matrices /= sums[-1].unsqueeze(dim)
        ctx.dims = dims
        ctx.save_for_backward(matrices, torch.stack(sums))
        return matrices

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None, None]:
        (matrices, sums), gradient = ctx.saved_tensors, gradient.contiguous()
        for dim, divisor in reversed(list(zip(ctx.dims, sums, strict=True))):
            gradient = (gradient - (gradient * matrices).sum(dim, keepdim=True)).div_(divisor.unsqueeze(dim))
            matrices = matrices * divisor.unsqueeze(dim)
        return gradient, None, None


class _WeightedSum(torch.autograd.Function):
    """The weighted sum of the streams, accumulated in the weights' dtype."""

    @staticmethod
    def forward(ctx: _Context, streams: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(streams, weights)
        output = torch.empty_like(streams[:, :, 0])
        for rows in token_pieces(streams):
            output[:, rows] = (streams[:, rows] * weights[:, rows, :, None]).sum(2)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_output: Tensor) -> tuple[Tensor, Tensor]:
        streams, weights = ctx.saved_tensors
        d_streams, d_weights = torch.empty_like(streams), torch.empty_like(weights)
        for rows in token_pieces(streams):
            upcast = d_output[:, rows, None].to(weights.dtype)
            d_weights[:, rows] = (streams[:, rows] * upcast).sum(3)
            torch.mul(upcast, weights[:, rows, :, None], out=d_streams[:, rows])
        return d_streams, d_weights
