"""Index scores over key ranges."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backend import Indexer, wide_dtype
from ..ranges import RangeTile
from .tiles import Scratch, biased_blocks, shared_key_tiles

_LANES = 64
"""Products take a multiple of this many keys. A remainder is summed in another order, and equal keys would not tie."""


def scored_tiles(indexer: Indexer, ranges: Tensor) -> Iterator[tuple[RangeTile, Tensor]]:
    query, key, weights = indexer
    key = pad(key.to(wide_dtype(key)), (0, 0, 0, _LANES))
    products_buffer = Scratch(key)
    for tile in shared_key_tiles(ranges, query.shape[1], key):
        heads, head_weights = query[tile.rows].to(key.dtype).contiguous(), weights[tile.rows, None].to(key.dtype)
        pieces = []
        for block, bias in biased_blocks(tile, key):
            width = block.stop - block.start
            products = products_buffer(*heads.shape[:2], width + -width % _LANES)
            torch.mm(heads.flatten(0, 1), key.narrow(0, block.start, products.shape[2]).T, out=products.flatten(0, 1))
            scores = torch.bmm(head_weights, products.relu_())[:, 0, :width]
            # Not added: a hidden key must stay hidden even if its score is NaN.
            pieces.append(scores if bias is None else scores.where(bias == 0, bias))
        yield tile, torch.cat(pieces, 1)
