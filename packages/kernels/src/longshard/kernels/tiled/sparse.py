"""Sparse attention on gathered keys. A tile holds whole rows, so backward needs neither the output nor statistics."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..backend import exp_
from ..problems import AttentionGradients, ForwardResults, Problem
from .tiles import GatheredTile, gatherable, gathered_tiles, merge_heads, scaled_query, split_heads


def forward(problem: Problem) -> ForwardResults:
    """Compute `softmax(logits) @ value` and the softmax's statistics, and the target if that is wanted."""
    results, kv, groups = problem.allocate_results(sparse=True), gatherable(problem.kv), problem.kv.shape[1]
    for tile, q, keys in _tiles(problem, kv):
        logits = tile.logits(q, keys)
        results.row_max[tile.rows] = row_max = logits.amax(2)
        exponentials = exp_(logits.sub_(row_max[..., None]))
        results.row_sum[tile.rows] = row_sum = exponentials.sum(2)
        probabilities = exponentials.div_(row_sum[..., None])
        results.output[tile.rows] = merge_heads(
            split_heads(probabilities, groups) @ keys[..., problem.value_columns], groups
        )
        if problem.with_target:
            results.target[tile.rows] = tile.target(probabilities)
    empty = problem.indices_or_ranges.amax(1, keepdim=True) < 0
    results.row_max.masked_fill_(empty, 0)
    results.row_sum.masked_fill_(empty, 0)
    return results


def backward(problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: ForwardResults) -> AttentionGradients:
    """Compute the gradients. If `results.output` has a width, the output is recomputed into it."""
    d_query, d_query_rope, d_kv = problem.allocate_gradients()
    kv, groups, width = gatherable(problem.kv), problem.kv.shape[1], problem.query.shape[2]
    sums = torch.zeros_like(kv)
    for tile, q, keys in _tiles(problem, kv):
        probabilities, values = split_heads(tile.logits(q, keys).softmax(2), groups), keys[..., problem.value_columns]
        if results.output.shape[2]:
            results.output[tile.rows] = merge_heads(probabilities @ values, groups)
        d_acc = split_heads(d_output[tile.rows], groups).to(kv.dtype)
        d_probabilities = d_acc @ values.mT
        delta = torch.linalg.vecdot(d_probabilities, probabilities)[..., None]
        if d_lse is not None:
            delta -= split_heads(d_lse[tile.rows, :, None], groups)
        d_logits, key_columns = d_probabilities.sub_(delta).mul_(probabilities), slice(q.shape[2])

        d_q = merge_heads(d_logits @ keys[..., key_columns], groups).mul_(problem.scale)
        d_query[tile.rows], d_query_rope[tile.rows] = d_q[..., :width], d_q[..., width:]
        # With both operands as wide as `kv`, one matmul gives the key's gradient and the value's.
        factors = kv.new_zeros(len(keys), 2, d_logits.shape[1], kv.shape[2])
        factors[:, 0, :, key_columns], factors[:, 1, :, problem.value_columns] = split_heads(q, groups), d_acc
        tile.scatter_add(sums, torch.cat([d_logits, probabilities], 1).mT @ factors.flatten(1, 2))
    return d_query, d_query_rope, d_kv.copy_(sums[1:])


def _tiles(problem: Problem, kv: Tensor) -> Iterator[tuple[GatheredTile, Tensor, Tensor]]:
    """Yield each tile with its scaled queries and its gathered keys."""
    for tile in gathered_tiles(problem.indices_or_ranges, max(kv[0].numel(), 2 * problem.query.shape[1])):
        yield tile, scaled_query(problem.query, problem.query_rope, tile.rows, problem.scale), tile.gather(kv)
