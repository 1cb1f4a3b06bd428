"""Index scores over key ranges."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backend import Indexer, wide_dtype
from ..ranges import RangeTile
from .tiles import biased_blocks, shared_key_tiles

_LANES = 64
"""Products take a multiple of this many keys. A remainder is summed in another order, and equal keys would not tie."""


def scored_tiles(indexer: Indexer, ranges: Tensor) -> Iterator[tuple[RangeTile, Tensor]]:
    """Each tile with its scores `[queries, span]`, which are -inf for a hidden key."""
    query, key, weights = indexer
    key = pad(key.to(wide_dtype(key)), (0, 0, 0, _LANES))
    for tile in shared_key_tiles(ranges, query.shape[1], key):
        heads, head_weights = query[tile.rows].to(key.dtype).contiguous(), weights[tile.rows, None].to(key.dtype)
        scores = key.new_empty(len(heads), len(tile.span))
        for block, bias in biased_blocks(tile, key):
            width = block.stop - block.start
            products = heads @ key.narrow(0, block.start, width + -width % _LANES).T
            sums = torch.bmm(head_weights, products.relu_())[:, 0, :width]
            # Not added: a hidden key must stay hidden even if its score is NaN.
            scores.narrow(1, block.start - tile.span.start, width).copy_(
                sums if bias is None else sums.where(bias == 0, bias)
            )
        yield tile, scores
