"""Attention over gathered keys. A tile holds whole rows, so backward needs neither the output nor its statistics."""

import torch
from torch import Tensor

from ..backend import exp_
from ..custom_ops.attention import Attended, Problem, Triple
from .tiles import Scratch, Table, gathered_tiles, merge_heads, scaled_query, split_heads


def forward(problem: Problem) -> Attended:
    query, query_rope, table, values, indices, scale, with_target = problem
    output, row_max, row_sum, residual, target = problem.blank_results(sparse=True)
    rows, groups = Table(table), table.shape[1]
    count = query.shape[1] // groups
    logits_buffer, acc_buffer = Scratch(row_max), Scratch(row_max)
    # A CPU's product would copy the key's columns out, which takes longer than mixing the rope's along.
    mixes = slice(0, table.shape[2]) if table.is_cpu and values.start == 0 else values
    for shared in gathered_tiles(indices, groups * table.shape[2], groups * count):
        tile = shared.for_key_heads(groups)
        heads = split_heads(scaled_query(query, query_rope, tile.rows, scale), groups)
        logits = logits_buffer(len(heads), count, tile.slots.shape[1])
        acc, beta = acc_buffer(len(heads), count, mixes.stop - mixes.start), tile.write_bias(logits)
        for slots, some_heads, some_logits, some_acc in tile.pieces(heads, logits, acc):
            keys = rows.gather(slots)
            some_logits.baddbmm_(some_heads, keys[..., : heads.shape[2]].mT, beta=beta)
            torch.bmm(some_logits.softmax(2), keys[..., mixes], out=some_acc)
        acc, logits = merge_heads(acc, groups), merge_heads(logits, groups)
        output[tile.rows], row_max[tile.rows] = acc[..., : output.shape[2]], logits.amax(2)
        row_sum[tile.rows] = exp_(logits.sub_(row_max[tile.rows, :, None])).sum(2)
        if with_target:
            shares = row_sum[tile.rows, None].reciprocal().div_(query.shape[1])
            part = shared.zero_unused_(torch.bmm(shares, logits))[:, 0]
            target[tile.rows, : part.shape[1]], target[tile.rows, part.shape[1] :] = part, 0
    empty = indices.amax(1, keepdim=True) < 0
    return Attended(output, row_max.masked_fill_(empty, 0), row_sum.masked_fill_(empty, 0), residual, target)


def backward(problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: Attended) -> Triple:
    """Writes the output again, if it is given a place: that takes less time than keeping it."""
    query, query_rope, table, values, indices, scale, _ = problem
    output = results.output if results.output.shape[2] else None
    d_query, d_query_rope, d_table = problem.blank_gradients()
    rows, groups = Table(table), table.shape[1]
    count, width = query.shape[1] // groups, query.shape[2]
    d_rows, key_width = torch.zeros_like(rows.values), width + query_rope.shape[2]
    factors_buffer, products_buffer, d_heads_buffer = Scratch(d_rows), Scratch(d_rows), Scratch(d_rows)
    for shared in gathered_tiles(indices, groups * table.shape[2], 2 * groups * count):
        tile = shared.for_key_heads(groups)
        # With the output's gradient stacked under the queries, one product with the keys gives the logits and the
        # probabilities' gradient, and one product with their two gradients gives the key's and the value's.
        queries, keys_each = tile.slots.shape
        factors, products = (
            factors_buffer(queries, 2 * count, table.shape[2]),
            products_buffer(queries, 2 * count, keys_each),
        )
        factors[:, :count, :key_width] = split_heads(scaled_query(query, query_rope, tile.rows, scale), groups)
        factors[:, count:, values] = split_heads(d_output[tile.rows], groups)
        if beta := tile.write_bias(products[:, :count]):
            products[:, count:] = 0
        d_heads = d_heads_buffer(queries, count * (1 if output is None else 2), table.shape[2])
        extra = [] if d_lse is None else [split_heads(d_lse[tile.rows, :, None], groups)]
        pieces = tile.pieces(factors, products, products[:, :count], products[:, count:], d_heads, *extra)
        for slots, some_factors, some_products, logits, d_probabilities, some_d_heads, *some_d_lse in pieces:
            keys = rows.gather(slots)
            some_products.baddbmm_(some_factors, keys.mT, beta=beta)
            probabilities = logits.softmax(2)
            d_logits = torch._softmax_backward_data(d_probabilities, probabilities, 2, keys.dtype)
            if some_d_lse:
                d_logits.addcmul_(probabilities, some_d_lse[0])
            both = torch.cat([d_logits, probabilities], 1, out=some_products)
            torch.bmm(d_logits if output is None else both, keys, out=some_d_heads)
            d_keys = torch.bmm(both.mT, some_factors, out=keys)
            d_rows.index_add_(0, slots.view(-1), d_keys.flatten(0, 1))
        if output is not None:
            output[tile.rows] = merge_heads(d_heads[:, count:, values], groups)
        d_heads = merge_heads(d_heads[:, :count].mul_(scale), groups)
        d_query[tile.rows], d_query_rope[tile.rows] = d_heads[..., :width], d_heads[..., width:key_width]
    return d_query, d_query_rope, d_table.copy_(d_rows[groups:].view(table.shape))
