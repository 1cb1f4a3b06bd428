"""Sparse attention and its loss on the vendor's kernels."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..problems import AttentionGradients, ForwardResults, LossProblem, LossResults, Problem
from ..ranges import to_device
from ..segmented.calls import Call, add_rows
from . import limits
from .indexer import add_loss
from .limits import LOWER_RIGHT

_ABSORBED = 2
"""The vendor's `attention_mode` for one key head with a rope part."""


class _Operands(NamedTuple):
    query: Tensor
    key: Tensor
    query_rope: Tensor
    key_rope: Tensor


def forward(problem: Problem) -> ForwardResults:
    """Attend in one or more calls, each of which holds all the keys of its queries."""
    results = ForwardResults(*(tensor.zero_() for tensor in problem.allocate_results(sparse=True)))
    for call, indices in _calls(problem.ranges, problem.indices_or_ranges):
        output, row_max, row_sum = _attend(
            _operands(problem, call), indices, call.ends_on(indices.device), problem.scale
        )
        results.output[call.queries] = output
        results.row_max[call.queries], results.row_sum[call.queries] = row_max[0], row_sum[0]
    return results


def backward(problem: Problem, d_output: Tensor, _d_lse: Tensor | None, results: ForwardResults) -> AttentionGradients:
    """Compute the gradients. The vendor needs the output, which is recomputed since saving it takes 128 KiB a token."""
    d_query, d_query_rope = (tensor.new_zeros(tensor.shape) for tensor in problem[:2])
    d_kv = problem.kv.new_zeros(problem.kv.shape, dtype=torch.float32)
    results.output.zero_()
    for call, indices in _calls(problem.ranges, problem.indices_or_ranges):
        operands, ends = _operands(problem, call), call.ends_on(indices.device)
        attended = _attend(operands, indices, ends, problem.scale)
        d_part, d_key, d_value, d_part_rope, d_key_rope = torch.ops.npu.npu_sparse_flash_attention_grad(
            operands.query,
            operands.key,
            operands.key,
            indices,
            d_output[call.queries].contiguous(),
            *attended,
            problem.scale,
            1,
            query_rope=operands.query_rope,
            key_rope=operands.key_rope,
            actual_seq_qlen=ends[0],
            actual_seq_kvlen=ends[1],
            layout="TND",
            sparse_mode=LOWER_RIGHT,
            attention_mode=_ABSORBED,
        )
        d_query[call.queries], d_query_rope[call.queries] = d_part, d_part_rope
        add_rows(d_kv, call.keys, torch.cat([d_key.float().add_(d_value), d_key_rope.float()], 2))
        if results.output.shape[2]:
            results.output[call.queries] = attended[0]
    return d_query, d_query_rope, d_kv.to(d_query.dtype)


def loss(problem: LossProblem) -> LossResults:
    """Compute the loss and its gradients, in calls of at most `MAX_LOSS_QUERIES` queries."""
    assert problem.indices is not None
    results, kernel = problem.allocate_results(), torch.ops.npu.npu_sparse_lightning_indexer_grad_kl_loss
    for call, indices in _calls(problem.ranges, problem.indices, limits.MAX_LOSS_QUERIES):
        stats = [tensor[call.queries][None].float() for tensor in (problem.row_max, problem.row_sum)]
        add_loss(kernel, problem, call, _operands(problem, call), [indices, *stats], results)
    return results


def _calls(ranges: Tensor | None, indices: Tensor, max_queries: int | None = None) -> Iterator[tuple[Call, Tensor]]:
    """Yield each call with its indices `[queries, 1, topk]`, which count from their segment's first key.

    A query that sees more keys than a call takes becomes a segment of its own, with just the keys that it selected.
    """
    assert ranges is not None
    host, device, topk = ranges.cpu(), indices.device, indices.shape[1]
    long, starts = host.diff() > limits.MAX_KEYS, to_device(host[:, :1].int(), device)
    for call in (each.to(device) for each in limits.causal_calls(host.masked_fill(long, 0), max_queries)):
        yield call, (indices[call.queries].int() - starts[call.queries]).clamp_(min=-1)[:, None].contiguous()
    if long.any():
        step = min(limits.MAX_SEGMENTS, limits.MAX_KEYS // topk)
        in_order = torch.arange(topk, dtype=torch.int32, device=device).repeat(step, 1, 1)
        for rows in to_device(long.nonzero()[:, 0], device).split(step):
            ends = list(range(1, len(rows) + 1))
            yield Call(rows, indices[rows].flatten(), ends, [end * topk for end in ends]), in_order[: len(rows)]


def _operands(problem: Problem | LossProblem, call: Call) -> _Operands:
    key, key_rope = problem.kv[call.keys].tensor_split([problem.query.shape[2]], 2)
    tensors = (problem.query[call.queries], key, problem.query_rope[call.queries], key_rope)
    return _Operands(*(tensor.contiguous() for tensor in tensors))


def _attend(operands: _Operands, indices: Tensor, ends: tuple[Tensor, Tensor], scale: float) -> tuple[Tensor, ...]:
    """Return the output, and the two statistics `[1, queries, N]`."""
    results: tuple[Tensor, ...] = torch.ops.npu.npu_sparse_flash_attention(
        operands.query,
        operands.key,
        operands.key,
        indices,
        scale,
        actual_seq_lengths_query=ends[0],
        actual_seq_lengths_kv=ends[1],
        query_rope=operands.query_rope,
        key_rope=operands.key_rope,
        layout_query="TND",
        layout_kv="TND",
        sparse_mode=LOWER_RIGHT,
        attention_mode=_ABSORBED,
        return_softmax_lse=True,
    )
    return results
