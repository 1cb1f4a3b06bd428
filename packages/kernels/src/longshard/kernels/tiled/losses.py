"""The two indexer losses, with their gradients. Without `relu`, the scores are linear, as a block indexer's are."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..backend import exp_
from ..problems import LossProblem, LossResults, divergence
from ..ranges import RangeTile, longest_range
from .dense import block_logits, by_key_head, key_heads_first, reciprocal
from .tiles import biased_blocks, gatherable, gathered_tiles, scaled_query, shared_key_tiles

_Targets = Iterator[tuple[slice, Tensor | None, Tensor]]
"""A tile's `biased_blocks`, each with its target `[queries, 1, keys]`."""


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


def dense_target(problem: LossProblem) -> Tensor:
    """Return `[S, longest range]`: the probability of each key in a query's range, averaged over the heads."""
    assert problem.ranges is not None
    kv, width = key_heads_first(problem.kv), longest_range(problem.ranges)
    target = kv.new_zeros(len(problem.query), width)
    for tile in shared_key_tiles(problem.ranges, problem.query.shape[1] // len(kv), kv):
        for block, _, values in _computed_targets(problem, tile, kv):
            target[tile.rows].scatter_add_(1, _columns(tile, block, width), values[:, 0])
    return target


def dense_loss(problem: LossProblem, relu: bool = True) -> LossResults:
    """Compute the KL divergence over the key ranges, and its gradients, from both softmaxes' statistics."""
    index_query, index_key, weights, with_gradients, query, _, kv, _, ranges, *_ = problem
    index_maxes, index_sums = problem.index_max, problem.index_sum
    assert ranges is not None and index_maxes is not None and index_sums is not None  # noqa: PT018
    loss, d_query, d_key, d_weights = problem.allocate_results()
    kv, index_key, losses = key_heads_first(kv), index_key.to(loss.dtype), loss.new_zeros(len(query))
    targets = _computed_targets if problem.target is None else _given_targets
    for tile in shared_key_tiles(ranges, max(query.shape[1] // len(kv), index_query.shape[1]), kv):
        index_q, index_weights = index_query[tile.rows].to(loss.dtype), weights[tile.rows, :, None].to(loss.dtype)
        weighted_q = (index_q * index_weights).flatten(0, 1)
        index_max = index_maxes[tile.rows, None, None]
        index_log_sum = index_sums[tile.rows, None, None].clamp_min(1).log()
        for block, bias, values in targets(problem, tile, kv):
            target = values.to(loss.dtype)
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


def _computed_targets(problem: LossProblem, tile: RangeTile, kv: Tensor) -> _Targets:
    (queries, _), heads, groups = tile.ranges.shape, problem.query.shape[1], len(kv)
    q = by_key_head(scaled_query(problem.query, problem.query_rope, tile.rows, problem.scale), groups)
    row_max = by_key_head(problem.row_max[tile.rows, :, None], groups)
    head_weights = 1 / heads if problem.head_weights is None else problem.head_weights[tile.rows]
    factors = reciprocal(problem.row_sum[tile.rows]).to(kv.dtype) * head_weights
    factors = factors.reshape(queries, groups, 1, -1).transpose(0, 1)
    for block, bias in biased_blocks(tile, kv):
        exponentials = exp_(block_logits(q, kv[:, block], bias).sub_(row_max))
        yield block, bias, (factors @ exponentials.unflatten(1, (queries, -1))).sum(0)


def _given_targets(problem: LossProblem, tile: RangeTile, kv: Tensor) -> _Targets:
    assert problem.target is not None
    for block, bias in biased_blocks(tile, kv):
        values = problem.target[tile.rows].gather(1, _columns(tile, block, problem.target.shape[1]))
        yield block, bias, (values if bias is None else values.where(bias == 0, 0))[:, None]


def _columns(tile: RangeTile, block: slice, width: int) -> Tensor:
    """Return `[queries, keys]`: where a block's keys lie in each query's range. Those outside it get any column."""
    keys = torch.arange(block.start, block.stop, device=tile.ranges.device)
    return (keys - tile.ranges[:, :1]).clamp_(0, width - 1)


def _activate_(dots: Tensor, relu: bool) -> Tensor:
    return dots.relu_() if relu else dots


def _through_relu(dots: Tensor, d_scores: Tensor, relu: bool) -> tuple[Tensor, Tensor]:
    """Return the gradients of the weights and of `query . key`, the latter not yet multiplied by the weights.

    `dots` holds `relu(query . key)`, and is overwritten.
    """
    d_weights = torch.bmm(d_scores, dots.mT)[:, 0]
    return d_weights, dots.sign_().mul_(d_scores) if relu else dots.copy_(d_scores)
