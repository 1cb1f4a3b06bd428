"""Dense attention and its loss on the vendor's kernels.

Given the whole softmax's statistics, each call's part of a gradient or a loss is independent. Only forward merges.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..custom_ops.attention import Attended, Problem, Triple
from ..custom_ops.losses import LossProblem, Results
from ..latent.expanded import merge
from .indexer import add_loss, padded
from .segments import LOWER_RIGHT, VendorCall, add_rows, dense_calls

LOSS_HEADS, LOSS_WIDTH = (32, 64, 128), 128 + 64
"""The loss takes a key for each head, of just this width with its rope part."""

_CALL_VALUES = 2**28
"""The most values in a call's copy of the keys."""
_NEGLIGIBLE = 1e30
"""A softmax's sum that keeps a head out of the loss's target."""


def forward(problem: Problem) -> Attended:
    results, calls, options = problem.blank_results(sparse=False), _calls(problem), _options(problem)

    def attend(call: VendorCall) -> Attended:
        output, row_max, row_sum, *_ = torch.ops.npu.npu_fusion_attention(
            *_operands(problem, call),
            scale=problem.scale,
            actual_seq_qlen=call.query_ends,
            actual_seq_kvlen=call.key_ends,
            **options,
        )
        output = output[..., : results.output.shape[2]]
        return Attended(output, row_max[..., 0], row_sum[..., 0], output[..., :0], results.target)

    if _share_queries(calls, problem.keys):
        merge(((call.queries, attend(call)) for call in calls), results)
        return results
    for tensor in results:
        tensor.zero_()
    for call in calls:
        for whole, part in zip(results[:3], attend(call), strict=False):
            whole[call.queries] = part
    return results


def backward(problem: Problem, d_output: Tensor, _d_lse: Tensor | None, results: Attended) -> Triple:
    query, query_rope, table, values, ranges, *_ = problem
    calls, options, width, rope = _calls(problem), _options(problem), query.shape[2], query_rope.shape[2]
    query_dtype = torch.float32 if _share_queries(calls, ranges) else None
    d_query, d_query_rope = (tensor.new_zeros(tensor.shape, dtype=query_dtype) for tensor in (query, query_rope))
    # In half precision only if no row gets a second term.
    once = len(calls) == 1 and isinstance(calls[0].keys, slice) and values.start > 0
    d_table = table.new_zeros(table.shape, dtype=None if once else torch.float32)
    for call in calls if d_output.shape[2] else []:
        # The vendor keeps eight copies of each statistic.
        row_max, row_sum = (tensor[call.queries][..., None].repeat(1, 1, 8) for tensor in results[1:3])
        d_part, d_key, d_value, *_ = torch.ops.npu.npu_fusion_attention_grad(
            *_operands(problem, call),
            d_output[call.queries].contiguous(),
            softmax_max=row_max,
            softmax_sum=row_sum,
            attention_in=results.output[call.queries].contiguous(),
            scale_value=problem.scale,
            actual_seq_qlen=call.query_ends,
            actual_seq_kvlen=call.key_ends,
            **options,
        )
        add_rows(d_query, call.queries, d_part[..., :width])
        add_rows(d_query_rope, call.queries, d_part[..., width : width + rope])
        add_rows(d_table[..., : width + rope], call.keys, d_key[..., : width + rope])
        add_rows(d_table[..., values], call.keys, d_value)
    return d_query.to(query.dtype), d_query_rope.to(query.dtype), d_table.to(query.dtype)


def loss(problem: LossProblem) -> Results:
    """Other shapes are brought to the vendor's: grouped keys are repeated, and widths and heads padded with zeros."""
    assert problem.ranges is not None and problem.index_max is not None and problem.index_sum is not None  # noqa: PT018
    results, kernel = problem.blank_results(), torch.ops.npu.npu_dense_lightning_indexer_grad_kl_loss
    own_heads, groups = problem.query.shape[1], problem.table.shape[1]
    heads = next(count for count in LOSS_HEADS if count >= own_heads)
    # The vendor's target is the mean over all of its heads, so the real ones must count for more.
    row_max = padded(problem.row_max.float(), heads)
    row_sum = pad(problem.row_sum.float() * (own_heads / heads), (0, heads - own_heads), value=_NEGLIGIBLE)
    for planned in dense_calls(problem.ranges.cpu(), _CALL_VALUES // (heads * LOSS_WIDTH)):
        call = planned.to(row_max.device)
        joined = torch.cat([problem.query[call.queries], problem.query_rope[call.queries]], 2)
        repeated = problem.table[call.keys][:, :, None].expand(-1, groups, own_heads // groups, -1).flatten(1, 2)
        (query, query_rope), (key, key_rope) = (
            padded(tensor, heads, LOSS_WIDTH).tensor_split([128], 2) for tensor in (joined, repeated)
        )
        stats = [tensor[call.queries].T[..., None] for tensor in (row_max, row_sum)]
        stats += [tensor[call.queries][None].float() for tensor in (problem.index_max, problem.index_sum)]
        add_loss(kernel, problem, call, (query, key, query_rope, key_rope), stats, results)
    return results


def _calls(problem: Problem) -> list[VendorCall]:
    _, groups, width = problem.table.shape
    return [call.to(problem.table.device) for call in dense_calls(problem.keys.cpu(), _CALL_VALUES // (groups * width))]


def _share_queries(calls: list[VendorCall], ranges: Tensor) -> bool:
    return sum(call.query_ends[-1] for call in calls) > int(ranges.diff().count_nonzero())


def _operands(problem: Problem, call: VendorCall) -> Triple:
    """The query, the key and the value. The vendor needs a value, and one that is no wider than the key."""
    query = torch.cat([problem.query[call.queries], problem.query_rope[call.queries]], 2)
    table = problem.table[call.keys]
    key, value = table[..., : query.shape[2]], table[..., problem.values]
    query, key = (padded(tensor, max(key.shape[2], value.shape[2])) for tensor in (query, key))
    return query, key, value.contiguous() if value.shape[2] else key


def _options(problem: Problem) -> dict[str, Any]:
    """What forward and backward are both told."""
    return {
        "head_num": problem.query.shape[1],
        "input_layout": "TND",
        "softmax_layout": "TND",
        "sparse_mode": LOWER_RIGHT,
        # The vendor's size, for any length.
        "atten_mask": torch.ones(2048, 2048, dtype=torch.bool, device=problem.query.device).triu_(1),
    }
