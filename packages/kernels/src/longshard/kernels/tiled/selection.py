"""Index scores over key ranges: their top-k, and their softmax statistics."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backend import wide_dtype
from .tiles import RangeTile, Scratch, exp_, range_tiles

_GROUP = 8
"""Keys that one maximum stands for, when a long row is thinned before selection."""
_LANES = 64
"""Products take a multiple of this many keys. A remainder is summed in another order, and equal keys would not tie."""


@torch.library.custom_op("longshard::lightning_indexer", mutates_args=())
def select(query: Tensor, key: Tensor, weights: Tensor, ranges: Tensor, topk: int) -> Tensor:
    indices = query.new_full((len(query), topk), -1, dtype=torch.int32)
    for tile, scores in _scored_tiles(query, key, weights, ranges):
        columns = _best_columns(scores, topk)
        chosen, hidden = columns + tile.span.start, scores.gather(1, columns) == -torch.inf
        if not hidden.is_cpu or hidden.any():
            # A stable sort on the flag keeps the visible keys ascending, and moves the others behind them.
            chosen = chosen.masked_fill_(hidden, -1).gather(1, hidden.argsort(dim=1, stable=True))
        indices[tile.rows, : columns.shape[1]] = chosen
    return indices


@select.register_fake
def _(query: Tensor, key: Tensor, weights: Tensor, ranges: Tensor, topk: int) -> Tensor:
    return query.new_empty(query.shape[0], topk, dtype=torch.int32)


@torch.library.custom_op("longshard::indexer_softmax_stats", mutates_args=())
def softmax_stats(query: Tensor, key: Tensor, weights: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    top, total = _blank_stats(query, key, weights, ranges)
    for tile, scores in _scored_tiles(query, key, weights, ranges):
        best = scores.amax(1)
        top[tile.rows] = best.masked_fill_(best == -torch.inf, 0)
        total[tile.rows] = exp_(scores.sub_(best[:, None])).sum(1)
    return top, total


def _blank_stats(query: Tensor, key: Tensor, weights: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    top = query.new_zeros(query.shape[0], dtype=wide_dtype(query))
    return top, top.clone()


softmax_stats.register_fake(_blank_stats)


def _scored_tiles(query: Tensor, key: Tensor, weights: Tensor, ranges: Tensor) -> Iterator[tuple[RangeTile, Tensor]]:
    """Each tile with its scores `[queries, span]`, -inf where a key is hidden."""
    key = pad(key.to(wide_dtype(key)), (0, 0, 0, _LANES))
    products_buffer = Scratch(key)
    for tile in range_tiles(ranges, query.shape[1], key):
        heads, head_weights = query[tile.rows].to(key.dtype).contiguous(), weights[tile.rows, None].to(key.dtype)
        pieces = []
        for block, bias in tile.blocks(key):
            width = block.stop - block.start
            products = products_buffer(*heads.shape[:2], width + -width % _LANES)
            torch.mm(heads.flatten(0, 1), key.narrow(0, block.start, products.shape[2]).T, out=products.flatten(0, 1))
            scores = torch.bmm(head_weights, products.relu_())[:, 0, :width]
            # Not added: a hidden key must stay hidden even if its score is NaN.
            pieces.append(scores if bias is None else scores.where(bias == 0, bias))
        yield tile, torch.cat(pieces, 1)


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
