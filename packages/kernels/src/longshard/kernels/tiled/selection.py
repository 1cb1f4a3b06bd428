"""The indexer's top-k and its softmax statistics, one tile of queries at a time."""

import torch
from torch import Tensor

from ..backend import IndexerInputs, exp_
from .scores import scored_tiles

_GROUP = 8
"""A long row is first thinned out to the best groups of this many keys."""


def select(indexer: IndexerInputs, ranges: Tensor, indices: Tensor) -> None:
    """Fill `indices` `[S, topk]` with each query's best keys."""
    for tile, scores in scored_tiles(indexer, ranges):
        columns = best_visible(scores, indices.shape[1])
        indices[tile.rows, : columns.shape[1]] = (columns + tile.span.start).masked_fill_(columns < 0, -1)


def best_visible(scores: Tensor, count: int) -> Tensor:
    """Return the columns of each row's highest scores above -inf, ascending, then -1. There are at most `count`."""
    columns = _best_columns(scores, count)
    masked = scores.gather(1, columns) == -torch.inf
    # A stable sort on the flag keeps the visible keys ascending, and moves the others behind them.
    return columns.masked_fill(masked, -1).gather(1, masked.byte().argsort(dim=1, stable=True))


def softmax_stats(indexer: IndexerInputs, ranges: Tensor, row_max: Tensor, row_sum: Tensor, relu: bool = True) -> None:
    """Fill `row_max` and `row_sum` `[S]`."""
    for tile, scores in scored_tiles(indexer, ranges, relu):
        tile_max = scores.amax(1)
        row_max[tile.rows] = tile_max.masked_fill_(tile_max == -torch.inf, 0)
        row_sum[tile.rows] = exp_(scores.sub_(tile_max[:, None])).sum(1)


def _best_columns(scores: Tensor, count: int) -> Tensor:
    """Return the columns of each row's `count` highest scores, in ascending order. Ties go to the earlier column."""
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
    # `topk` breaks ties by the row's length, so give the slots at the threshold to the earliest keys that reach it.
    tied = values == threshold
    earliest = torch.searchsorted((scores == threshold).cumsum(1), tied.cumsum(1))
    return earliest.where(tied, columns).sort(1).values
