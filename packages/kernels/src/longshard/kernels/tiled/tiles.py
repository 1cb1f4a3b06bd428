"""How the work is cut: a tile is a few consecutive queries, with either a span of keys or their gathered ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backend import wide_dtype
from ..ranges import RangeTile, range_tiles


@dataclass(frozen=True)
class TileSize:
    rows: int
    """(query, head) pairs in a product with shared keys."""
    keys: int
    """Keys in such a product."""
    queries: int
    """The most queries that share keys: more would mostly compute what the causal mask hides."""
    gathered: int
    """Values gathered for a tile's selected keys."""


# A CPU wants a product's result in its cache; an accelerator wants few launches.
_CPU = TileSize(rows=1024, keys=256, queries=128, gathered=2**20)
_ACCELERATOR = TileSize(rows=16384, keys=4096, queries=512, gathered=2**27)


def tile_size(tensor: Tensor) -> TileSize:
    return _CPU if tensor.is_cpu else _ACCELERATOR


def shared_key_tiles(ranges: Tensor, heads: int, like: Tensor) -> Iterator[RangeTile]:
    """Tiles for `heads` heads a key head."""
    size = tile_size(like)
    return range_tiles(ranges, max(1, min(size.queries, size.rows // max(1, heads))), like.device)


def biased_blocks(tile: RangeTile, like: Tensor) -> Iterator[tuple[slice, Tensor | None]]:
    """The span in pieces, each with a `[queries, keys]` bias of 0 and -inf, or `None` if nothing is hidden."""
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
    """Keys `[T, G, width]` as `[1 + T, G, width]` in fp32 or wider. Unused slots read the first, which is zero."""
    return pad(keys.to(wide_dtype(keys)), (0, 0, 0, 0, 1, 0))


class GatheredTile(NamedTuple):
    """Queries, and the rows of a `gatherable` table that each selected."""

    rows: slice
    slots: Tensor
    """int64 `[queries, topk]`."""

    def gather(self, table: Tensor) -> Tensor:
        """`[queries * G, topk, width]`."""
        rows = self._rows_of(table)
        return torch.unflatten(table.flatten(0, 1).index_select(0, rows.flatten()), 0, rows.shape)

    def scatter_add(self, d_table: Tensor, d_keys: Tensor) -> None:
        """The backward of `gather`."""
        d_table.flatten(0, 1).index_add_(0, self._rows_of(d_table).flatten(), d_keys.flatten(0, 1))

    def hide_unused_(self, logits: Tensor) -> Tensor:
        """Lower the unused slots of `[queries, _, topk]` to where a softmax ignores them."""
        # Finite, so that a query without keys attends evenly to the table's zero row, and yields zeros, not NaN.
        return logits.add_((self.slots[:, None] == 0).to(logits.dtype).mul_(torch.finfo(logits.dtype).min))

    def logits(self, heads: Tensor, keys: Tensor) -> Tensor:
        """`[queries, N, topk]`, from scaled queries `[queries, N, width]` and their gathered keys."""
        groups = len(keys) // len(heads)
        logits = torch.bmm(split_heads(heads, groups), keys[..., : heads.shape[2]].mT)
        return self.hide_unused_(merge_heads(logits, groups))

    def target(self, probabilities: Tensor, head_weights: Tensor | None = None) -> Tensor:
        """`[queries, topk]`: the average over the heads of `[queries, N, topk]`."""
        target = (
            probabilities.mean(1) if head_weights is None else (head_weights[self.rows, None] @ probabilities)[:, 0]
        )
        return target.masked_fill_(self.slots == 0, 0)

    def _rows_of(self, table: Tensor) -> Tensor:
        groups = table.shape[1]
        return (self.slots[:, None] * groups + torch.arange(groups, device=table.device)[:, None]).flatten(0, 1)


def gathered_tiles(indices: Tensor, values: int) -> Iterator[GatheredTile]:
    """Tiles that hold about so many values for each slot."""
    queries = max(1, tile_size(indices).gathered // (indices.shape[1] * max(1, values)))
    for first in range(0, len(indices), queries):
        rows = slice(first, first + queries)
        yield GatheredTile(rows, indices[rows].long() + 1)


def split_heads(query_side: Tensor, groups: int) -> Tensor:
    """`[queries, N, width]` to `[queries * G, N / G, width]`."""
    queries, heads, width = query_side.shape
    return query_side.reshape(queries * groups, heads // groups, width)


def merge_heads(grouped: Tensor, groups: int) -> Tensor:
    """The inverse of `split_heads`."""
    return torch.unflatten(grouped, 0, (-1, groups)).flatten(1, 2)


def scaled_query(query: Tensor, query_rope: Tensor, rows: slice, scale: float) -> Tensor:
    """`[queries, N, D + R]` in fp32 or wider."""
    return torch.cat([query[rows], query_rope[rows]], 2).to(wide_dtype(query)).mul_(scale)
