"""The `flash` backend: dense attention on the FlashAttention kernels that come with torch, for CUDA.

It calls the two operators behind `torch.nn.attention.varlen`. That function's own backward takes neither the statistics
of a softmax that spans several calls, nor a gradient of the log-sum-exp.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .backend import CallKind
from .custom_ops.operators import DenseAttentionOperators
from .problems import AttentionGradients, ForwardResults, Passes, Problem
from .segmented import dense as segmented
from .segmented.calls import Call, Limits, copies_too_much, dense_calls
from .segmented.dense import CALL_VALUES, padded

MAX_WIDTH = 256
_ALIGNMENT = 8
"""The kernels read 16 bytes at a time."""
_MAX_SEGMENTS = 256
"""Backward pads each segment's fp32 sums with 128 more queries."""


def unsupported_reason(kind: CallKind) -> str | None:
    """Check the device, torch's settings, and the call's dtype, widths and scale."""
    if not has_kernels(kind.device):
        return "it needs torch's FlashAttention, on a CUDA device of compute capability 8.0 or more"
    if not torch.backends.cuda.flash_sdp_enabled():
        return "torch's FlashAttention is turned off"
    if torch.are_deterministic_algorithms_enabled():
        return "its backward adds up the query's gradient in no fixed order"
    if kind.dtype not in (torch.float16, torch.bfloat16):
        return "it takes fp16 and bf16"
    value = kind.width if kind.value is None else kind.value
    if not 0 < kernel_width(kind.width + kind.rope, value, with_d_lse=kind.lse) <= MAX_WIDTH:
        return f"it takes keys with their rope part, and values, up to {MAX_WIDTH} wide; with return_lse, values below"
    return "it takes a positive scale" if kind.nonpositive_scale else None


def unsupported_keys_reason(kind: CallKind, ranges: Tensor | None, indices: Tensor | None) -> str | None:
    """Refuse the key ranges that would be slow as segments. The results would be right for any."""
    if ranges is None or not ranges.is_cpu:
        return "it needs key_ranges on the host"
    # A graph that is being traced has no values to look at.
    if not torch.compiler.is_compiling() and copies_too_much(ranges, causal=False):
        return "the key ranges are not causal runs of documents, nor windows"
    return None


def has_kernels(device: torch.device) -> bool:
    """Return whether torch has FlashAttention for this device. AMD's version follows other rules."""
    if device.type != "cuda" or torch.version.hip or not torch.backends.cuda.is_flash_attention_available():
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def kernel_width(key: int, value: int, *, with_d_lse: bool = False) -> int:
    """Return the one width that queries, keys and values are padded to. `d_lse` needs a channel beside the values."""
    width = max(key, value + 1 if with_d_lse else value)
    return width + -width % _ALIGNMENT


def keys_per_call(heads: int, width: int) -> int:
    """Return the most queries, and the most keys, of a call that holds `heads` rows of `width` values for each."""
    return max(1, CALL_VALUES // (heads * width))


def forward(problem: Problem) -> ForwardResults:
    """Compute `softmax(logits) @ value`. The kernel gives the log-sum-exp, so that is `row_max`, and `row_sum` is 1."""
    width = _width(problem, with_d_lse=False)

    def attend(call: Call) -> tuple[Tensor, Tensor, Tensor]:
        operands = (_aligned(tensor, width) for tensor in segmented.operands(problem, call))
        output, lse, *_ = torch.ops.aten._flash_attention_forward(
            *operands, **_options(problem, call), return_debug_mask=False
        )
        return output, lse.T, torch.ones_like(lse).T

    calls = _calls(problem.indices_or_ranges, keys_per_call(problem.kv.shape[1], 2 * width))
    return segmented.forward(problem, calls, attend)


def backward(problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: ForwardResults) -> AttentionGradients:
    """Compute the gradients of the query, the rope query and `kv`."""
    width, value_width = _width(problem, with_d_lse=d_lse is not None), d_output.shape[2]
    center = _key_center(problem)
    lse = results.row_max + results.row_sum.log() - problem.scale * _dot_products(problem, center)
    no_dropout = d_output.new_empty(2, dtype=torch.uint64)

    def differentiate(call: Call) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = segmented.operands(problem, call)
        key = key - center
        d_out, output = (_aligned(tensor[call.queries], width) for tensor in (d_output, results.output))
        if d_lse is not None:
            # The kernel subtracts `d_output . output` from the probabilities' gradients. Where the values are all zero,
            # a channel can add a term to that sum and change nothing else.
            d_out[..., value_width], output[..., value_width] = 1, -d_lse[call.queries].to(output.dtype)
        gradients: tuple[Tensor, Tensor, Tensor] = torch.ops.aten._flash_attention_backward(
            d_out,
            *(_aligned(tensor, width) for tensor in (query, key, value)),
            output,
            lse[call.queries].T.contiguous(),
            **_options(problem, call),
            rng_state=no_dropout,
            unused=no_dropout,
        )
        return gradients

    # The kernel writes the keys' gradients for every head, before it adds up those of a group.
    calls = _calls(problem.indices_or_ranges, keys_per_call(problem.query.shape[1], width))
    d_query, d_query_rope, d_kv = segmented.backward(problem, calls, differentiate)
    if d_lse is not None:  # unlike the output, the log-sum-exp does depend on the center
        for gradient, part in zip((d_query, d_query_rope), _by_head(problem, center), strict=True):
            gradient.addcmul_(d_lse[..., None], part, value=problem.scale)
    return d_query, d_query_rope, d_kv


def _key_center(problem: Problem) -> Tensor:
    """Return `[G, D + R]`, which backward subtracts from all keys: their mean where that is needed, and otherwise 0.

    The kernel's backward reads the rounded output. If the values share a mean, each row of the logits' gradients is
    then far from adding up to zero, and the remainder times the keys' mean spoils the query's gradient. The other heads
    keep their keys, because the differences would be rounded too.
    """
    key, value = problem.kv[..., : _key_width(problem)], problem.kv[..., problem.value_columns]
    if problem.is_block or not len(key):  # within one block of the keys, a row does not add up to zero
        return key.new_zeros(key.shape[1:])
    squared_mean = value.mean(0, dtype=torch.float32).square().sum(1)
    mean_square = torch.linalg.vector_norm(value, dim=(0, 2), dtype=torch.float32).square() / len(value)
    mean_outweighs_spread: Tensor = 2 * squared_mean > mean_square
    return key.mean(0).where(mean_outweighs_spread[:, None], 0)


def _by_head(problem: Problem, key: Tensor) -> tuple[Tensor, ...]:
    """Turn one key `[G, D + R]` into fp32 `[N, D]` and `[N, R]`."""
    heads, width = problem.query.shape[1:]
    return key.float()[:, None].expand(-1, heads // len(key), -1).flatten(0, 1).tensor_split([width], 1)


def _dot_products(problem: Problem, key: Tensor) -> Tensor:
    """Return fp32 `[S, N]`: the dot products of all queries with one key `[G, D + R]`."""
    part, rope_part = _by_head(problem, key)
    return (problem.query * part).sum(2) + (problem.query_rope * rope_part).sum(2)


def _key_width(problem: Problem) -> int:
    return problem.query.shape[2] + problem.query_rope.shape[2]


def _width(problem: Problem, *, with_d_lse: bool) -> int:
    value = problem.value_columns.stop - problem.value_columns.start
    return kernel_width(_key_width(problem), value, with_d_lse=with_d_lse)


def _calls(ranges: Tensor, tokens: int) -> list[Call]:
    return dense_calls(ranges, Limits(_MAX_SEGMENTS, tokens, tokens, only_causal=False))


def _aligned(tensor: Tensor, width: int) -> Tensor:
    """Pad a tensor to the kernel's width. A view that starts between two multiples of 16 bytes is copied."""
    tensor = padded(tensor, width)
    return tensor.clone() if tensor.storage_offset() % _ALIGNMENT else tensor


def _options(problem: Problem, call: Call) -> dict[str, Any]:
    """Return the keyword arguments that forward and backward share."""
    query_starts, key_starts = call.ends_on(problem.query.device, from_zero=True)
    max_queries, max_keys = (max(b - a for a, b in pairwise([0, *ends])) for ends in (call.query_ends, call.key_ends))
    return {
        "cum_seq_q": query_starts,
        "cum_seq_k": key_starts,
        # For single queries of grouped heads, the kernel would take a path that lays out the log-sum-exp otherwise.
        "max_q": max(2, max_queries),
        "max_k": max_keys,
        "dropout_p": 0.0,
        "is_causal": call.is_causal,
        "scale": problem.scale,
    }


OPERATORS = DenseAttentionOperators("flash_", Passes(forward, backward))
