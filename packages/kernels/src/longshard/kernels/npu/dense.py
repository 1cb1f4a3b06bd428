"""Dense attention and its loss on the vendor's kernels.

Given the whole softmax's statistics, each call's part of a gradient or a loss is independent. Only forward merges.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..custom_ops.attention import AttentionGradients, ForwardResults, Problem
from ..custom_ops.losses import LossProblem, LossResults
from ..latent.expanded import merge
from .indexer import add_loss, padded
from .segments import LOWER_RIGHT, VendorCall, add_rows, dense_calls

LOSS_HEADS, LOSS_WIDTH = (32, 64, 128), 128 + 64
"""The vendor's loss takes only these head counts, and a key of exactly this width, with rope, for each head."""

_CALL_VALUES = 2**28
"""The most values in a call's copy of the keys."""
_NEGLIGIBLE = 1e30
"""A `row_sum` so large that its head adds nothing to the loss's target."""


def forward(problem: Problem) -> ForwardResults:
    """Attend in one or more calls, and merge the results if a query's keys are spread over several."""
    results, calls, options = problem.allocate_results(sparse=False), _calls(problem), _options(problem)

    def attend(call: VendorCall) -> ForwardResults:
        output, row_max, row_sum, *_ = torch.ops.npu.npu_fusion_attention(
            *_operands(problem, call),
            scale=problem.scale,
            actual_seq_qlen=call.query_ends,
            actual_seq_kvlen=call.key_ends,
            **options,
        )
        output = output[..., : results.output.shape[2]]
        return ForwardResults(output, row_max[..., 0], row_sum[..., 0], output[..., :0], results.target)

    if _share_queries(calls, problem.indices_or_ranges):
        merge(((call.queries, attend(call)) for call in calls), results)
        return results
    for tensor in results:
        tensor.zero_()
    for call in calls:
        for whole, part in zip(results[:3], attend(call), strict=False):
            whole[call.queries] = part
    return results


def backward(problem: Problem, d_output: Tensor, _d_lse: Tensor | None, results: ForwardResults) -> AttentionGradients:
    """Add up the gradients of the same calls as in `forward`."""
    query, query_rope, kv, value_columns, ranges, *_ = problem
    calls, options, width, rope = _calls(problem), _options(problem), query.shape[2], query_rope.shape[2]
    query_dtype = torch.float32 if _share_queries(calls, ranges) else None
    d_query, d_query_rope = (tensor.new_zeros(tensor.shape, dtype=query_dtype) for tensor in (query, query_rope))
    # The sums stay in half precision only if no row gets a second term.
    once = len(calls) == 1 and isinstance(calls[0].keys, slice) and value_columns.start > 0
    d_kv = kv.new_zeros(kv.shape, dtype=None if once else torch.float32)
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
        add_rows(d_kv[..., : width + rope], call.keys, d_key[..., : width + rope])
        add_rows(d_kv[..., value_columns], call.keys, d_value)
    return d_query.to(query.dtype), d_query_rope.to(query.dtype), d_kv.to(query.dtype)


def loss(problem: LossProblem) -> LossResults:
    """Compute the loss and its gradients. Keys are repeated, and heads and widths padded, to the vendor's shapes."""
    assert problem.ranges is not None and problem.index_max is not None and problem.index_sum is not None  # noqa: PT018
    results, kernel = problem.allocate_results(), torch.ops.npu.npu_dense_lightning_indexer_grad_kl_loss
    own_heads, groups = problem.query.shape[1], problem.kv.shape[1]
    heads = next(count for count in LOSS_HEADS if count >= own_heads)
    # The vendor's target is the mean over all of its heads, so the real ones must count for more.
    row_max = padded(problem.row_max.float(), heads)
    row_sum = pad(problem.row_sum.float() * (own_heads / heads), (0, heads - own_heads), value=_NEGLIGIBLE)
    for planned in dense_calls(problem.ranges.cpu(), _CALL_VALUES // (heads * LOSS_WIDTH)):
        call = planned.to(row_max.device)
        joined = torch.cat([problem.query[call.queries], problem.query_rope[call.queries]], 2)
        repeated = problem.kv[call.keys][:, :, None].expand(-1, groups, own_heads // groups, -1).flatten(1, 2)
        (query, query_rope), (key, key_rope) = (
            padded(tensor, heads, LOSS_WIDTH).tensor_split([128], 2) for tensor in (joined, repeated)
        )
        stats = [tensor[call.queries].T[..., None] for tensor in (row_max, row_sum)]
        stats += [tensor[call.queries][None].float() for tensor in (problem.index_max, problem.index_sum)]
        add_loss(kernel, problem, call, (query, key, query_rope, key_rope), stats, results)
    return results


def _calls(problem: Problem) -> list[VendorCall]:
    _, groups, width = problem.kv.shape
    return [
        call.to(problem.kv.device)
        for call in dense_calls(problem.indices_or_ranges.cpu(), _CALL_VALUES // (groups * width))
    ]


def _share_queries(calls: list[VendorCall], ranges: Tensor) -> bool:
    return sum(call.query_ends[-1] for call in calls) > int(ranges.diff().count_nonzero())


def _operands(problem: Problem, call: VendorCall) -> tuple[Tensor, Tensor, Tensor]:
    """Return the query, the key and the value. The vendor needs a value, which must be no wider than the key."""
    query = torch.cat([problem.query[call.queries], problem.query_rope[call.queries]], 2)
    kv = problem.kv[call.keys]
    key, value = kv[..., : query.shape[2]], kv[..., problem.value_columns]
    query, key = (padded(tensor, max(key.shape[2], value.shape[2])) for tensor in (query, key))
    return query, key, value.contiguous() if value.shape[2] else key


def _options(problem: Problem) -> dict[str, Any]:
    """Return the keyword arguments that forward and backward share."""
    return {
        "head_num": problem.query.shape[1],
        "input_layout": "TND",
        "softmax_layout": "TND",
        "sparse_mode": LOWER_RIGHT,
        # The vendor wants this size for any length.
        "atten_mask": torch.ones(2048, 2048, dtype=torch.bool, device=problem.query.device).triu_(1),
    }
