"""Cut the work into tiles. A tile is a few consecutive queries, with either a span of keys or their gathered keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backend import accumulation_dtype
from ..ranges import RangeTile, range_tiles


@dataclass(frozen=True)
class TileSize:
    """The limits on a tile's size on one kind of device."""

    rows: int
    """The pairs of a query and a head in one matmul with shared keys."""
    keys: int
    """The keys in such a matmul."""
    queries: int
    """The most queries that share keys. With more, the causal mask would hide much of what is computed."""
    gathered: int
    """The values that are gathered for a tile's selected keys."""


# On a CPU, a matmul's result should fit the cache. On an accelerator, there should be few launches.
_CPU = TileSize(rows=1024, keys=256, queries=128, gathered=2**20)
_ACCELERATOR = TileSize(rows=16384, keys=4096, queries=512, gathered=2**27)


def tile_size(tensor: Tensor) -> TileSize:
    """Return the limits for this tensor's device."""
    return _CPU if tensor.is_cpu else _ACCELERATOR


def shared_key_tiles(ranges: Tensor, heads: int, like: Tensor) -> Iterator[RangeTile]:
    """Cut the queries into tiles, given the number of heads that share a key head."""
    size = tile_size(like)
    return range_tiles(ranges, max(1, min(size.queries, size.rows // max(1, heads))), like.device)


def biased_blocks(tile: RangeTile, like: Tensor) -> Iterator[tuple[slice, Tensor | None]]:
    """Yield the tile's span in blocks, each with a `[queries, keys]` bias of 0 and -inf if any key is masked."""
    step = tile_size(like).keys
    for start in tile.span[::step]:
        stop = min(start + step, tile.span.stop)
        bias = None
        if start < tile.common.start or stop > tile.common.stop:
            keys = torch.arange(start, stop, device=like.device)
            bias = like.new_zeros(len(tile.ranges), stop - start)
            bias.masked_fill_((keys < tile.ranges[:, :1]) | (keys >= tile.ranges[:, 1:]), -torch.inf)
        yield slice(start, stop), bias


def gatherable(keys: Tensor) -> Tensor:
    """Upcast keys `[T, G, width]`, and put a row of zeros before them, which unused slots read."""
    return pad(keys.to(accumulation_dtype(keys)), (0, 0, 0, 0, 1, 0))


class GatheredTile(NamedTuple):
    """Consecutive queries, and the rows of a `gatherable` tensor that each of them selected."""

    rows: slice
    slots: Tensor
    """int64 `[queries, topk]`."""

    def gather(self, kv: Tensor) -> Tensor:
        """Return the selected rows as `[queries * G, topk, width]`."""
        rows = self._rows_of(kv)
        return torch.unflatten(kv.flatten(0, 1).index_select(0, rows.flatten()), 0, rows.shape)

    def scatter_add(self, d_kv: Tensor, d_keys: Tensor) -> None:
        """Add the gradient of `gather`'s result to `d_kv`."""
        d_kv.flatten(0, 1).index_add_(0, self._rows_of(d_kv).flatten(), d_keys.flatten(0, 1))

    def mask_unused_(self, logits: Tensor) -> Tensor:
        """Lower the unused slots of `[queries, _, topk]` to where a softmax ignores them."""
        # The bias is finite, so that a query without keys attends evenly to the row of zeros, and gives no NaN.
        return logits.add_((self.slots[:, None] == 0).to(logits.dtype).mul_(torch.finfo(logits.dtype).min))

    def logits(self, q: Tensor, keys: Tensor) -> Tensor:
        """Return the logits `[queries, N, topk]` of scaled queries `[queries, N, width]` and their gathered keys."""
        groups = len(keys) // len(q)
        logits = torch.bmm(split_heads(q, groups), keys[..., : q.shape[2]].mT)
        return self.mask_unused_(merge_heads(logits, groups))

    def target(self, probabilities: Tensor, head_weights: Tensor | None = None) -> Tensor:
        """Average probabilities `[queries, N, topk]` over the heads."""
        target = (
            probabilities.mean(1) if head_weights is None else (head_weights[self.rows, None] @ probabilities)[:, 0]
        )
        return target.masked_fill_(self.slots == 0, 0)

    def _rows_of(self, kv: Tensor) -> Tensor:
        groups = kv.shape[1]
        return (self.slots[:, None] * groups + torch.arange(groups, device=kv.device)[:, None]).flatten(0, 1)


def gathered_tiles(indices: Tensor, values: int) -> Iterator[GatheredTile]:
    """Cut the queries into tiles, given how many values the caller holds for each slot."""
    queries = max(1, tile_size(indices).gathered // (indices.shape[1] * max(1, values)))
    for first in range(0, len(indices), queries):
        rows = slice(first, first + queries)
        yield GatheredTile(rows, indices[rows].long() + 1)


def split_heads(query_side: Tensor, groups: int) -> Tensor:
    """Regroup `[queries, N, width]` as `[queries * G, N / G, width]`."""
    queries, heads, width = query_side.shape
    return query_side.reshape(queries * groups, heads // groups, width)


def merge_heads(grouped: Tensor, groups: int) -> Tensor:
    """Undo `split_heads`."""
    return torch.unflatten(grouped, 0, (-1, groups)).flatten(1, 2)


def scaled_query(query: Tensor, query_rope: Tensor, rows: slice, scale: float) -> Tensor:
    """Return these queries beside their rope parts, `[queries, N, D + R]`, upcast and multiplied by `scale`."""
    return torch.cat([query[rows], query_rope[rows]], 2).to(accumulation_dtype(query)).mul_(scale)
