"""Attention over key ranges, one block of keys at a time, with a running softmax.

Inside a tile, the query side is `[G, queries * N / G, _]` and the key side `[G, keys, _]`.
"""

import torch
from torch import Tensor

from ..backend import exp_, wide_dtype
from ..custom_ops.attention import Attended, Problem, Triple
from .tiles import biased_blocks, scaled_query, shared_key_tiles


def by_key_head(query_side: Tensor, groups: int) -> Tensor:
    """`[queries, N, width]` to `[G, queries * N / G, width]`."""
    return torch.unflatten(query_side, 1, (groups, query_side.shape[1] // groups)).transpose(0, 1).flatten(1, 2)


def _by_query(grouped: Tensor, heads: int) -> Tensor:
    return torch.unflatten(grouped, 1, (-1, heads // len(grouped))).transpose(0, 1).flatten(1, 2)


def key_heads_first(table: Tensor) -> Tensor:
    return table.transpose(0, 1).to(wide_dtype(table)).contiguous()


def block_logits(heads: Tensor, block: Tensor, bias: Tensor | None) -> Tensor:
    """`[G, queries * N / G, keys]`, from scaled queries and a block of the table."""
    logits = torch.bmm(heads, block[..., : heads.shape[2]].mT)
    if bias is not None:
        logits.unflatten(1, (len(bias), -1)).add_(bias[:, None])
    return logits


def reciprocal(row_sum: Tensor) -> Tensor:
    """Of a softmax's sum, which is at least 1, or 0 for a query without keys."""
    return row_sum.clamp_min(1).reciprocal_()


def forward(problem: Problem) -> Attended:
    query, query_rope, table, values, ranges, scale, *_ = problem
    results = Attended(*(tensor.zero_() for tensor in problem.blank_results(sparse=False)))
    table = key_heads_first(table)
    count, groups = query.shape[1], len(table)
    for tile in shared_key_tiles(ranges, count // groups, table):
        heads = by_key_head(scaled_query(query, query_rope, tile.rows, scale), groups)
        # Finite, because -inf minus -inf is NaN for a query that has seen no key yet.
        row_max = heads.new_full((*heads.shape[:2], 1), torch.finfo(heads.dtype).min)
        row_sum, acc = torch.zeros_like(row_max), heads.new_zeros(*heads.shape[:2], results.output.shape[2])
        for block, bias in biased_blocks(tile, table):
            logits = block_logits(heads, table[:, block], bias)
            previous, row_max = row_max, torch.maximum(row_max, logits.amax(2, keepdim=True))
            weights, rescale = exp_(logits.sub_(row_max)), exp_(previous.sub_(row_max))
            row_sum = weights.sum(2, keepdim=True).addcmul_(row_sum, rescale)
            acc.mul_(rescale).baddbmm_(weights, table[:, block, values])
        results.store(tile.rows, _by_query(acc.mul_(reciprocal(row_sum)), count))
        results.row_max[tile.rows] = _by_query(row_max.masked_fill_(row_sum == 0, 0), count)[..., 0]
        results.row_sum[tile.rows] = _by_query(row_sum, count)[..., 0]
    return results


def backward(problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: Attended) -> Triple:
    query, query_rope, table, values, ranges, scale, *_ = problem
    table = key_heads_first(table)
    d_query, d_query_rope = query.new_zeros(query.shape), query_rope.new_zeros(query_rope.shape)
    d_table = torch.zeros_like(table)
    (count, width), groups = query.shape[1:], len(table)
    keys = slice(width + query_rope.shape[2])
    for tile in shared_key_tiles(ranges, count // groups, table):
        heads = by_key_head(scaled_query(query, query_rope, tile.rows, scale), groups)
        row_max = by_key_head(results.row_max[tile.rows, :, None], groups)
        # Dividing the incoming gradient by the softmax's sum saves dividing every block's weights.
        inverse = reciprocal(results.row_sum[tile.rows, :, None])
        d_acc = d_output[tile.rows] * inverse
        delta = (d_acc * results.exact(tile.rows)).sum(2, keepdim=True)
        delta = by_key_head(delta if d_lse is None else delta - d_lse[tile.rows, :, None] * inverse, groups)
        d_acc, d_heads = by_key_head(d_acc, groups).contiguous(), heads.new_zeros(heads.shape)
        for block, bias in biased_blocks(tile, table):
            weights = exp_(block_logits(heads, table[:, block], bias).sub_(row_max))
            d_logits = torch.bmm(d_acc, table[:, block, values].mT).sub_(delta).mul_(weights)
            d_heads.baddbmm_(d_logits, table[:, block, keys])
            d_table[:, block, keys].baddbmm_(d_logits.mT, heads)
            d_table[:, block, values].baddbmm_(weights.mT, d_acc)
        d_joined = _by_query(d_heads.mul_(scale), count)
        d_query[tile.rows], d_query_rope[tile.rows] = d_joined[..., :width], d_joined[..., width:]
    return d_query, d_query_rope, d_table.transpose(0, 1).to(query.dtype).contiguous()
