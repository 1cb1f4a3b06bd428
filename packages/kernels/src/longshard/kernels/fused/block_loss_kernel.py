"""The indexer's loss over the selected blocks, and its gradients. `block_tiles.py` explains the words.

A task walks its blocks twice: for the statistics of the index scores' softmax, and then for the loss. Each query has
one record for all the heads of the task's key head, and a piece holds the index key where attention's has the value.
"""

import math
from typing import NamedTuple

from .block_tiles import (
    FINISHED,
    PIECE,
    TILE_RECORDS,
    Plan,
    Walk,
    add_to_keys,
    add_to_records,
    begin_tile,
    dot_piece,
    mask_row,
    read_piece,
    sort_by_block,
    task_of,
    transpose_piece,
    update_softmax,
    wait_for_turn,
)
from .compiling import LANES, compiled, kernel
from .dense_kernels import LOWEST
from .dense_tiles import KeySums, sums_at
from .layout import Layout
from .pointers import Floats, fill
from .rows import Rows, Scalars, read_row, scalars_at, write_row
from .tasks import Tasks, claim, report_progress
from .vectors import broadcast, exp, lane, load, log, store, sum_of_lanes, where_positive


class LossArguments(NamedTuple):
    """The loss's inputs and results."""

    query: Rows
    key: Rows
    scale: float
    row_max: Scalars
    row_sum: Scalars
    index_query: Rows
    index_key: Rows
    losses: Scalars
    with_gradients: bool
    d_query: Rows


class Fields(NamedTuple):
    """Where the parts of a record begin. The index query comes first."""

    d_query: int
    losses: int
    """A vector of the loss's partial sums."""
    heads: int
    """Attention's scaled query for each head."""
    softmax: int
    """The index scores' online softmax. After the first walk, its first number is the logarithm of the sum."""
    stats: int
    """For each head: `row_max`, and the head's weight in the target divided by `row_sum`."""
    size: int


def fields_of(layout: Layout) -> Fields:
    """Lay out a record."""
    heads = 2 * layout.value_width + LANES
    softmax = heads + layout.heads * layout.key_width
    stats = softmax + LANES + 1
    return Fields(layout.value_width, 2 * layout.value_width, heads, softmax, stats, stats + 2 * layout.heads)


@kernel
def block_loss(
    tasks: Tasks, layout: Layout, plan: Plan, walk: Walk, fields: Fields, loss: LossArguments, sums: KeySums
) -> bool:
    """Compute the losses and the gradients of up to `tasks.quota` chunks. Return whether no task is left."""
    index, index_width = layout.value_start, layout.value_width
    for _ in range(tasks.quota):
        task = claim(tasks)
        if task >= tasks.total:
            return True
        key_head, first, count = task_of(plan, task)
        for number in range(count):
            _read_record(layout, fields, loss, walk.records + number * plan.record, first + number, key_head)
        blocks = sort_by_block(plan, walk, key_head, first, count)
        _index_statistics(layout, plan, walk, fields, loss, first, count, blocks)
        for block in range(blocks):
            if loss.with_gradients:  # all key heads add to the one index key
                wait_for_turn(plan, walk, sums, task, 1, block)
            for key in range(walk.firsts[block], walk.stops[block], PIECE):
                keys = min(PIECE, walk.stops[block] - key)
                read_piece(layout, walk, loss.key, key_head, 0, key, keys)
                read_piece(layout, walk, loss.index_key, 0, index, key, keys)
                transpose_piece(layout, plan, walk, 0, index + index_width, keys)
                for start in range(walk.bounds[block], walk.bounds[block + 1], TILE_RECORDS):
                    records, seen = begin_tile(plan, walk, first, block, start, 1, key, keys)
                    _sum_target(layout, plan, walk, fields, loss.key.width, records, seen)
                    dot_piece(plan, walk, walk.logits, 0, index, loss.index_key.width, records, seen)
                    _add_divergence(plan, walk, fields, records, seen)
                    if loss.with_gradients:
                        add_to_keys(plan, walk, sums_at(sums, 0, key, 0), walk.logits, 0, index_width, records, seen)
                        add_to_records(
                            layout, plan, walk, walk.logits, fields.d_query, index, index_width, records, seen
                        )
        report_progress(sums.progress + task, FINISHED)
        for number in range(count):
            record = walk.records + number * plan.record
            scalars_at(loss.losses, first + number)[key_head] = lane(sum_of_lanes(load(record + fields.losses)), 0)
            if loss.with_gradients:
                write_row(loss.d_query, first + number, key_head, record + fields.d_query, 1.0)
    return False


@compiled
def _read_record(
    layout: Layout, fields: Fields, loss: LossArguments, record: Floats, query: int, key_head: int
) -> None:
    read_row(loss.index_query, query, key_head, record, 1.0)
    fill(record + fields.d_query, fields.heads - fields.d_query, 0.0)
    fill(record + fields.softmax, LANES, 0.0)
    record[fields.softmax + LANES] = LOWEST
    for own in range(layout.heads):
        head, stats = key_head * layout.heads + own, record + (fields.stats + 2 * own)
        read_row(loss.query, query, head, record + (fields.heads + own * layout.key_width), loss.scale)
        stats[0] = scalars_at(loss.row_max, query)[head]
        stats[1] = 1 / (layout.heads * max(scalars_at(loss.row_sum, query)[head], 1.0))


@compiled
def _index_statistics(
    layout: Layout, plan: Plan, walk: Walk, fields: Fields, loss: LossArguments, first: int, count: int, blocks: int
) -> None:
    index, width = layout.value_start, loss.index_key.width
    for block in range(blocks):
        for key in range(walk.firsts[block], walk.stops[block], PIECE):
            keys = min(PIECE, walk.stops[block] - key)
            read_piece(layout, walk, loss.index_key, 0, index, key, keys)
            transpose_piece(layout, plan, walk, index, width, keys)
            for start in range(walk.bounds[block], walk.bounds[block + 1], TILE_RECORDS):
                records, seen = begin_tile(plan, walk, first, block, start, 1, key, keys)
                dot_piece(plan, walk, walk.logits, 0, index, width, records, seen)
                update_softmax(plan, walk, fields.softmax, 0, records, seen)
    for number in range(count):
        softmax = walk.records + (number * plan.record + fields.softmax)
        softmax[0] = math.log(max(lane(sum_of_lanes(load(softmax)), 0), 1.0))


@compiled
def _sum_target(layout: Layout, plan: Plan, walk: Walk, fields: Fields, width: int, records: int, keys: int) -> None:
    """Write the mean of the heads' probabilities into `walk.d_logits`."""
    fill(walk.d_logits, records * plan.stride, 0.0)
    for head in range(layout.heads):
        dot_piece(plan, walk, walk.logits, fields.heads + head * layout.key_width, 0, width, records, keys)
        for row in range(records):
            logits, target = walk.logits + row * plan.stride, walk.d_logits + row * plan.stride
            stats = walk.records + (walk.tile[row] + fields.stats + 2 * head)
            row_max, factor = broadcast(stats[0]), broadcast(stats[1])
            mask_row(logits, walk.visible[row], keys)
            for column in range(0, keys, LANES):
                store(target + column, load(target + column) + factor * exp(load(logits + column) - row_max))


@compiled
def _add_divergence(plan: Plan, walk: Walk, fields: Fields, records: int, keys: int) -> None:
    """Add the piece's part of each query's loss, and replace the scores by their gradient, `predicted - target`."""
    for row in range(records):
        scores, targets = walk.logits + row * plan.stride, walk.d_logits + row * plan.stride
        record = walk.records + walk.tile[row]
        index_max, log_sum = broadcast(record[fields.softmax + LANES]), broadcast(record[fields.softmax])
        mask_row(scores, walk.visible[row], keys)
        acc = broadcast(0.0)
        for column in range(0, keys, LANES):
            target, log_predicted = load(targets + column), load(scores + column) - index_max - log_sum
            acc = acc + where_positive(target, target * (log(target) - log_predicted))
            store(scores + column, exp(log_predicted) - target)
        store(record + fields.losses, load(record + fields.losses) + acc)
