"""How the work is cut: a tile is a few consecutive queries, with either a span of keys or their gathered ones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend import wide_dtype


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


# A CPU wants a product's result in its L2 cache; an accelerator wants few launches.
_CPU = TileSize(rows=1024, keys=256, queries=128, gathered=5 * 2**17)
_ACCELERATOR = TileSize(rows=16384, keys=4096, queries=512, gathered=2**27)


def tile_size(tensor: Tensor) -> TileSize:
    return _CPU if tensor.is_cpu else _ACCELERATOR


@dataclass(frozen=True)
class RangeTile:
    """Queries, and the span of keys that any of them sees."""

    rows: slice
    span: range
    common: range
    """The keys that all of them see."""
    ranges: Tensor

    def blocks(self, like: Tensor) -> Iterator[tuple[slice, Tensor | None]]:
        """The span in pieces, each with a `[queries, keys]` bias of 0 and -inf, or `None` if nothing is hidden."""
        step = tile_size(like).keys
        for start in self.span[::step]:
            stop = min(start + step, self.span.stop)
            bias = None
            if start < self.common.start or stop > self.common.stop:
                keys = torch.arange(start, stop, device=like.device)
                # Adding a bias is many times faster than `masked_fill` once it is broadcast over heads.
                bias = like.new_zeros(len(self.ranges), stop - start)
                bias.masked_fill_((keys < self.ranges[:, :1]) | (keys >= self.ranges[:, 1:]), -torch.inf)
            yield slice(start, stop), bias


def range_tiles(ranges: Tensor, heads: int, like: Tensor) -> Iterator[RangeTile]:
    """Tiles for `heads` heads a key head. Those whose queries see nothing are left out."""
    size = tile_size(like)
    step = max(1, min(size.queries, size.rows // max(1, heads)))
    host, device = ranges.cpu(), ranges.to(like.device, non_blocking=True)
    for first in range(0, len(ranges), step):
        rows = slice(first, first + step)
        starts, ends = host[rows].T.tolist()
        if seen := [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]:
            span = range(min(start for start, _ in seen), max(end for _, end in seen))
            yield RangeTile(rows, span, range(max(starts), min(ends)), device[rows])


@dataclass(frozen=True)
class GatheredTile:
    """Queries, and the rows of a `Table` that each selected."""

    rows: slice
    slots: Tensor
    """int64 `[queries, keys]`. `index_add_` is three times slower with int32."""
    unused: Tensor | None
    """bool `[queries, 1, keys]`, or `None` if every slot is known to be in use."""

    def masked_product(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right`, `[queries, _, keys]`, ready for a softmax over the slots in use."""
        if self.unused is None:
            return torch.bmm(left, right)
        # Finite, so that a query without keys attends evenly to the table's zero row, and yields zeros, not NaN.
        return torch.baddbmm(self.unused.to(left.dtype).mul_(torch.finfo(left.dtype).min), left, right)

    def zero_unused_(self, tensor: Tensor) -> Tensor:
        return tensor if self.unused is None else tensor.masked_fill_(self.unused, 0)


def gathered_tiles(indices: Tensor, width: int) -> Iterator[GatheredTile]:
    """Tiles that gather `width` values a key."""
    step = max(1, tile_size(indices).gathered // (indices.shape[1] * max(1, width)))
    # Only on a CPU is a look at the indices free of a wait for the device.
    full = (indices.amin(1) >= 0).tolist() if indices.is_cpu else [False] * len(indices)
    for first in range(0, len(indices), step):
        rows = slice(first, first + step)
        tile, unused = indices[rows], None
        if not all(full[rows]):
            if tile.is_cpu:  # short documents leave most slots unused
                used = (tile.amax(0) >= 0).nonzero()
                tile = tile[:, : int(used[-1]) + 1 if len(used) else 1]
            unused = tile[:, None] < 0
        yield GatheredTile(rows, tile.long() + 1, unused)


class Scratch:
    """One buffer, at first zero, for a result of every tile. On a CPU, fresh pages cost as much as the product."""

    def __init__(self, like: Tensor) -> None:
        self._buffer = like.new_empty(0)

    def __call__(self, *shape: int) -> Tensor:
        size = math.prod(shape)
        if size > len(self._buffer):
            self._buffer = self._buffer.new_zeros(size)
        return self._buffer[:size].view(shape)


class Table:
    """Key-side rows in fp32 or wider, behind a row of zeros that unused slots read, and their gradients fall into."""

    def __init__(self, rows: Tensor) -> None:
        self.values = rows.new_zeros(len(rows) + 1, rows.shape[1], dtype=wide_dtype(rows))
        self.values[1:] = rows
        self._scratch = Scratch(self.values)

    def gather(self, tile: GatheredTile) -> Tensor:
        """`[queries, keys, width]`, valid until the next call."""
        gathered = self._scratch(*tile.slots.shape, self.values.shape[1])
        torch.index_select(self.values, 0, tile.slots.flatten(), out=gathered.flatten(0, 1))
        return gathered


def scaled_query(query: Tensor, query_rope: Tensor, rows: slice, scale: float) -> Tensor:
    """`[queries, N, D + R]` in fp32 or wider."""
    return torch.cat([query[rows], query_rope[rows]], 2).to(wide_dtype(query)).mul_(scale)


def exp_(tensor: Tensor) -> Tensor:
    # On a CPU `exp2` is 3 times faster than `exp`, and 40 times where the result underflows.
    return tensor.mul_(math.log2(math.e)).exp2_()
