"""A tile of queries and a block of keys, which dense attention and the dense loss both work on.

Each query, or each (query, head) pair, has one vector lane. A *lane buffer* is `[rows, TILE]`: it has a column for each
lane, and a row for each key of the block or for each channel. So a softmax runs down the columns, and only the queries
are transposed, once for each tile.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .compiling import LANES, compiled, inlined
from .layout import Layout, whole_vectors
from .matmuls import Matrix, matmul, transpose
from .pointers import Floats, Longs, address, allocate, zeros
from .rows import Rows, prefetch_row, read_row

TILE = 64 if LANES == 16 else 48
KEY_BLOCK = 64


class Tile(NamedTuple):
    """One thread's memory, and the tables of row offsets that `matmul` reads."""

    ranges: Longs
    starts: Longs
    ends: Longs
    """The key range of each lane."""
    block: Floats
    """The block's rows of one key head, in fp32. Outside the loop over the blocks, it has a row for each lane."""
    row: Floats
    steps: Longs
    by_buffer_row: Longs
    """The multiples of 1, and the multiples of `TILE`."""


def tile_of(layout: Layout, ranges: Tensor) -> Tile:
    """Allocate one thread's `Tile`. `ranges` is contiguous int64."""
    starts, ends = (allocate(TILE, torch.int64) for _ in range(2))
    steps = torch.arange(max(KEY_BLOCK, layout.row_stride), device="cpu")
    buffers = zeros(KEY_BLOCK * layout.row_stride), zeros(layout.row_stride)
    return Tile(address(ranges), starts, ends, *buffers, address(steps), address(steps * TILE))


@compiled
def begin_tile(tile: Tile, first: int, lanes: int, heads: int) -> tuple[int, int]:
    """Give lane `i` the range of query `(first + i) // heads`. Return the span of the keys that any lane sees."""
    span_start, span_end = 2**31, 0
    for lane in range(lanes):
        query = (first + lane) // heads
        start, end = tile.ranges[2 * query], tile.ranges[2 * query + 1]
        tile.starts[lane], tile.ends[lane] = start, end
        if start < end:
            span_start, span_end = min(span_start, start), max(span_end, end)
    return span_start, span_end


@compiled
def lanes_seeing(tile: Tile, lanes: int, key: int, keys: int) -> tuple[int, int]:
    """Count the lanes that see some of the block that begins at `key`, and those that see all of it."""
    some = whole = 0
    for lane in range(lanes):
        some += max(tile.starts[lane], key) < min(tile.ends[lane], key + keys)
        whole += (tile.starts[lane] <= key) & (tile.ends[lane] >= key + keys)
    return some, whole


@compiled
def mask_out(tile: Tile, buffer: Floats, lanes: int, key: int, keys: int, value: float) -> None:
    """Write `value` wherever a lane does not see a key of the block."""
    for lane in range(lanes):
        for row in range(min(keys, tile.starts[lane] - key)):
            buffer[row * TILE + lane] = value
        for row in range(max(0, tile.ends[lane] - key), keys):
            buffer[row * TILE + lane] = value


@compiled
def read_block(layout: Layout, tile: Tile, kv: Rows, key_head: int, key: int, keys: int) -> None:
    """Upcast `keys` rows of one key head, from `key` on, into `tile.block`."""
    for row in range(keys):
        read_row(kv, key + row, key_head, tile.block + row * layout.row_stride, 1.0)
        prefetch_row(kv, key + row + 8, key_head)


@inlined
def transpose_in(layout: Layout, buffer: Floats, rows: Floats, lanes: int, width: int) -> None:
    """Transpose `rows`, which has a row for each lane, into a lane buffer."""
    transpose(buffer, TILE, rows, layout.row_stride, lanes, width)


@inlined
def transpose_out(layout: Layout, buffer: Floats, rows: Floats, lanes: int, width: int) -> None:
    """Transpose a lane buffer into `rows`, which has a row for each lane."""
    transpose(rows, layout.row_stride, buffer, TILE, width, lanes)


@compiled
def dot_block(
    layout: Layout, tile: Tile, by_key: Floats, by_channel: Floats, column: int, width: int, lanes: int, keys: int
) -> None:
    """Compute `by_key = block[:, column : column + width] @ by_channel`, for two lane buffers."""
    result, right = Matrix(by_key, tile.by_buffer_row), Matrix(by_channel, tile.by_buffer_row)
    left = Matrix(tile.block + column, layout.by_row)
    matmul(result, left, tile.steps, right, keys, whole_vectors(lanes), width, False)


@compiled
def accumulate_block(
    layout: Layout, tile: Tile, by_key: Floats, by_channel: Floats, column: int, width: int, lanes: int, keys: int
) -> None:
    """Compute `by_channel += block[:, column : column + width].T @ by_key`, for two lane buffers."""
    result, right = Matrix(by_channel, tile.by_buffer_row), Matrix(by_key, tile.by_buffer_row)
    left = Matrix(tile.block + column, tile.steps)
    matmul(result, left, layout.by_row, right, width, whole_vectors(lanes), keys, True)


@compiled
def add_to_keys(
    layout: Layout, tile: Tile, sums: Matrix, by_key: Floats, rows: Floats, columns: int, lanes: int, keys: int
) -> None:
    """Compute `sums += by_key @ rows`, where `rows` has a row for each lane."""
    left, right = Matrix(by_key, tile.by_buffer_row), Matrix(rows, layout.by_row)
    matmul(sums, left, tile.steps, right, keys, columns, lanes, True)


class KeySums(NamedTuple):
    """The keys' gradient, fp32 `[G, T, width]`. The tiles add to each block in order, so the sums are deterministic."""

    data: Floats
    tokens: int
    width: int
    by_row: Longs
    progress: Longs
    """For each task: the key that it, and all earlier tasks of its key head, have reached."""


def key_sums_of(sums: Tensor, tasks: int, keys: int = KEY_BLOCK) -> KeySums:
    """Wrap contiguous fp32 sums `[G, T, width]`, to which a task adds `keys` rows at once, with their progress."""
    _, tokens, width = sums.shape
    by_row = torch.arange(keys, device="cpu") * width
    return KeySums(address(sums), tokens, width, address(by_row), zeros(tasks, torch.int64))


@inlined
def sums_at(sums: KeySums, key_head: int, key: int, column: int) -> Matrix:
    """Return the part of the sums that begins at this key and column."""
    return Matrix(sums.data + ((key_head * sums.tokens + key) * sums.width + column), sums.by_row)
