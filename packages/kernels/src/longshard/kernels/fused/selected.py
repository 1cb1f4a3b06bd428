"""One query's selected keys, and their dot products with its heads. Attention and the indexer's loss both start here.

A *grid* holds a number for each head and selected key, as `[heads / 4, keys, 4]`. A vector of it is then four heads of
`KEYS_A_VECTOR` keys, however few the heads are. Its lanes past the last head or key repeat that head or key.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .compiling import LANES, compiled, inlined
from .layout import Layout, whole_vectors
from .matmuls import KEYS_A_VECTOR, Matrix, dot_tile, matmul
from .pointers import CACHE_LINE, Floats, Ints, Longs, address, allocate, as_floats, prefetch
from .rows import FLOAT32, Rows, read_row, rows_of
from .vectors import Vector, broadcast, exp, lane, load, max_over_keys, maximum, store, sum_over_keys

_KEY_BLOCK = 8
"""Keys that stay in the L1 cache while all heads pass."""


class Selected(NamedTuple):
    """The keys that queries select from, and one thread's memory for working on a query."""

    table: Rows
    tokens: int
    indices: Ints
    slots: Longs
    keys: Longs
    offsets: Longs
    """Of each selected key: its slot in the indices, its token, and where that token begins in the table."""
    upcast: Floats
    """The selected rows, if the table is in half precision."""
    acc: Floats
    """A row for each head."""
    by_lane: Floats
    """A sum over the groups of a grid."""


def selected_of(layout: Layout, table: Tensor, indices: Tensor) -> Selected:
    """`table` is `[T, 1, whole vectors]` and `indices` int32 `[S, topk]`, both contiguous."""
    slots, keys, offsets = (allocate(layout.keys, torch.int64) for _ in range(3))
    upcast = allocate(0 if table.dtype == torch.float32 else layout.keys * layout.row_stride)
    acc, by_lane = allocate(layout.heads * layout.row_stride), allocate(layout.group_stride)
    return Selected(rows_of(table), len(table), address(indices), slots, keys, offsets, upcast, acc, by_lane)


@compiled
def list_keys(layout: Layout, selected: Selected, query: int) -> int:
    """Note the query's keys, without the unused slots, and return how many they are."""
    count, indices = 0, selected.indices + query * layout.keys
    for slot in range(layout.keys):
        key = indices[slot]
        selected.slots[count], selected.keys[count] = slot, key
        selected.offsets[count] = key * selected.table.width
        count += (key >= 0) & (key < selected.tokens)  # a wrong index must not reach memory
    return count


@inlined
def key_rows(layout: Layout, selected: Selected, column: int) -> Matrix:
    """The selected rows in fp32, from this column on. They are valid once `dot_products` has passed them."""
    if selected.table.dtype == FLOAT32:
        return Matrix(as_floats(selected.table.data) + column, selected.offsets)
    return Matrix(selected.upcast + column, layout.by_row)


@compiled
def dot_products(
    layout: Layout, selected: Selected, count: int, operands: Floats, grids: Floats, with_values: bool
) -> None:
    """Fill a grid with `head . key`, where the heads are the first rows of `operands`.

    `with_values` also fills the next grid, from the rows after the heads and the keys' values.
    """
    table, heads = selected.table, layout.heads
    keys, values = key_rows(layout, selected, 0), key_rows(layout, selected, layout.value_start)
    # Each group of heads prefetches a part of the next block, since one burst would stall the processor.
    lines = -(-table.token_stride // CACHE_LINE)
    lines_a_group = -(-lines // -(-heads // 4))
    for first in range(0, count, _KEY_BLOCK):
        last = min(count, first + _KEY_BLOCK)
        if table.dtype != FLOAT32:
            for key in range(first, last):
                read_row(table, selected.keys[key], 0, selected.upcast + key * layout.row_stride, 1.0)
        for head in range(0, heads, 4):
            first_line = head // 4 * lines_a_group
            for key in range(last, min(count, last + _KEY_BLOCK)):
                row = table.data + selected.keys[key] * table.token_stride
                for line in range(first_line, min(lines, first_line + lines_a_group)):
                    prefetch(row + line * CACHE_LINE)
            group, queries = grids + layout.by_head[head], Matrix(operands, layout.by_row + head)
            for key in range(first, last, KEYS_A_VECTOR):
                some = Matrix(keys.data, keys.rows + key)
                dot_tile(group + 4 * key, some, queries, count - key, heads - head, layout.key_width)
            if with_values:
                group, others = group + layout.grid_size, Matrix(operands + layout.value_start, queries.rows + heads)
                for key in range(first, last, KEYS_A_VECTOR):
                    some = Matrix(values.data, values.rows + key)
                    dot_tile(group + 4 * key, some, others, count - key, heads - head, layout.value_width)


@compiled
def mix_keys(layout: Layout, selected: Selected, count: int, grid: Floats, column: int, columns: int) -> None:
    """Sum some columns of the selected rows into `selected.acc`, for each head with its factors in `grid`."""
    acc, rows = Matrix(selected.acc, layout.by_row), key_rows(layout, selected, column)
    matmul(acc, Matrix(grid, layout.by_head), layout.by_key, rows, layout.heads, columns, count, False)


@compiled
def softmax(group: Floats, count: int) -> tuple[Vector, Vector]:
    """Turn four heads' logits into probabilities, which are 0 past the last key. Returns `row_max` and `row_sum`."""
    for spare in range(4 * count, whole_vectors(4 * count)):
        group[spare] = -math.inf
    largest, total = load(group), broadcast(0.0)
    for start in range(LANES, 4 * count, LANES):
        largest = maximum(load(group + start), largest)
    largest = max_over_keys(largest)
    for start in range(0, 4 * count, LANES):
        weights = exp(load(group + start) - largest)
        store(group + start, weights)
        total = total + weights
    total = sum_over_keys(total)
    reciprocal = broadcast(1.0) / total
    for start in range(0, 4 * count, LANES):
        store(group + start, load(group + start) * reciprocal)
    return largest, total


@compiled
def write_heads(target: Floats, four: Vector, heads: int) -> None:
    """The inverse of `four_heads`."""
    for head in range(min(4, heads)):
        target[head] = lane(four, head)
