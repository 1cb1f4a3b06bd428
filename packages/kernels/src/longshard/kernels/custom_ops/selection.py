"""From index scores, a tile of queries at a time, to their top-k and their softmax statistics."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..backend import Indexer, exp_, wide_dtype
from ..ranges import RangeTile
from .registration import register

Scorer = Callable[[Indexer, Tensor], Iterator[tuple[RangeTile, Tensor]]]
"""Yields each tile of the ranges with its scores `[queries, span]`, which are -inf where a key is hidden.
They are valid until the next tile."""

_INPUTS = "Tensor query, Tensor key, Tensor weights, Tensor ranges"
_GROUP = 8
"""Keys that one maximum stands for, when a long row is thinned before selection."""


def register_selection(name: str, scored_tiles: Scorer) -> Callable[..., Tensor]:
    def select(query: Tensor, key: Tensor, weights: Tensor, ranges: Tensor, topk: int) -> Tensor:
        indices = _blank_indices(query, key, weights, ranges, topk)
        for tile, scores in scored_tiles(Indexer(query, key, weights), ranges):
            columns = _best_columns(scores, topk)
            chosen, hidden = columns + tile.span.start, scores.gather(1, columns) == -torch.inf
            if not hidden.is_cpu or hidden.any():
                # A stable sort on the flag keeps the visible keys ascending, and moves the others behind them.
                chosen = chosen.masked_fill_(hidden, -1).gather(1, hidden.byte().argsort(dim=1, stable=True))
            indices[tile.rows, : columns.shape[1]] = chosen
        return indices

    return register(name, f"({_INPUTS}, int topk) -> Tensor", select, _blank_indices)


def register_stats(name: str, scored_tiles: Scorer) -> Callable[..., tuple[Tensor, Tensor]]:
    def softmax_stats(query: Tensor, key: Tensor, weights: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
        top, total = _blank_stats(query, key, weights, ranges)
        for tile, scores in scored_tiles(Indexer(query, key, weights), ranges):
            best = scores.amax(1)
            top[tile.rows] = best.masked_fill_(best == -torch.inf, 0)
            total[tile.rows] = exp_(scores.sub_(best[:, None])).sum(1)
        return top, total

    return register(name, f"({_INPUTS}) -> (Tensor, Tensor)", softmax_stats, _blank_stats)


def _blank_indices(query: Tensor, key: Tensor, weights: Tensor, ranges: Tensor, topk: int) -> Tensor:
    return query.new_full((query.shape[0], topk), -1, dtype=torch.int32)


def _blank_stats(query: Tensor, key: Tensor, weights: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    top = query.new_zeros(query.shape[0], dtype=wide_dtype(query))
    return top, top.clone()


def _best_columns(scores: Tensor, count: int) -> Tensor:
    """The columns of each row's `count` highest scores, ascending; of equal scores, the earliest."""
    queries, width = scores.shape
    if width <= count:
        return torch.arange(width, device=scores.device).expand(queries, width)
    if width > 2 * _GROUP * count:
        # The best keys all lie in the groups with the best maxima, under the same tie rule.
        whole = width // _GROUP * _GROUP
        groups = _best_columns(torch.max_pool1d(scores[:, :whole], _GROUP), count)
        members = (groups[..., None] * _GROUP + torch.arange(_GROUP, device=scores.device)).flatten(1)
        candidates = torch.cat([members, torch.arange(whole, width, device=scores.device).expand(queries, -1)], 1)
        return candidates.gather(1, _best_columns(scores.gather(1, candidates), count))
    values, columns = scores.topk(count, dim=1, sorted=False)
    threshold = values.amin(1, keepdim=True)
    # Without a tie at the threshold, a mask lists the keys in order, which spares a CPU the sort.
    if scores.is_cpu and not threshold.isnan().any():
        reached = (scores >= threshold).flatten().nonzero()
        if len(reached) == queries * count:
            return reached.view(queries, count) % width
    # `topk` breaks ties by the row's length, so give the slots at the threshold to the earliest keys that reach it.
    tied = values == threshold
    earliest = torch.searchsorted((scores == threshold).cumsum(1), tied.cumsum(1))
    return earliest.where(tied, columns).sort(1).values
