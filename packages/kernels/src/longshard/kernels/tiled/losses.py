"""The two indexer losses, with their gradients. Without `relu`, the scores are linear, as a block indexer's are."""

import torch
from torch import Tensor

from ..backend import exp_
from ..problems import LossProblem, LossResults, divergence
from .dense import block_logits, by_key_head, key_heads_first, reciprocal
from .tiles import biased_blocks, gatherable, gathered_tiles, scaled_query, shared_key_tiles


def sparse_loss(problem: LossProblem, relu: bool = True) -> LossResults:
    """Compute the KL divergence over the selected keys, and its gradients."""
    index_query, index_key, weights, with_gradients, query, query_rope, kv, scale, _, indices, *_ = problem
    assert indices is not None
    loss, d_query, d_key, d_weights = problem.allocate_results()
    kv, index_keys = gatherable(kv), gatherable(index_key[:, None])
    sums, losses = torch.zeros_like(index_keys), loss.new_zeros(len(query))
    for tile in gathered_tiles(indices, max(kv[0].numel(), query.shape[1], *index_query.shape[1:])):
        if problem.target is None:
            logits = tile.logits(scaled_query(query, query_rope, tile.rows, scale), tile.gather(kv))
            target = tile.target(logits.softmax(2), problem.head_weights)[:, None].to(loss.dtype)
        else:
            target = problem.target[tile.rows].masked_fill(tile.slots == 0, 0)[:, None].to(loss.dtype)
        index_q, index_weights = index_query[tile.rows].to(loss.dtype), weights[tile.rows, :, None].to(loss.dtype)
        keys = tile.gather(index_keys)
        dots = _activate_(index_q @ keys.mT, relu)
        scores = tile.mask_unused_(index_weights.mT @ dots)
        losses[tile.rows] = divergence(target, scores.log_softmax(2))[:, 0]
        if with_gradients:
            d_scores = scores.softmax(2).mul_(target.sum(2, keepdim=True)).sub_(target)
            d_weights[tile.rows], d_dots = _through_relu(dots, d_scores, relu)
            d_query[tile.rows] = (d_dots @ keys).mul_(index_weights)
            tile.scatter_add(sums, d_dots.mT @ (index_q * index_weights))
    return losses.sum(), d_query, d_key.copy_(sums[1 : 1 + len(d_key), 0]), d_weights


def dense_loss(problem: LossProblem, relu: bool = True) -> LossResults:
    """Compute the KL divergence over the key ranges, and its gradients, from both softmaxes' statistics."""
    index_query, index_key, weights, with_gradients, query, query_rope, kv, scale, ranges, *_ = problem
    row_maxes = problem.row_max
    row_sums = problem.row_sum
    index_maxes = problem.index_max
    index_sums = problem.index_sum
    assert ranges is not None and index_maxes is not None and index_sums is not None  # noqa: PT018
    loss, d_query, d_key, d_weights = problem.allocate_results()
    kv, index_key = key_heads_first(kv), index_key.to(loss.dtype)
    heads, groups, losses = query.shape[1], len(kv), loss.new_zeros(len(query))
    for tile in shared_key_tiles(ranges, max(heads // groups, index_query.shape[1]), kv):
        q = by_key_head(scaled_query(query, query_rope, tile.rows, scale), groups)
        row_max = by_key_head(row_maxes[tile.rows, :, None], groups)
        queries = len(tile.ranges)
        head_weights = 1 / heads if problem.head_weights is None else problem.head_weights[tile.rows]
        head_factors = (
            (reciprocal(row_sums[tile.rows]).to(kv.dtype) * head_weights)
            .reshape(queries, groups, 1, -1)
            .transpose(0, 1)
        )
        index_q, index_weights = index_query[tile.rows].to(loss.dtype), weights[tile.rows, :, None].to(loss.dtype)
        weighted_q = (index_q * index_weights).flatten(0, 1)
        index_max = index_maxes[tile.rows, None, None]
        index_log_sum = index_sums[tile.rows, None, None].clamp_min(1).log()
        for block, bias in biased_blocks(tile, kv):
            logits = block_logits(q, kv[:, block], bias)
            target = (head_factors @ exp_(logits.sub_(row_max)).unflatten(1, (queries, -1))).sum(0).to(loss.dtype)
            dots = _activate_(index_q @ index_key[block].T, relu)
            log_predicted = torch.bmm(index_weights.mT, dots).sub_(index_max).sub_(index_log_sum)
            losses[tile.rows] += divergence(target, log_predicted)[:, 0]
            if with_gradients:
                d_scores = exp_(log_predicted if bias is None else log_predicted.add_(bias[:, None])).sub_(target)
                d_tile_weights, d_dots = _through_relu(dots, d_scores, relu)
                d_weights[tile.rows] += d_tile_weights
                d_query[tile.rows].flatten(0, 1).addmm_(d_dots.flatten(0, 1), index_key[block])
                d_key[block].addmm_(d_dots.flatten(0, 1).T, weighted_q)
        if with_gradients:
            d_query[tile.rows] *= index_weights
    return losses.sum(), d_query, d_key, d_weights


def _activate_(dots: Tensor, relu: bool) -> Tensor:
    return dots.relu_() if relu else dots


def _through_relu(dots: Tensor, d_scores: Tensor, relu: bool) -> tuple[Tensor, Tensor]:
    """Return the gradients of the weights and of `query . key`, the latter not yet multiplied by the weights.

    `dots` holds `relu(query . key)`, and is overwritten.
    """
    d_weights = torch.bmm(d_scores, dots.mT)[:, 0]
    return d_weights, dots.sign_().mul_(d_scores) if relu else dots.copy_(d_scores)
