"""Add the queries' terms to the keys' gradient, on many threads, in the queries' order and without atomics.

Queries go in chunks. First, each query is a task that leaves a record of its terms. Then each share of the keys is a
task that adds the records' terms for those keys. So the result does not depend on the number of threads.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .compiling import compiled
from .layout import Layout
from .matmuls import Matrix, matmul
from .pointers import Floats, Longs, address, allocate, zeros
from .selected import Selected
from .tasks import Tasks, claim, finish, finished, wait_for

_BYTES_A_THREAD = 2**19
"""The size of each thread's records in one chunk. It is small enough to stay in the cache."""


class KeyGradient(NamedTuple):
    """The sums, and the records of one chunk.

    A record has `operands`, which are a row for each head and then as many for the values' side, and two `grids`,
    which hold each operand's factor for each key.
    """

    sums: Floats
    queries: int
    chunk: int
    shares: int
    operands: Floats
    grids: Floats
    offsets: Longs
    in_grid: Longs
    """Where each selected key begins in `sums`, and in a grid. They are sorted by share."""
    ends: Longs
    """Where each share ends in those two lists."""


def key_gradient_of(layout: Layout, sums: Tensor, queries: int, threads: int) -> tuple[KeyGradient, int]:
    """Also returns the number of tasks. `sums` is contiguous fp32, of the table's shape."""
    operands, grids = 2 * layout.heads * layout.row_stride, 2 * layout.grid_size
    records_a_thread = max(2, _BYTES_A_THREAD // max(1, 4 * (operands + grids)))
    chunk = 1 if threads == 1 else min(queries, threads * records_a_thread)
    # The operands' columns between a row's width and its last vector's end stay zero.
    buffers = zeros(chunk * operands), allocate(chunk * grids)
    offsets, in_grid, ends = (allocate(chunk * size, torch.int64) for size in (layout.keys, layout.keys, threads))
    gradient = KeyGradient(address(sums), queries, chunk, threads, *buffers, offsets, in_grid, ends)
    return gradient, -(-queries // chunk) * (chunk + threads)


@compiled
def next_query(tasks: Tasks, layout: Layout, gradient: KeyGradient) -> int:
    """Claim tasks, and do those that add records. Returns the first query that it meets, or -1 if no task is left."""
    task = claim(tasks)
    while task < tasks.total:
        number, position = divmod(task, gradient.chunk + gradient.shares)
        first = number * gradient.chunk
        if position < gradient.chunk:
            wait_for(finished(tasks), task - position)
            if first + position < gradient.queries:
                return first + position
        else:
            wait_for(finished(tasks), task - position + gradient.chunk)
            for record in range(min(gradient.chunk, gradient.queries - first)):
                _add_share(layout, gradient, record, position - gradient.chunk)
        finish(tasks)
        task = claim(tasks)
    return -1


@compiled
def record_of(layout: Layout, gradient: KeyGradient, query: int) -> tuple[Floats, Floats]:
    """The operands and the grids of a query."""
    number = 2 * (query % gradient.chunk)
    return gradient.operands + number * layout.heads * layout.row_stride, gradient.grids + number * layout.grid_size


@compiled
def finish_query(
    tasks: Tasks, layout: Layout, gradient: KeyGradient, selected: Selected, query: int, count: int
) -> None:
    """Complete the query's record with its keys, by a counting sort."""
    record, shares = query % gradient.chunk, gradient.shares
    offsets, in_grid = gradient.offsets + record * layout.keys, gradient.in_grid + record * layout.keys
    ends = gradient.ends + record * shares
    if shares == 1:
        ends[0] = count
        for key in range(count):
            offsets[key], in_grid[key] = selected.offsets[key], 4 * key
    else:
        for share in range(shares):
            ends[share] = 0
        for key in range(count):
            ends[_share_of(selected.keys[key], shares)] += 1
        start = 0
        for share in range(shares):
            ends[share], start = start, start + ends[share]
        for key in range(count):
            share = _share_of(selected.keys[key], shares)
            offsets[ends[share]], in_grid[ends[share]] = selected.offsets[key], 4 * key
            ends[share] += 1
    finish(tasks)


@compiled
def _share_of(key: int, shares: int) -> int:
    """A multiplicative hash, which spreads both runs of keys and evenly spaced ones."""
    return (key * 40503 & 0xFFFF) * shares >> 16


@compiled
def _add_share(layout: Layout, gradient: KeyGradient, record: int, share: int) -> None:
    ends, heads = gradient.ends + record * gradient.shares, layout.heads
    start = ends[share - 1] if share else 0
    first, count = record * layout.keys + start, ends[share] - start
    # As (first column, columns, first operand, operands). Where the value is the key, one matmul adds both terms.
    if layout.value_start:
        parts = (0, layout.key_width, 0, heads), (layout.value_start, layout.value_width, heads, heads)
    else:
        shared = layout.value_width
        parts = (0, shared, 0, 2 * heads), (shared, layout.key_width - shared, 0, heads)
    operands, grids = record_of(layout, gradient, record)
    for column, columns, operand, depth in parts:
        sums = Matrix(gradient.sums + column, gradient.offsets + first)
        factors, rows = Matrix(grids, gradient.in_grid + first), Matrix(operands + column, layout.by_row + operand)
        matmul(sums, factors, layout.by_head + operand, rows, count, columns, depth, True)
