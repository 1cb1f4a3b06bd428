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
from .matmuls import KEYS_PER_VECTOR, Matrix, dot_tile, matmul
from .pointers import CACHE_LINE, Floats, Ints, Longs, address, allocate, as_floats, prefetch
from .rows import FLOAT32, Rows, read_row, rows_of
from .vectors import Vector, broadcast, exp, lane, load, max_over_keys, maximum, store, sum_over_keys

_KEY_BLOCK = 8
"""The number of keys that stay in the L1 cache during the loop over the heads."""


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
    """A row for each head."""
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
    """List the query's keys in `selected`, without the unused slots, and return their number."""
    count, indices = 0, selected.indices + query * layout.keys
    for slot in range(layout.keys):
        key = indices[slot]
        selected.slots[count], selected.keys[count] = slot, key
        selected.offsets[count] = key * selected.kv.width
        count += (key >= 0) & (key < selected.tokens)  # a wrong index must not reach memory
    return count


@inlined
def key_rows(layout: Layout, selected: Selected, column: int) -> Matrix:
    """Return the selected rows in fp32, from this column on. They are valid once `dot_products` has read them."""
    if selected.kv.dtype == FLOAT32:
        return Matrix(as_floats(selected.kv.data) + column, selected.offsets)
    return Matrix(selected.upcast + column, layout.by_row)


@compiled
def dot_products(
    layout: Layout, selected: Selected, count: int, operands: Floats, packed_pair: Floats, with_values: bool
) -> None:
    """Fill the first packed matrix with `head . key`, where the heads are the first rows of `operands`.

    With `with_values`, also fill the second with the dot products of the remaining rows and the values.
    """
    kv, heads = selected.kv, layout.heads
    keys, values = key_rows(layout, selected, 0), key_rows(layout, selected, layout.value_start)
    # Each group of heads prefetches a part of the next block, since one burst would stall the processor.
    lines = -(-kv.token_stride // CACHE_LINE)
    lines_per_group = -(-lines // -(-heads // 4))
    for first in range(0, count, _KEY_BLOCK):
        last = min(count, first + _KEY_BLOCK)
        if kv.dtype != FLOAT32:
            for key in range(first, last):
                read_row(kv, selected.keys[key], 0, selected.upcast + key * layout.row_stride, 1.0)
        for head in range(0, heads, 4):
            first_line = head // 4 * lines_per_group
            for key in range(last, min(count, last + _KEY_BLOCK)):
                row = kv.data + selected.keys[key] * kv.token_stride
                for line in range(first_line, min(lines, first_line + lines_per_group)):
                    prefetch(row + line * CACHE_LINE)
            group, queries = packed_pair + layout.by_head[head], Matrix(operands, layout.by_row + head)
            for key in range(first, last, KEYS_PER_VECTOR):
                some = Matrix(keys.data, keys.rows + key)
                dot_tile(group + 4 * key, some, queries, count - key, heads - head, layout.key_width)
            if with_values:
                group, others = group + layout.packed_size, Matrix(operands + layout.value_start, queries.rows + heads)
                for key in range(first, last, KEYS_PER_VECTOR):
                    some = Matrix(values.data, values.rows + key)
                    dot_tile(group + 4 * key, some, others, count - key, heads - head, layout.value_width)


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
