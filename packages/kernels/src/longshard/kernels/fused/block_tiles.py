"""The walk over selected blocks, which block attention and its loss share.

A task is a *chunk* of consecutive queries, for one key head. It sorts the chunk's selections by block, reads each block
once, and multiplies it with all the queries that selected it, a *tile* of them at a time. What a query needs, and what
it accumulates, lies in an fp32 *record*. The matmuls find the records by offsets, so no query is gathered.

The vector lanes run along the keys. A *key buffer* has a column for each key of a *piece*, which is a block or a part
of a large one, and a row for each of the tile's records or for each channel.
"""

import math
from typing import NamedTuple

from .compiling import LANES, compiled, inlined
from .dense_tiles import KeySums
from .layout import Layout, whole_vectors
from .matmuls import Matrix, matmul, transpose
from .pointers import Floats, Ints, Longs, fill
from .rows import Rows, prefetch_row, read_row
from .tasks import report_progress, wait_for
from .vectors import broadcast, count_above, exp, lane, load, max_of_lanes, maximum, store

TILE_RECORDS = 64
PIECE = 128
"""The most keys that are multiplied at once."""
FINISHED = 2**32
"""The progress of a task that adds to no more keys."""


class Plan(NamedTuple):
    """A call's selection and its division into tasks, which all threads share."""

    indices: Ints
    ranges: Longs
    queries: int
    key_heads: int
    slots: int
    block_size: int
    chunk: int
    """The number of queries in a task."""
    chunk_ends: Longs
    """For each chunk, the end of the keys that its queries see."""
    record: int
    """The distance between records."""
    stride: int
    """The distance between the rows of a key buffer."""
    steps: Longs
    by_buffer_row: Longs
    """The multiples of 1, and of `stride`."""


class Walk(NamedTuple):
    """One thread's memory."""

    records: Floats
    counts: Ints
    """A counter for each key row, which is zero between tasks."""
    firsts: Ints
    stops: Ints
    bounds: Longs
    members: Ints
    """Block `b` covers `[firsts[b], stops[b])`. The chunk's queries `members[bounds[b] : bounds[b + 1]]` select it."""
    tile: Longs
    visible: Longs
    """Where each of the tile's records begins, and how many of the piece's keys it sees."""
    piece: Floats
    transposed: Floats
    """The piece with a row for each key, as the `Layout` describes it, and as a key buffer."""
    logits: Floats
    d_logits: Floats
    """Two key buffers."""


@inlined
def task_of(plan: Plan, task: int) -> tuple[int, int, int]:
    """Return a task's key head, its first query and its number of queries."""
    number, key_head = divmod(task, plan.key_heads)
    return key_head, number * plan.chunk, min(plan.chunk, plan.queries - number * plan.chunk)


@compiled
def sort_by_block(plan: Plan, walk: Walk, key_head: int, first: int, count: int) -> int:
    """List a chunk's blocks in ascending order, each with its queries in theirs. Return the number of blocks."""
    low, high = 2**31, 0
    for query in range(first, first + count):
        for slot in range(plan.slots):
            row = _selected(plan, query, key_head, slot)
            if row >= 0:
                walk.counts[row] += 1
                low, high = min(low, row), max(high, row + 1)
    blocks = total = 0
    for row in range(low, high):
        if walk.counts[row]:
            # `bounds[b + 1]` starts where the block begins, and moves to its end as the queries are placed.
            walk.firsts[blocks], walk.stops[blocks], walk.bounds[blocks + 1] = row, row, total
            total += walk.counts[row]
            walk.counts[row] = blocks
            blocks += 1
    for query in range(first, first + count):
        for slot in range(plan.slots):
            row = _selected(plan, query, key_head, slot)
            if row >= 0:
                block = walk.counts[row]
                walk.members[walk.bounds[block + 1]] = query - first
                walk.bounds[block + 1] += 1
                walk.stops[block] = max(walk.stops[block], min(row + plan.block_size, plan.ranges[2 * query + 1]))
    for block in range(blocks):
        walk.counts[walk.firsts[block]] = 0
    return blocks


@inlined
def _selected(plan: Plan, query: int, key_head: int, slot: int) -> int:
    """Return a slot's first key row, or -1. An unchecked index must not reach memory."""
    row = plan.indices[(query * plan.key_heads + key_head) * plan.slots + slot]
    return int(row) if plan.ranges[2 * query] <= row < plan.ranges[2 * query + 1] else -1


@compiled
def begin_tile(
    plan: Plan, walk: Walk, first: int, block: int, start: int, per_query: int, key: int, keys: int
) -> tuple[int, int]:
    """Take a block's records from number `start` on, where each query has `per_query` records.

    Returns:
        How many records were taken, and the most keys of the piece `[key, key + keys)` that one of them sees.
    """
    records, most = min(TILE_RECORDS, walk.bounds[block + 1] * per_query - start), 0
    member, own = divmod(start, per_query)
    for row in range(records):
        query = walk.members[member]
        walk.tile[row] = (query * per_query + own) * plan.record
        walk.visible[row] = max(0, min(keys, plan.ranges[2 * (first + query) + 1] - key))
        most = max(most, walk.visible[row])
        own += 1
        if own == per_query:
            member, own = member + 1, 0
    return records, most


@compiled
def read_piece(layout: Layout, walk: Walk, source: Rows, head: int, column: int, key: int, keys: int) -> None:
    """Upcast `keys` rows of one head, from `key` on, into the piece's columns from `column` on."""
    for row in range(keys):
        read_row(source, key + row, head, walk.piece + (row * layout.row_stride + column), 1.0)
        prefetch_row(source, key + row + 8, head)


@compiled
def transpose_piece(layout: Layout, plan: Plan, walk: Walk, column: int, width: int, keys: int) -> None:
    """Transpose some of the piece's columns into the same rows of `walk.transposed`."""
    target = walk.transposed + column * plan.stride
    transpose(target, plan.stride, walk.piece + column, layout.row_stride, keys, width)


@compiled
def dot_piece(
    plan: Plan, walk: Walk, by_key: Floats, field: int, column: int, width: int, records: int, keys: int
) -> None:
    """Compute the key buffer `records[:, field : field + width] @ piece[:, column : column + width].T`."""
    result, left = Matrix(by_key, plan.by_buffer_row), Matrix(walk.records + field, walk.tile)
    right = Matrix(walk.transposed + column * plan.stride, plan.by_buffer_row)
    matmul(result, left, plan.steps, right, records, whole_vectors(keys), width, False)


@compiled
def add_to_records(
    layout: Layout, plan: Plan, walk: Walk, by_key: Floats, field: int, column: int, width: int, records: int, keys: int
) -> None:
    """Compute `records[:, field : field + width] += by_key @ piece[:, column : column + width]`, in whole vectors."""
    result, right = Matrix(walk.records + field, walk.tile), Matrix(walk.piece + column, layout.by_row)
    matmul(result, Matrix(by_key, plan.by_buffer_row), plan.steps, right, records, width, keys, True)


@compiled
def add_to_keys(
    plan: Plan, walk: Walk, sums: Matrix, by_key: Floats, field: int, width: int, records: int, keys: int
) -> None:
    """Compute `sums += by_key.T @ records[:, field : field + width]`, in whole vectors."""
    left, right = Matrix(by_key, plan.steps), Matrix(walk.records + field, walk.tile)
    matmul(sums, left, plan.by_buffer_row, right, keys, width, records, True)


@compiled
def wait_for_turn(plan: Plan, walk: Walk, sums: KeySums, task: int, step: int, block: int) -> None:
    """Wait until the earlier tasks that add to the same sums, which are `step` apart, have passed this block."""
    report_progress(sums.progress + task, walk.firsts[block])
    for earlier in range(task - step, -1, -step):
        if plan.chunk_ends[earlier // plan.key_heads] > walk.firsts[block]:
            wait_for(sums.progress + earlier, walk.stops[block])


@inlined
def mask_row(row: Floats, visible: int, keys: int) -> None:
    """Write -inf into a key buffer's row after its visible keys, up to the end of the last vector."""
    fill(row + visible, whole_vectors(keys) - visible, -math.inf)


@compiled
def update_softmax(plan: Plan, walk: Walk, field: int, width: int, records: int, keys: int) -> None:
    """Replace `walk.logits` by `exp(logit - row_max)`, and bring the records' online softmax up to date.

    From `field` on, a record has `width` accumulated values, a vector of partial sums, and then `row_max`.
    """
    for row in range(records):
        logits, acc = walk.logits + row * plan.stride, walk.records + (walk.tile[row] + field)
        mask_row(logits, walk.visible[row], keys)
        largest = row_max = broadcast(acc[width + LANES])
        for column in range(0, keys, LANES):
            largest = maximum(load(logits + column), largest)
        if count_above(largest, lane(row_max, 0)):  # this is rare after a query's first blocks
            old_max, row_max = row_max, max_of_lanes(largest)
            rescale, acc[width + LANES] = exp(old_max - row_max), lane(row_max, 0)
            for column in range(0, width + LANES, LANES):
                store(acc + column, rescale * load(acc + column))
        row_sum = load(acc + width)
        for column in range(0, keys, LANES):
            probabilities = exp(load(logits + column) - row_max)
            store(logits + column, probabilities)
            row_sum = row_sum + probabilities
        store(acc + width, row_sum)
