"""Attention over gathered keys. A tile holds whole rows, so backward needs neither the output nor its statistics."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..backend import exp_
from ..custom_ops.attention import Attended, Problem, Triple
from .tiles import GatheredTile, gatherable, gathered_tiles, merge_heads, scaled_query, split_heads


def forward(problem: Problem) -> Attended:
    results, table, groups = problem.blank_results(sparse=True), gatherable(problem.table), problem.table.shape[1]
    for tile, heads, keys in _tiles(problem, table):
        logits = tile.logits(heads, keys)
        results.row_max[tile.rows] = row_max = logits.amax(2)
        weights = exp_(logits.sub_(row_max[..., None]))
        results.row_sum[tile.rows] = row_sum = weights.sum(2)
        probabilities = weights.div_(row_sum[..., None])
        results.output[tile.rows] = merge_heads(split_heads(probabilities, groups) @ keys[..., problem.values], groups)
        if problem.with_target:
            results.target[tile.rows] = tile.target(probabilities)
    empty = problem.keys.amax(1, keepdim=True) < 0
    results.row_max.masked_fill_(empty, 0)
    results.row_sum.masked_fill_(empty, 0)
    return results


def backward(problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: Attended) -> Triple:
    """Writes the output again, if it is given a place."""
    d_query, d_query_rope, d_table = problem.blank_gradients()
    table, groups, width = gatherable(problem.table), problem.table.shape[1], problem.query.shape[2]
    sums = torch.zeros_like(table)
    for tile, heads, keys in _tiles(problem, table):
        probabilities, values = split_heads(tile.logits(heads, keys).softmax(2), groups), keys[..., problem.values]
        if results.output.shape[2]:
            results.output[tile.rows] = merge_heads(probabilities @ values, groups)
        d_mixed = split_heads(d_output[tile.rows], groups).to(table.dtype)
        d_probabilities = d_mixed @ values.mT
        delta = torch.linalg.vecdot(d_probabilities, probabilities)[..., None]
        if d_lse is not None:
            delta -= split_heads(d_lse[tile.rows, :, None], groups)
        d_logits, key_columns = d_probabilities.sub_(delta).mul_(probabilities), slice(heads.shape[2])

        d_heads = merge_heads(d_logits @ keys[..., key_columns], groups).mul_(problem.scale)
        d_query[tile.rows], d_query_rope[tile.rows] = d_heads[..., :width], d_heads[..., width:]
        # With both sides as wide as the table, one product gives the key's gradient and the value's.
        factors = table.new_zeros(len(keys), 2, d_logits.shape[1], table.shape[2])
        factors[:, 0, :, key_columns], factors[:, 1, :, problem.values] = split_heads(heads, groups), d_mixed
        tile.scatter_add(sums, torch.cat([d_logits, probabilities], 1).mT @ factors.flatten(1, 2))
    return d_query, d_query_rope, d_table.copy_(sums[1:])


def _tiles(problem: Problem, table: Tensor) -> Iterator[tuple[GatheredTile, Tensor, Tensor]]:
    """Each tile, with its scaled queries and its gathered keys."""
    for tile in gathered_tiles(problem.keys, max(table[0].numel(), 2 * problem.query.shape[1])):
        yield tile, scaled_query(problem.query, problem.query_rope, tile.rows, problem.scale), tile.gather(table)
