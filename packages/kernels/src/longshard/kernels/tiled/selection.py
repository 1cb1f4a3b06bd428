"""From index scores, a tile of queries at a time, to their top-k and their softmax statistics."""

import torch
from torch import Tensor

from ..backend import Indexer, exp_
from .scores import scored_tiles

_GROUP = 8
"""Keys that one maximum stands for, when a long row is thinned before selection."""


def select(indexer: Indexer, ranges: Tensor, indices: Tensor) -> None:
    for tile, scores in scored_tiles(indexer, ranges):
        columns = _best_columns(scores, indices.shape[1])
        chosen, hidden = columns + tile.span.start, scores.gather(1, columns) == -torch.inf
        # A stable sort on the flag keeps the visible keys ascending, and moves the others behind them.
        chosen = chosen.masked_fill_(hidden, -1).gather(1, hidden.byte().argsort(dim=1, stable=True))
        indices[tile.rows, : columns.shape[1]] = chosen


def softmax_stats(indexer: Indexer, ranges: Tensor, row_max: Tensor, row_sum: Tensor) -> None:
    for tile, scores in scored_tiles(indexer, ranges):
        best = scores.amax(1)
        row_max[tile.rows] = best.masked_fill_(best == -torch.inf, 0)
        row_sum[tile.rows] = exp_(scores.sub_(best[:, None])).sum(1)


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
    # `topk` breaks ties by the row's length, so give the slots at the threshold to the earliest keys that reach it.
    tied = values == threshold
    earliest = torch.searchsorted((scores == threshold).cumsum(1), tied.cumsum(1))
    return earliest.where(tied, columns).sort(1).values
