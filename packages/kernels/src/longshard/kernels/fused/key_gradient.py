"""Add the queries' terms to the keys' gradient on many threads, in the queries' order and without atomics.

The queries are processed in chunks. First, each query is a task that writes a record of its terms. Then each bucket of
keys is a task that adds the records' terms for those keys. So the result does not depend on the number of threads.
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

_BYTES_PER_THREAD = 2**19
"""The size of each thread's records in one chunk. It is small enough to stay in the cache."""


class KeyGradient(NamedTuple):
    """The keys' gradient `sums`, and the records of one chunk of queries.

    A record has `operands` and a `packed_pair`. The operands are a query row for each head, then a `d_output` row for
    each head. The two packed matrices hold each operand's factor for each key.
    """

    sums: Floats
    queries: int
    chunk: int
    buckets: int
    operands: Floats
    packed_pair: Floats
    offsets: Longs
    in_packed: Longs
    """Where each selected key begins in `sums`, and in a packed matrix. Both lists are sorted by bucket."""
    ends: Longs
    """Where each bucket ends in those two lists."""


def key_gradient_of(layout: Layout, sums: Tensor, queries: int, threads: int) -> tuple[KeyGradient, int]:
    """Allocate the records, and return them with the number of tasks. `sums` is contiguous fp32, shaped like `kv`."""
    operands, packed_pair = 2 * layout.heads * layout.row_stride, 2 * layout.packed_size
    records_per_thread = max(2, _BYTES_PER_THREAD // max(1, 4 * (operands + packed_pair)))
    chunk = 1 if threads == 1 else min(queries, threads * records_per_thread)
    # The operands' columns between a row's width and its last vector's end stay zero.
    buffers = zeros(chunk * operands), allocate(chunk * packed_pair)
    offsets, in_packed, ends = (allocate(chunk * size, torch.int64) for size in (layout.keys, layout.keys, threads))
    gradient = KeyGradient(address(sums), queries, chunk, threads, *buffers, offsets, in_packed, ends)
    return gradient, -(-queries // chunk) * (chunk + threads)


@compiled
def next_query(tasks: Tasks, layout: Layout, gradient: KeyGradient) -> int:
    """Claim tasks, and run those that add a bucket. Return the first that is a query, or -1 if no task is left."""
    task = claim(tasks)
    while task < tasks.total:
        number, position = divmod(task, gradient.chunk + gradient.buckets)
        first = number * gradient.chunk
        if position < gradient.chunk:
            wait_for(finished(tasks), task - position)
            if first + position < gradient.queries:
                return first + position
        else:
            wait_for(finished(tasks), task - position + gradient.chunk)
            for record in range(min(gradient.chunk, gradient.queries - first)):
                _add_bucket(layout, gradient, record, position - gradient.chunk)
        finish(tasks)
        task = claim(tasks)
    return -1


@compiled
def record_of(layout: Layout, gradient: KeyGradient, query: int) -> tuple[Floats, Floats]:
    """Return a query's operands, and its two packed matrices."""
    number = 2 * (query % gradient.chunk)
    return (
        gradient.operands + number * layout.heads * layout.row_stride,
        gradient.packed_pair + number * layout.packed_size,
    )


@compiled
def finish_query(
    tasks: Tasks, layout: Layout, gradient: KeyGradient, selected: Selected, query: int, count: int
) -> None:
    """Complete the query's record with its keys, which a counting sort puts in the order of their buckets."""
    record, buckets = query % gradient.chunk, gradient.buckets
    offsets, in_packed = gradient.offsets + record * layout.keys, gradient.in_packed + record * layout.keys
    ends = gradient.ends + record * buckets
    if buckets == 1:
        ends[0] = count
        for key in range(count):
            offsets[key], in_packed[key] = selected.offsets[key], 4 * key
    else:
        for bucket in range(buckets):
            ends[bucket] = 0
        for key in range(count):
            ends[_bucket_of(selected.keys[key], buckets)] += 1
        start = 0
        for bucket in range(buckets):
            ends[bucket], start = start, start + ends[bucket]
        for key in range(count):
            bucket = _bucket_of(selected.keys[key], buckets)
            offsets[ends[bucket]], in_packed[ends[bucket]] = selected.offsets[key], 4 * key
            ends[bucket] += 1
    finish(tasks)


@compiled
def _bucket_of(key: int, buckets: int) -> int:
    """Hash a key by multiplication, which spreads out both consecutive keys and evenly spaced ones."""
    return (key * 40503 & 0xFFFF) * buckets >> 16


@compiled
def _add_bucket(layout: Layout, gradient: KeyGradient, record: int, bucket: int) -> None:
    ends, heads = gradient.ends + record * gradient.buckets, layout.heads
    start = ends[bucket - 1] if bucket else 0
    first, count = record * layout.keys + start, ends[bucket] - start
    # A part is (first column, columns, first operand, operands). If the value is the key, one matmul adds both terms.
    if layout.value_start:
        parts = (0, layout.key_width, 0, heads), (layout.value_start, layout.value_width, heads, heads)
    else:
        shared = layout.value_width
        parts = (0, shared, 0, 2 * heads), (shared, layout.key_width - shared, 0, heads)
    operands, packed_pair = record_of(layout, gradient, record)
    for column, columns, operand, depth in parts:
        sums = Matrix(gradient.sums + column, gradient.offsets + first)
        factors = Matrix(packed_pair, gradient.in_packed + first)
        rows = Matrix(operands + column, layout.by_row + operand)
        matmul(sums, factors, layout.by_head + operand, rows, count, columns, depth, True)
