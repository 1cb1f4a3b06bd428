"""The two indexer losses, with their gradients."""

import torch
from torch import Tensor

from ..backend import exp_
from ..custom_ops.losses import LossProblem, Results, divergence
from .dense import block_logits, by_key_head, key_heads_first, reciprocal
from .tiles import (
    GatheredTile,
    Scratch,
    Table,
    biased_blocks,
    gathered_tiles,
    merge_heads,
    scaled_query,
    shared_key_tiles,
    split_heads,
)


def sparse_loss(problem: LossProblem) -> Results:
    index_query, index_key, weights, with_gradients, query, _, table, _, _, indices, *_ = problem
    assert indices is not None
    loss, d_query, d_key, d_weights = problem.blank_results()
    rows, index_rows, width = Table(table), Table(index_key[:, None]), table.shape[1] * table.shape[2]
    d_rows, losses = torch.zeros_like(index_rows.values), loss.new_zeros(len(query))
    logits_buffer, narrower = Scratch(rows.values), max(1, width // max(1, *index_query.shape[1:]))
    for tile in gathered_tiles(indices, max(width, index_key.shape[1]), max(query.shape[1], index_query.shape[1])):
        target = _sparse_target(problem, tile, rows, logits_buffer).to(loss.dtype)
        scores = target.new_empty(target.shape)
        beta = tile.write_bias(scores)
        index_side = (index_query[tile.rows].to(loss.dtype), weights[tile.rows, :, None].to(loss.dtype))
        results = (d_query[tile.rows], d_weights[tile.rows]) * with_gradients
        pieces = tile.pieces(*index_side, target, scores, *results, times=narrower)
        for slots, heads, head_weights, some_target, some_scores, *gradients in pieces:
            keys = index_rows.gather(slots)
            products = torch.bmm(heads, keys.mT).relu_()
            some_scores.baddbmm_(head_weights.mT, products, beta=beta)
            if gradients:
                # A query without keys has a uniform softmax and no target, but all its products are zero.
                gradients[1][:], d_products = _through_relu(products, some_scores.softmax(2).sub_(some_target))
                torch.bmm(d_products, keys, out=gradients[0]).mul_(head_weights)
                d_keys = torch.bmm(d_products.mT, heads * head_weights, out=keys)
                d_rows.index_add_(0, slots.view(-1), d_keys.flatten(0, 1))
        losses[tile.rows] = divergence(target, scores.log_softmax(2))[:, 0]
    return losses.sum(), d_query, d_key.copy_(d_rows[1 : 1 + len(d_key)]), d_weights


def _sparse_target(problem: LossProblem, tile: GatheredTile, rows: Table, buffer: Scratch) -> Tensor:
    """`[queries, 1, slots]`."""
    if problem.target is not None:
        return problem.target[tile.rows, None, : tile.slots.shape[1]]
    groups = problem.table.shape[1]
    grouped = tile.for_key_heads(groups)
    heads = split_heads(scaled_query(problem.query, problem.query_rope, tile.rows, problem.scale), groups)
    logits = buffer(*heads.shape[:2], tile.slots.shape[1])
    beta = grouped.write_bias(logits)
    for slots, some_heads, some_logits in grouped.pieces(heads, logits):
        some_logits.baddbmm_(some_heads, rows.gather(slots).mT, beta=beta)
    # A tile holds whole rows, and their fused softmax is faster than one rebuilt from the statistics.
    probabilities = merge_heads(logits, groups).softmax(2)
    if problem.head_weights is None:
        return tile.zero_unused_(probabilities.mean(1, keepdim=True))
    return tile.zero_unused_(torch.bmm(problem.head_weights[tile.rows, None], probabilities))


def dense_loss(problem: LossProblem) -> Results:
    index_query, index_key, weights, with_gradients, query, query_rope, table, scale, ranges, *_ = problem
    row_maxes, row_sums, index_maxes, index_sums = (
        problem.row_max,
        problem.row_sum,
        problem.index_max,
        problem.index_sum,
    )
    assert ranges is not None and index_maxes is not None and index_sums is not None  # noqa: PT018
    loss, d_query, d_key, d_weights = problem.blank_results()
    table, index_key = key_heads_first(table), index_key.to(loss.dtype)
    count, groups, losses = query.shape[1], len(table), loss.new_zeros(len(query))
    logits_buffer, products_buffer = Scratch(table), Scratch(loss)
    for tile in shared_key_tiles(ranges, max(count // groups, index_query.shape[1]), table):
        attention_heads = by_key_head(scaled_query(query, query_rope, tile.rows, scale), groups)
        row_max = by_key_head(row_maxes[tile.rows, :, None], groups)
        queries = len(tile.ranges)
        share = 1 / count if problem.head_weights is None else problem.head_weights[tile.rows]
        shares = (
            (reciprocal(row_sums[tile.rows]).to(table.dtype) * share).reshape(queries, groups, 1, -1).transpose(0, 1)
        )
        heads, head_weights = index_query[tile.rows].to(loss.dtype), weights[tile.rows, :, None].to(loss.dtype)
        weighted_heads = (heads * head_weights).flatten(0, 1)
        index_max, index_log_sum = (
            index_maxes[tile.rows, None, None],
            index_sums[tile.rows, None, None].clamp_min(1).log(),
        )
        for block, bias in biased_blocks(tile, table):
            logits = block_logits(attention_heads, table[:, block], bias, logits_buffer)
            target = (shares @ exp_(logits.sub_(row_max)).unflatten(1, (queries, -1))).sum(0).to(loss.dtype)
            products = products_buffer(*heads.shape[:2], target.shape[2])
            torch.mm(heads.flatten(0, 1), index_key[block].T, out=products.flatten(0, 1))
            log_predicted = torch.bmm(head_weights.mT, products.relu_()).sub_(index_max).sub_(index_log_sum)
            losses[tile.rows] += divergence(target, log_predicted)[:, 0]
            if with_gradients:
                d_scores = exp_(log_predicted if bias is None else log_predicted.add_(bias[:, None])).sub_(target)
                d_head_weights, d_products = _through_relu(products, d_scores)
                d_weights[tile.rows] += d_head_weights
                d_query[tile.rows].flatten(0, 1).addmm_(d_products.flatten(0, 1), index_key[block])
                d_key[block].addmm_(d_products.flatten(0, 1).T, weighted_heads)
        if with_gradients:
            d_query[tile.rows] *= head_weights
    return losses.sum(), d_query, d_key, d_weights


def _through_relu(products: Tensor, d_scores: Tensor) -> tuple[Tensor, Tensor]:
    """The head weights' gradient, and that of `query . key` short of those weights. Overwrites `products`."""
    d_weights = torch.bmm(d_scores, products.mT)[:, 0]
    return d_weights, products.sign_().mul_(d_scores)
