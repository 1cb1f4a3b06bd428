"""Index scores and the two losses, for one tile of queries at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..backend import Indexer
from ..custom_ops.losses import LossProblem, Results, divergence
from ..ranges import RangeTile, range_tiles
from . import indexer_kernels as kernels
from .accumulator import Accumulator, norms
from .attention import target
from .launching import Budget, Slots, launch, padded, plan

TILE = 2**26
"""The most (query, slot) scores in memory at once."""
_PROGRAMS = 1024
"""Enough to fill a GPU."""


def scored_tiles(indexer: Indexer, ranges: Tensor) -> Iterator[tuple[RangeTile, Tensor]]:
    indexer = Indexer(*(tensor.contiguous() for tensor in indexer))
    for tile in range_tiles(ranges, _tile_queries(len(indexer.key)), indexer.key.device):
        yield tile, _scores(indexer, Slots.of_ranges(tile.ranges, indexer.key.device), tile.rows, tile.span)


def loss(problem: LossProblem) -> Results:
    total, d_query, d_key, d_weights = problem.blank_results()
    indexer = Indexer(*(tensor.contiguous() for tensor in problem[:3]))
    # A query's scores have gradients whose magnitudes add up to 2 at most.
    sums = Accumulator(d_key, lambda: 2 * (indexer.weights.abs() * norms(indexer.query)).sum())
    for slots, rows, span in _loss_tiles(problem):
        wanted = target(problem, slots, rows, span, TILE)
        # Finite, so that a query without keys yields no NaN. Its target is zero, and the kernel sees no key of it.
        scores = _scores(indexer, slots, rows, span).clamp_min_(-1e38)
        if problem.index_top is None or problem.index_total is None:
            log_predicted = scores.log_softmax(1)
        else:  # the keys may be one block of those that the softmax covers
            log_total = problem.index_total[rows, None].clamp_min(1).log()
            log_predicted = scores.sub_(problem.index_top[rows, None]).sub_(log_total)
        total += divergence(wanted, log_predicted).sum()
        if problem.with_gradients:
            width = padded(indexer.key.shape[1])
            chosen = plan(slots, indexer.query.shape[1], 1, Budget(2 * width, width, width, width), all_heads=True)
            results = {"d_query": d_query[rows], "d_key": sums.sums, "unit": sums.unit, "d_weights": d_weights[rows]}
            d_scores = log_predicted.exp_().sub_(wanted)
            launch(kernels.gradients, chosen, slots, **_inputs(indexer, rows, span), d_scores=d_scores, **results)
    return total, d_query, sums.result(), d_weights


def _loss_tiles(problem: LossProblem) -> Iterator[tuple[Slots, slice, range]]:
    device = problem.query.device
    if problem.indices is not None:
        slots, topk = Slots.of_indices(problem.indices), problem.indices.shape[1]
        step = _tile_queries(topk)
        for first in range(0, len(problem.query), step):
            yield slots.part(slice(first, first + step)), slice(first, first + step), range(topk)
    elif problem.ranges is not None:
        for tile in range_tiles(problem.ranges, _tile_queries(len(problem.table)), device):
            yield Slots.of_ranges(tile.ranges, device), tile.rows, tile.span


def _tile_queries(scores_each: int) -> int:
    # A multiple of 16 keeps every tile's pointers aligned alike, and so one compiled kernel serves them all.
    return max(1, TILE // max(1, scores_each) // 16) * 16


def _scores(indexer: Indexer, slots: Slots, rows: slice, span: range) -> Tensor:
    results = indexer.key.new_full((len(slots.ranges), len(span)), -torch.inf, dtype=torch.float32)
    width = padded(indexer.key.shape[1])
    chosen = plan(slots, indexer.query.shape[1], 1, Budget(width, width, 0), all_heads=True)
    splits = max(1, min(_PROGRAMS * chosen.queries // len(results), len(span) // (8 * chosen.blocks.keys)))
    launch(kernels.scores, chosen._replace(splits=splits), slots, **_inputs(indexer, rows, span), results=results)
    return results


def _inputs(indexer: Indexer, rows: slice, span: range) -> dict[str, Tensor | float]:
    _, heads, width = indexer.query.shape
    tensors = {"query": indexer.query[rows], "key": indexer.key, "weights": indexer.weights[rows]}
    return {**tensors, "origin": span.start, "span": len(span), "N": heads, "D": width, "DP": padded(width)}
