"""Dense attention and its loss on the vendor's kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..problems import AttentionGradients, ForwardResults, LossProblem, LossResults, Problem
from ..segmented import dense as segmented
from ..segmented.calls import Call
from ..segmented.dense import CALL_VALUES, padded
from .indexer import add_loss
from .limits import LOWER_RIGHT, dense_calls

LOSS_HEADS, LOSS_WIDTH = (32, 64, 128), 128 + 64
"""The vendor's loss takes only these head counts, and a key of exactly this width, with rope, for each head."""

_NEGLIGIBLE = 1e30
"""A `row_sum` so large that its head adds nothing to the loss's target."""


def forward(problem: Problem) -> ForwardResults:
    """Compute `softmax(logits) @ value` and the softmax's statistics."""
    options = _options(problem)

    def attend(call: Call) -> tuple[Tensor, Tensor, Tensor]:
        output, row_max, row_sum, *_ = torch.ops.npu.npu_fusion_attention(
            *_operands(problem, call),
            scale=problem.scale,
            actual_seq_qlen=call.query_ends,
            actual_seq_kvlen=call.key_ends,
            **options,
        )
        return output, row_max[..., 0], row_sum[..., 0]

    return segmented.forward(problem, _calls(problem), attend)


def backward(problem: Problem, d_output: Tensor, _d_lse: Tensor | None, results: ForwardResults) -> AttentionGradients:
    """Compute the gradients of the query, the rope query and `kv`."""
    options = _options(problem)

    def differentiate(call: Call) -> tuple[Tensor, Tensor, Tensor]:
        # The vendor keeps eight copies of each statistic.
        row_max, row_sum = (tensor[call.queries][..., None].repeat(1, 1, 8) for tensor in results[1:3])
        d_query, d_key, d_value, *_ = torch.ops.npu.npu_fusion_attention_grad(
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
        return d_query, d_key, d_value

    return segmented.backward(problem, _calls(problem) if d_output.shape[2] else [], differentiate)


def loss(problem: LossProblem) -> LossResults:
    """Compute the loss and its gradients. Keys are repeated, and heads and widths padded, to the vendor's shapes."""
    assert problem.ranges is not None and problem.index_max is not None and problem.index_sum is not None  # noqa: PT018
    results, kernel = problem.allocate_results(), torch.ops.npu.npu_dense_lightning_indexer_grad_kl_loss
    own_heads, groups = problem.query.shape[1], problem.kv.shape[1]
    heads = next(count for count in LOSS_HEADS if count >= own_heads)
    # The vendor's target is the mean over all of its heads, so the real ones must count for more.
    row_max = padded(problem.row_max.float(), heads)
    row_sum = pad(problem.row_sum.float() * (own_heads / heads), (0, heads - own_heads), value=_NEGLIGIBLE)
    for planned in dense_calls(problem.ranges.cpu(), CALL_VALUES // (heads * LOSS_WIDTH)):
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


def _calls(problem: Problem) -> list[Call]:
    return dense_calls(problem.indices_or_ranges.cpu(), CALL_VALUES // problem.kv.shape[1:].numel())


def _operands(problem: Problem, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Return the query, the key and the value. The vendor needs a value, which must be no wider than the key."""
    query, key, value = segmented.operands(problem, call)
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
