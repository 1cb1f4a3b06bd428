"""The two indexer losses, with their gradients."""

import torch
from torch import Tensor

from ..backend import exp_
from ..custom_ops.losses import LossProblem, Results, divergence
from .dense import block_logits, by_key_head, key_heads_first, reciprocal
from .tiles import biased_blocks, gatherable, gathered_tiles, scaled_query, shared_key_tiles


def sparse_loss(problem: LossProblem) -> Results:
    index_query, index_key, weights, with_gradients, query, query_rope, table, scale, _, indices, *_ = problem
    assert indices is not None
    loss, d_query, d_key, d_weights = problem.blank_results()
    table, index_table = gatherable(table), gatherable(index_key[:, None])
    sums, losses = torch.zeros_like(index_table), loss.new_zeros(len(query))
    for tile in gathered_tiles(indices, max(table[0].numel(), query.shape[1], *index_query.shape[1:])):
        if problem.target is None:
            logits = tile.logits(scaled_query(query, query_rope, tile.rows, scale), tile.gather(table))
            target = tile.target(logits.softmax(2), problem.head_weights)[:, None].to(loss.dtype)
        else:
            target = problem.target[tile.rows].masked_fill(tile.slots == 0, 0)[:, None].to(loss.dtype)
        heads, head_weights = index_query[tile.rows].to(loss.dtype), weights[tile.rows, :, None].to(loss.dtype)
        keys = tile.gather(index_table)
        products = (heads @ keys.mT).relu_()
        scores = tile.hide_unused_(head_weights.mT @ products)
        losses[tile.rows] = divergence(target, scores.log_softmax(2))[:, 0]
        if with_gradients:
            d_scores = scores.softmax(2).mul_(target.sum(2, keepdim=True)).sub_(target)
            d_weights[tile.rows], d_products = _through_relu(products, d_scores)
            d_query[tile.rows] = (d_products @ keys).mul_(head_weights)
            tile.scatter_add(sums, d_products.mT @ (heads * head_weights))
    return losses.sum(), d_query, d_key.copy_(sums[1 : 1 + len(d_key), 0]), d_weights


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
            logits = block_logits(attention_heads, table[:, block], bias)
            target = (shares @ exp_(logits.sub_(row_max)).unflatten(1, (queries, -1))).sum(0).to(loss.dtype)
            products = (heads @ index_key[block].T).relu_()
            log_predicted = torch.bmm(head_weights.mT, products).sub_(index_max).sub_(index_log_sum)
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
