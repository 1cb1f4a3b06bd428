"""Block attention, with the key blocks outermost. Each (query, head) pair has a record; see `block_tiles.py`."""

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
from .dense_kernels import LOWEST, output_dot, write_output
from .dense_tiles import KeySums, sums_at
from .layout import Layout
from .pointers import fill
from .rows import Rows, Scalars, read_row, scalars_at, write_row
from .tasks import Tasks, claim, report_progress
from .vectors import broadcast, exp, lane, load, store, sum_of_lanes


class BlockArguments(NamedTuple):
    """Attention's inputs, and forward's results."""

    query: Rows
    key: Rows
    value: Rows
    scale: float
    output: Rows
    residual: Rows
    row_max: Scalars
    row_sum: Scalars


def forward_record(layout: Layout) -> int:
    """Return the size of forward's record: the scaled query, then the output's online softmax."""
    return layout.key_width + layout.value_width + LANES + 1


def backward_record(layout: Layout) -> int:
    """Return the size of backward's record: the query, `d_output`, `d_query`, `row_max`, `1 / row_sum` and delta."""
    return 2 * layout.key_width + layout.value_width + 3


@kernel
def forward(tasks: Tasks, layout: Layout, plan: Plan, walk: Walk, attention: BlockArguments) -> bool:
    """Compute the output and the statistics of up to `tasks.quota` chunks. Return whether no task is left."""
    heads, width, value_width = layout.heads, attention.key.width, layout.value_width
    output = value = layout.key_width  # where they begin, in a record and in a piece
    sums = output + value_width
    for _ in range(tasks.quota):
        task = claim(tasks)
        if task >= tasks.total:
            return True
        key_head, first, count = task_of(plan, task)
        for number in range(count * heads):
            query, head = first + number // heads, key_head * heads + number % heads
            record = walk.records + number * plan.record
            read_row(attention.query, query, head, record, attention.scale)
            fill(record + output, value_width + LANES, 0.0)
            record[sums + LANES] = LOWEST
        for block in range(sort_by_block(plan, walk, key_head, first, count)):
            for key in range(walk.firsts[block], walk.stops[block], PIECE):
                keys = min(PIECE, walk.stops[block] - key)
                read_piece(layout, walk, attention.key, key_head, 0, key, keys)
                read_piece(layout, walk, attention.value, key_head, value, key, keys)
                transpose_piece(layout, plan, walk, 0, width, keys)
                for start in range(walk.bounds[block] * heads, walk.bounds[block + 1] * heads, TILE_RECORDS):
                    records, seen = begin_tile(plan, walk, first, block, start, heads, key, keys)
                    dot_piece(plan, walk, walk.logits, 0, 0, width, records, seen)
                    update_softmax(plan, walk, output, value_width, records, seen)
                    add_to_records(layout, plan, walk, walk.logits, output, value, value_width, records, seen)
        for number in range(count * heads):
            query, head = first + number // heads, key_head * heads + number % heads
            record = walk.records + number * plan.record
            row_sum = lane(sum_of_lanes(load(record + sums)), 0)
            scalars_at(attention.row_max, query)[head] = record[sums + LANES] if row_sum else 0.0
            scalars_at(attention.row_sum, query)[head] = row_sum
            write_output(attention.output, attention.residual, query, head, record + output, row_sum, walk.logits)
    return False


@kernel
def backward(
    tasks: Tasks,
    layout: Layout,
    plan: Plan,
    walk: Walk,
    attention: BlockArguments,
    d_output: Rows,
    d_query: Rows,
    sums: KeySums,
) -> bool:
    """Compute the gradients of up to `tasks.quota` chunks. Return whether no task is left.

    With `P` the probabilities and `delta = d_output . output`, it computes `d_logits = P * (dP - delta)`.
    """
    heads, key_width, value_width = layout.heads, layout.key_width, layout.value_width
    incoming = value = key_width  # where they begin, in a record and in a piece
    gradient, stats = incoming + value_width, incoming + value_width + key_width
    for _ in range(tasks.quota):
        task = claim(tasks)
        if task >= tasks.total:
            return True
        key_head, first, count = task_of(plan, task)
        for number in range(count * heads):
            query, head = first + number // heads, key_head * heads + number % heads
            record = walk.records + number * plan.record
            read_row(attention.query, query, head, record, attention.scale)
            read_row(d_output, query, head, record + incoming, 1.0)
            fill(record + gradient, key_width, 0.0)
            record[stats] = scalars_at(attention.row_max, query)[head]
            record[stats + 1] = 1 / max(scalars_at(attention.row_sum, query)[head], 1.0)
            record[stats + 2] = output_dot(
                attention.output, attention.residual, query, head, record + incoming, walk.logits
            )
        for block in range(sort_by_block(plan, walk, key_head, first, count)):
            wait_for_turn(plan, walk, sums, task, plan.key_heads, block)
            for key in range(walk.firsts[block], walk.stops[block], PIECE):
                keys = min(PIECE, walk.stops[block] - key)
                read_piece(layout, walk, attention.key, key_head, 0, key, keys)
                read_piece(layout, walk, attention.value, key_head, value, key, keys)
                transpose_piece(layout, plan, walk, 0, key_width + value_width, keys)
                d_keys, d_values = sums_at(sums, key_head, key, 0), sums_at(sums, key_head, key, value)
                for start in range(walk.bounds[block] * heads, walk.bounds[block + 1] * heads, TILE_RECORDS):
                    records, seen = begin_tile(plan, walk, first, block, start, heads, key, keys)
                    dot_piece(plan, walk, walk.logits, 0, 0, attention.key.width, records, seen)
                    dot_piece(plan, walk, walk.d_logits, incoming, value, d_output.width, records, seen)
                    _softmax_backward(plan, walk, stats, records, seen)
                    add_to_keys(plan, walk, d_values, walk.logits, incoming, value_width, records, seen)
                    add_to_keys(plan, walk, d_keys, walk.d_logits, 0, key_width, records, seen)
                    add_to_records(layout, plan, walk, walk.d_logits, gradient, 0, key_width, records, seen)
        report_progress(sums.progress + task, FINISHED)
        for number in range(count * heads):
            query, head = first + number // heads, key_head * heads + number % heads
            write_row(d_query, query, head, walk.records + (number * plan.record + gradient), attention.scale)
    return False


@compiled
def _softmax_backward(plan: Plan, walk: Walk, field: int, records: int, keys: int) -> None:
    """Replace the logits by the probabilities, and the probabilities' gradient by the logits' gradient."""
    for row in range(records):
        logits, d_logits = walk.logits + row * plan.stride, walk.d_logits + row * plan.stride
        stats = walk.records + (walk.tile[row] + field)
        row_max, reciprocal, delta = broadcast(stats[0]), broadcast(stats[1]), broadcast(stats[2])
        mask_row(logits, walk.visible[row], keys)
        for column in range(0, keys, LANES):
            probabilities = exp(load(logits + column) - row_max) * reciprocal
            store(logits + column, probabilities)
            store(d_logits + column, probabilities * (load(d_logits + column) - delta))
