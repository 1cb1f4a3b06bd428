"""One query's selected keys, and their dot products with its heads. Attention and the indexer loss both start here.

A *packed matrix* holds a number for each head and selected key, as `[heads / 4, keys, 4]`. One vector of it is then
four heads of `KEYS_PER_VECTOR` keys, however few heads there are. Lanes past the last head or key repeat that head or
key.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .compiling import LANES, compiled, inlined
from .layout import Layout, whole_vectors
from .matmuls import (
    KEY_BLOCK,
    KEYS_PER_VECTOR,
    STRIP_HEADS,
    STRIP_KEYS,
    Matrix,
    dot_tile,
    matmul,
    strip_tile,
    transpose,
)
from .pointers import Floats, Ints, Longs, address, allocate, as_floats
from .rows import FLOAT32, Rows, prefetch_row, read_row, rows_of
from .vectors import Vector, broadcast, exp, lane, load, max_over_keys, maximum, store, sum_over_keys


class Selected(NamedTuple):
    """The keys that queries select from, and one thread's memory for working on a query."""

    kv: Rows
    tokens: int
    indices: Ints
    slots: Longs
    keys: Longs
    offsets: Longs
    """For each selected key: its slot in the indices, its token, and where that token begins in `kv`."""
    upcast: Floats
    """The selected rows in fp32, if `kv` is in half precision."""
    acc: Floats
    """A row for each head, or the heads' transposed strips."""
    by_lane: Floats
    """A sum over a packed matrix's groups of four heads."""


def selected_of(layout: Layout, kv: Tensor, indices: Tensor) -> Selected:
    """Allocate one thread's memory, given a contiguous `kv` `[T, 1, whole vectors]` and int32 `indices`."""
    slots, keys, offsets = (allocate(layout.keys, torch.int64) for _ in range(3))
    upcast = allocate(0 if kv.dtype == torch.float32 else layout.keys * layout.row_stride)
    acc, by_lane = allocate(layout.heads * layout.row_stride), allocate(layout.group_stride)
    return Selected(rows_of(kv), len(kv), address(indices), slots, keys, offsets, upcast, acc, by_lane)


@compiled
def list_keys(layout: Layout, selected: Selected, query: int) -> int:
    """List the query's keys in `selected`, without the unused slots, and return their number.

    Rows in half precision are also upcast.
    """
    count, indices = 0, selected.indices + query * layout.keys
    for slot in range(layout.keys):
        key = indices[slot]
        selected.slots[count], selected.keys[count] = slot, key
        selected.offsets[count] = key * selected.kv.width
        count += (key >= 0) & (key < selected.tokens)  # a wrong index must not reach memory
    if selected.kv.dtype != FLOAT32:
        for key in range(count):
            prefetch_row(selected.kv, selected.keys[min(key + KEY_BLOCK, count - 1)], 0)
            read_row(selected.kv, selected.keys[key], 0, selected.upcast + layout.by_row[key], 1.0)
    return count


@inlined
def key_rows(layout: Layout, selected: Selected, column: int) -> Matrix:
    """Return the selected rows in fp32, from this column on."""
    if selected.kv.dtype == FLOAT32:
        return Matrix(as_floats(selected.kv.data) + column, selected.offsets)
    return Matrix(selected.upcast + column, layout.by_row)


@compiled
def dot_products(
    layout: Layout, selected: Selected, count: int, operands: Floats, packed: Floats, column: int, columns: int
) -> None:
    """Compute `packed = operands[:, column : column + columns] @ selected rows[:, column : column + columns].T`.

    `operands` has a row for each head. Whole strips of heads are transposed into `selected.acc` for the faster tile.
    """
    heads, keys = layout.heads, key_rows(layout, selected, column)
    in_strips = heads - heads % STRIP_HEADS
    for head in range(0, in_strips, STRIP_HEADS):
        source = operands + (layout.by_row[head] + column)
        transpose(selected.acc + head * columns, STRIP_HEADS, source, layout.row_stride, STRIP_HEADS, columns)
    in_vectors = count + -count % KEYS_PER_VECTOR
    for first in range(0, in_vectors, KEY_BLOCK):
        last = min(in_vectors, first + KEY_BLOCK)
        for head in range(0, in_strips, STRIP_HEADS):
            group, strip = packed + layout.by_head[head], selected.acc + head * columns
            for key in range(first, last, STRIP_KEYS):
                some = Matrix(keys.data, keys.rows + key)
                strip_tile(group + 4 * key, layout.group_stride, some, strip, count - key, columns)
        for head in range(in_strips, heads, 4):
            group, queries = packed + layout.by_head[head], Matrix(operands + column, layout.by_row + head)
            for key in range(first, last, KEYS_PER_VECTOR):
                some = Matrix(keys.data, keys.rows + key)
                dot_tile(group + 4 * key, some, queries, count - key, heads - head, columns)


@compiled
def accumulate_keys(layout: Layout, selected: Selected, count: int, packed: Floats, column: int, columns: int) -> None:
    """Compute `selected.acc = packed @ selected rows[:, column : column + columns]`."""
    acc, rows = Matrix(selected.acc, layout.by_row), key_rows(layout, selected, column)
    matmul(acc, Matrix(packed, layout.by_head), layout.by_key, rows, layout.heads, columns, count, False)


@compiled
def softmax(group: Floats, count: int) -> tuple[Vector, Vector]:
    """Turn four heads' logits into probabilities, which are 0 past the last key. Return `row_max` and `row_sum`."""
    for spare in range(4 * count, whole_vectors(4 * count)):
        group[spare] = -math.inf
    row_max, row_sum = load(group), broadcast(0.0)
    for start in range(LANES, 4 * count, LANES):
        row_max = maximum(load(group + start), row_max)
    row_max = max_over_keys(row_max)
    for start in range(0, 4 * count, LANES):
        probs = exp(load(group + start) - row_max)
        store(group + start, probs)
        row_sum = row_sum + probs
    row_sum = sum_over_keys(row_sum)
    reciprocal = broadcast(1.0) / row_sum
    for start in range(0, 4 * count, LANES):
        store(group + start, load(group + start) * reciprocal)
    return row_max, row_sum


@compiled
def write_heads(target: Floats, four: Vector, heads: int) -> None:
    """Store up to four heads' numbers from a vector. This undoes `four_heads`."""
    for head in range(min(4, heads)):
        target[head] = lane(four, head)
