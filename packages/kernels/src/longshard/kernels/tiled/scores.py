"""Compute the index scores over key ranges."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backend import IndexerInputs, accumulation_dtype
from ..ranges import RangeTile
from .tiles import biased_blocks, shared_key_tiles

_LANES = 64
"""A matmul takes a multiple of this many keys. A remainder is summed in another order, so equal keys would not tie."""


def scored_tiles(indexer: IndexerInputs, ranges: Tensor, relu: bool = True) -> Iterator[tuple[RangeTile, Tensor]]:
    """Yield each tile with its scores `[queries, span]`, which are -inf for a key outside the query's range."""
    query, key, weights = indexer
    key = pad(key.to(accumulation_dtype(key)), (0, 0, 0, _LANES))
    for tile in shared_key_tiles(ranges, query.shape[1], key):
        q, head_weights = query[tile.rows].to(key.dtype).contiguous(), weights[tile.rows, None].to(key.dtype)
        scores = key.new_empty(len(q), len(tile.span))
        for block, bias in biased_blocks(tile, key):
            width = block.stop - block.start
            dots = q @ key.narrow(0, block.start, width + -width % _LANES).T
            sums = torch.bmm(head_weights, dots.relu_() if relu else dots)[:, 0, :width]
            # The bias is selected and not added, so that a masked key stays masked even if its score is NaN.
            scores.narrow(1, block.start - tile.span.start, width).copy_(
                sums if bias is None else sums.where(bias == 0, bias)
            )
        yield tile, scores
