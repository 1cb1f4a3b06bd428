"""Attention over gathered keys. A tile holds whole rows, so backward needs neither the output nor its statistics."""

import torch
from torch import Tensor

from .attention_ops import Problem, Triple, register
from .tiles import GatheredTile, Scratch, Table, gathered_tiles, scaled_query


def gathered_logits(heads: Tensor, gathered: Tensor, tile: GatheredTile) -> Tensor:
    """`[queries, N, keys]`, from scaled queries and their rows of the table."""
    return tile.masked_product(heads, gathered[..., : heads.shape[2]].mT)


def _forward(problem: Problem) -> Triple:
    query, query_rope, table, values, indices, scale = problem
    output, top, total = problem.blank_results()
    rows = Table(table[:, 0])
    for tile in gathered_tiles(indices, table.shape[2] + query.shape[1]):
        gathered = rows.gather(tile)
        logits = gathered_logits(scaled_query(query, query_rope, tile.rows, scale), gathered, tile)
        probabilities = logits.softmax(2)
        output[tile.rows] = torch.bmm(probabilities, gathered[..., values])
        torch.amax(logits, 2, out=top[tile.rows])
        torch.amax(probabilities, 2, out=total[tile.rows])
    # The largest probability is exp(0) over the sum.
    empty = indices.amax(1, keepdim=True) < 0
    return output, top.masked_fill_(empty, 0), total.reciprocal_().masked_fill_(empty, 0)


def _backward(problem: Problem, d_output: Tensor) -> Triple:
    query, query_rope, table, values, indices, scale = problem
    rows = Table(table[:, 0])
    d_query, d_query_rope = query.new_empty(query.shape), query_rope.new_empty(query_rope.shape)
    d_rows = torch.zeros_like(rows.values)
    count, width = query.shape[1:]
    key_width = width + query_rope.shape[2]
    factors_buffer = Scratch(d_rows)
    for tile in gathered_tiles(indices, table.shape[2] + count):
        gathered = rows.gather(tile)
        heads, d_heads = scaled_query(query, query_rope, tile.rows, scale), d_output[tile.rows].to(d_rows.dtype)
        probabilities = gathered_logits(heads, gathered, tile).softmax(2)
        d_probabilities = torch.bmm(d_heads.contiguous(), gathered[..., values].mT)
        d_logits = torch.ops.aten._softmax_backward_data(d_probabilities, probabilities, 2, heads.dtype)

        d_joined = torch.bmm(d_logits, gathered[..., :key_width]).mul_(scale)
        d_query[tile.rows], d_query_rope[tile.rows] = d_joined[..., :width], d_joined[..., width:]

        # One product gives the key's and the value's gradient, and overwrites the rows that are no longer needed.
        factors = factors_buffer(len(heads), 2 * count, table.shape[2])
        factors[:, :count, :key_width] = heads
        factors[:, count:, values] = d_heads
        torch.bmm(torch.cat([d_logits, probabilities], 1).mT, factors, out=gathered)
        d_rows.index_add_(0, tile.slots.flatten(), gathered.flatten(0, 1))
    return d_query, d_query_rope, d_rows[1:, None].to(table.dtype, copy=True)


attend = register("sparse_attention", _forward, _backward, keep_results=False)
