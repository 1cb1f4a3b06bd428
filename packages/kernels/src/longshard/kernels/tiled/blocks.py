"""Blocks of keys, on the kernels for single keys: each key head's blocks become a selection of their keys."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..backend import BlockBudget, BlockIndexerInputs, IndexerInputs, accumulation_dtype
from ..block_problems import BlockGradients, BlockLossProblem, BlockLossResults, BlockProblem
from ..problems import ForwardResults, Problem
from ..ranges import to_device
from . import losses, sparse
from .scores import scored_tiles
from .selection import best_visible

_SLOTS = 2**23
"""The most selected keys whose indices are held at once."""


def select(indexer: BlockIndexerInputs, ranges: Tensor, budget: BlockBudget, indices: Tensor) -> None:
    """Fill `indices` `[S, G, K]` with the first keys of the best blocks."""
    query, key = indexer
    ones = query.new_ones(len(query), 1)
    for key_head in range(query.shape[1]):
        for tile, scores in scored_tiles(IndexerInputs(query[:, key_head, None], key, ones), ranges, relu=False):
            start, end = tile.ranges.long().split(1, 1)
            size = min(budget.block_size, len(tile.span))
            keys = start + torch.arange(len(tile.span) + -len(tile.span) % size, device=key.device)
            from_start = scores.gather(1, (keys - tile.span.start).clamp_(0, len(tile.span) - 1))
            pooled = torch.unflatten(from_start.masked_fill_(keys >= end, -torch.inf), 1, (-1, size)).amax(2)
            first = keys[:, ::size]
            pooled.masked_fill_((first < end) & (first + budget.local_blocks * size >= end), torch.inf)
            best = best_visible(pooled, budget.blocks)
            indices[tile.rows, key_head, : best.shape[1]] = (start + best * size).masked_fill_(best < 0, -1)


def forward(problem: BlockProblem) -> ForwardResults:
    """Compute `softmax(logits) @ value` and the softmax's statistics."""
    results = problem.allocate_results()
    results.residual.zero_()  # this backward does not read the output
    for rows, heads, _, part in _attention_parts(problem):
        own = sparse.forward(part)
        results.output[rows, heads] = own.output
        results.row_max[rows, heads], results.row_sum[rows, heads] = own.row_max, own.row_sum
    return results


def backward(problem: BlockProblem, d_output: Tensor, results: ForwardResults) -> BlockGradients:
    """Compute the gradients of the query, the key and the value."""
    d_query, d_key, d_value = problem.allocate_gradients()
    width = d_key.shape[2]
    sums = results.row_max.new_zeros(*d_key.shape[:2], width + d_value.shape[2])
    without_output = results._replace(output=results.output[..., :0])
    for rows, heads, key_head, part in _attention_parts(problem):
        d_query[rows, heads], _, d_kv = sparse.backward(part, d_output[rows, heads], None, without_output)
        sums[:, key_head] += d_kv[:, 0]
    return d_query, d_key.copy_(sums[..., :width]), d_value.copy_(sums[..., width:])


def loss(problem: BlockLossProblem) -> BlockLossResults:
    """Compute the KL divergence over the selected blocks' keys, and its gradients."""
    assert problem.indices is not None
    total, d_query, d_key = problem.allocate_results()
    for key_head in range(problem.key.shape[1]):
        whole = problem.of_key_head(key_head)
        for rows, keys in _selected_keys(problem.indices[:, key_head], problem.ranges, problem.block_size, problem.key):
            part = whole.of_queries(rows)._replace(indices=keys)
            own, d_own_query, d_own_key, _ = losses.sparse_loss(part, relu=False)
            total += own
            d_query[rows, key_head] = d_own_query[:, 0]
            d_key += d_own_key
    return total, d_query, d_key


def _attention_parts(problem: BlockProblem) -> Iterator[tuple[slice, slice, int, Problem]]:
    """Yield the queries, the heads and the key head of each part, and the part as a problem with single keys."""
    query, key, value, indices, ranges, scale, block_size = problem
    group = query.shape[1] // key.shape[1]
    for key_head in range(key.shape[1]):
        kv = torch.cat([key[:, key_head, None], value[:, key_head, None]], 2).to(accumulation_dtype(key))
        heads, value_columns = slice(key_head * group, (key_head + 1) * group), slice(key.shape[2], kv.shape[2])
        for rows, keys in _selected_keys(indices[:, key_head], ranges, block_size, key):
            own = query[rows, heads]
            yield rows, heads, key_head, Problem(own, own[..., :0], kv, value_columns, keys, scale)


def _selected_keys(indices: Tensor, ranges: Tensor, block_size: int, key: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield runs of queries with the keys of their blocks `[S, K]`, in which -1 marks those that they do not see."""
    size = max(1, min(block_size, len(key)))
    indices = indices[:, : len(key) // size + 1]  # no range holds more blocks
    ends, offsets = to_device(ranges, key.device)[:, 1, None, None], torch.arange(size, device=key.device)
    step = max(1, _SLOTS // (indices.shape[1] * size))
    for start in range(0, len(indices), step):
        rows = slice(start, start + step)
        first = indices[rows, :, None]
        keys = first + offsets
        yield rows, keys.masked_fill_((first < 0) | (keys >= ends[rows]), -1).flatten(1)
