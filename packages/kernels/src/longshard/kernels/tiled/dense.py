"""Dense attention with an online softmax, one block of keys at a time.

Inside a tile, the query side is `[G, queries * N / G, width]` and the key side is `[G, keys, width]`.
"""

import torch
from torch import Tensor

from ..backend import accumulation_dtype, exp_
from ..problems import AttentionGradients, ForwardResults, Problem
from .tiles import biased_blocks, scaled_query, shared_key_tiles


def by_key_head(query_side: Tensor, groups: int) -> Tensor:
    """Regroup `[queries, N, width]` as `[G, queries * N / G, width]`."""
    return torch.unflatten(query_side, 1, (groups, query_side.shape[1] // groups)).transpose(0, 1).flatten(1, 2)


def _by_query(grouped: Tensor, heads: int) -> Tensor:
    return torch.unflatten(grouped, 1, (-1, heads // len(grouped))).transpose(0, 1).flatten(1, 2)


def key_heads_first(kv: Tensor) -> Tensor:
    """Upcast `[T, G, width]`, and return it as a contiguous `[G, T, width]`."""
    return kv.transpose(0, 1).to(accumulation_dtype(kv)).contiguous()


def block_logits(q: Tensor, block: Tensor, bias: Tensor | None) -> Tensor:
    """Return the logits `[G, queries * N / G, keys]` of scaled queries and one block of `kv`."""
    logits = torch.bmm(q, block[..., : q.shape[2]].mT)
    if bias is not None:
        logits.unflatten(1, (len(bias), -1)).add_(bias[:, None])
    return logits


def reciprocal(row_sum: Tensor) -> Tensor:
    """Return `1 / row_sum`. A softmax's sum is at least 1, except that it is 0 for a query without keys."""
    return row_sum.clamp_min(1).reciprocal_()


def forward(problem: Problem) -> ForwardResults:
    """Compute `softmax(logits) @ value` and the softmax's statistics."""
    query, query_rope, kv, value_columns, ranges, scale, *_ = problem
    results = ForwardResults(*(tensor.zero_() for tensor in problem.allocate_results(sparse=False)))
    kv = key_heads_first(kv)
    heads, groups = query.shape[1], len(kv)
    for tile in shared_key_tiles(ranges, heads // groups, kv):
        q = by_key_head(scaled_query(query, query_rope, tile.rows, scale), groups)
        # The maximum starts finite, because -inf minus -inf is NaN for a query that has seen no key yet.
        row_max = q.new_full((*q.shape[:2], 1), torch.finfo(q.dtype).min)
        row_sum, acc = torch.zeros_like(row_max), q.new_zeros(*q.shape[:2], results.output.shape[2])
        for block, bias in biased_blocks(tile, kv):
            logits = block_logits(q, kv[:, block], bias)
            old_max, row_max = row_max, torch.maximum(row_max, logits.amax(2, keepdim=True))
            probs, rescale = exp_(logits.sub_(row_max)), exp_(old_max.sub_(row_max))
            row_sum = probs.sum(2, keepdim=True).addcmul_(row_sum, rescale)
            acc.mul_(rescale).baddbmm_(probs, kv[:, block, value_columns])
        results.store(tile.rows, _by_query(acc.mul_(reciprocal(row_sum)), heads))
        results.row_max[tile.rows] = _by_query(row_max.masked_fill_(row_sum == 0, 0), heads)[..., 0]
        results.row_sum[tile.rows] = _by_query(row_sum, heads)[..., 0]
    return results


def backward(problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: ForwardResults) -> AttentionGradients:
    """Compute the gradients from `d_logits = P * (dP - delta)`, where `delta = d_output . output - d_lse`."""
    query, query_rope, kv, value_columns, ranges, scale, *_ = problem
    kv = key_heads_first(kv)
    d_query, d_query_rope = query.new_zeros(query.shape), query_rope.new_zeros(query_rope.shape)
    d_kv = torch.zeros_like(kv)
    (heads, width), groups = query.shape[1:], len(kv)
    key_columns = slice(width + query_rope.shape[2])
    for tile in shared_key_tiles(ranges, heads // groups, kv):
        q = by_key_head(scaled_query(query, query_rope, tile.rows, scale), groups)
        row_max = by_key_head(results.row_max[tile.rows, :, None], groups)
        # Dividing the incoming gradient by the softmax's sum saves dividing every block's probabilities.
        inverse = reciprocal(results.row_sum[tile.rows, :, None])
        d_acc = d_output[tile.rows] * inverse
        delta = (d_acc * results.exact(tile.rows)).sum(2, keepdim=True)
        delta = by_key_head(delta if d_lse is None else delta - d_lse[tile.rows, :, None] * inverse, groups)
        d_acc, d_q = by_key_head(d_acc, groups).contiguous(), q.new_zeros(q.shape)
        for block, bias in biased_blocks(tile, kv):
            probs = exp_(block_logits(q, kv[:, block], bias).sub_(row_max))
            d_logits = torch.bmm(d_acc, kv[:, block, value_columns].mT).sub_(delta).mul_(probs)
            d_q.baddbmm_(d_logits, kv[:, block, key_columns])
            d_kv[:, block, key_columns].baddbmm_(d_logits.mT, q)
            d_kv[:, block, value_columns].baddbmm_(probs.mT, d_acc)
        d_joined = _by_query(d_q.mul_(scale), heads)
        d_query[tile.rows], d_query_rope[tile.rows] = d_joined[..., :width], d_joined[..., width:]
    return d_query, d_query_rope, d_kv.transpose(0, 1).to(query.dtype).contiguous()
