"""Dense attention with an online softmax. A task is one tile of the (query, head) pairs of one key head."""

import math
from typing import Any, NamedTuple

from .compiling import LANES, compiled, inlined, kernel
from .dense_tiles import (
    KEY_BLOCK,
    TILE,
    KeySums,
    Tile,
    accumulate_block,
    add_to_keys,
    begin_tile,
    dot_block,
    lanes_seeing,
    mask_out,
    read_block,
    sums_at,
    transpose_in,
    transpose_out,
)
from .layout import Layout
from .pointers import Floats, fill
from .rows import Queries, Rows, Scalars, read_query, read_row, scalars_at, write_query, write_row
from .tasks import Tasks, claim, report_progress, wait_for
from .vectors import broadcast, exp, lane, load, maximum, store, sum_of_lanes

LOWEST = -3.4e38
"""The running maximum starts finite, because -inf minus -inf is NaN for a query that has seen no key yet."""


class AttentionArguments(NamedTuple):
    """Attention's inputs, and forward's results."""

    queries: Queries
    kv: Rows
    pairs: int
    """The number of (query, head) pairs of each key head."""
    key_heads: int
    value_column: int
    output: Rows
    residual: Rows
    row_max: Scalars
    row_sum: Scalars


class Scratch(NamedTuple):
    """One thread's lane buffers, as `dense_tiles.py` describes them. Forward uses the first five."""

    query: Floats
    logits: Floats
    acc: Floats
    """The output, or in backward the query's gradient."""
    row_max: Floats
    row_sum: Floats
    delta: Floats
    d_output: Floats
    d_logits: Floats
    query_rows: Floats
    d_output_rows: Floats
    """The last two are not transposed: they have a row for each lane. Their columns past the width stay zero."""


@kernel
def forward(tasks: Tasks, layout: Layout, tile: Tile, scratch: Scratch, attention: AttentionArguments) -> bool:
    """Compute the output and the statistics of up to `tasks.quota` tiles. Return whether no task is left."""
    queries, value_width = attention.queries, attention.output.width
    width = queries.query.width + queries.rope.width
    for _ in range(tasks.quota):
        task = claim(tasks)
        if task >= tasks.total:
            return True
        # The last queries see the most keys. They go first, so that the threads end together.
        key_head, number = divmod(tasks.total - 1 - task, tasks.total // attention.key_heads)
        first, lanes = number * TILE, min(TILE, attention.pairs - number * TILE)
        span_start, span_end = begin_tile(tile, first, lanes, layout.heads)
        for position in range(lanes):
            query, head = _pair(layout, key_head, first + position)
            read_query(queries, query, head, tile.block + layout.by_row[position])
        transpose_in(layout, scratch.query, tile.block, lanes, width)
        fill(scratch.acc, value_width * TILE, 0.0)
        fill(scratch.row_max, TILE, LOWEST)
        fill(scratch.row_sum, TILE, 0.0)
        for key in range(span_start, span_end, KEY_BLOCK):
            keys = min(KEY_BLOCK, span_end - key)
            if _block_logits(layout, tile, scratch, attention, key_head, lanes, key, keys):
                _update_softmax(scratch, value_width, lanes, keys)
                accumulate_block(
                    layout, tile, scratch.logits, scratch.acc, attention.value_column, value_width, lanes, keys
                )
        transpose_out(layout, scratch.acc, tile.block, lanes, value_width)
        for position in range(lanes):
            query, head = _pair(layout, key_head, first + position)
            _write_results(layout, tile, scratch, attention, position, query, head)
    return False


@kernel
def backward(
    tasks: Tasks,
    layout: Layout,
    tile: Tile,
    scratch: Scratch,
    attention: AttentionArguments,
    d_output: Rows,
    d_lse: Scalars,
    d_queries: Queries,
    sums: KeySums,
) -> bool:
    """Compute the gradients of up to `tasks.quota` tiles. Return whether no task is left.

    With `P` the probabilities and `delta = d_output . output - d_lse`, it computes `d_logits = P * (dP - delta)`. A
    tile adds to a block of the keys' gradient only after the tile before it has passed that block.
    """
    width = d_queries.query.width + d_queries.rope.width
    for _ in range(tasks.quota):
        task = claim(tasks)
        if task >= tasks.total:
            return True
        key_head, number = divmod(task, tasks.total // attention.key_heads)
        first, lanes = number * TILE, min(TILE, attention.pairs - number * TILE)
        span_start, span_end = begin_tile(tile, first, lanes, layout.heads)
        before = sums.progress + (task - 1)
        for position in range(lanes):
            query, head = _pair(layout, key_head, first + position)
            _read_for_backward(layout, tile, scratch, attention, d_output, position, query, head)
            scratch.delta[position] -= scalars_at(d_lse, query)[head]
        transpose_in(layout, scratch.query, scratch.query_rows, lanes, width)
        transpose_in(layout, scratch.d_output, scratch.d_output_rows, lanes, d_output.width)
        fill(scratch.acc, width * TILE, 0.0)
        for key in range(span_start, span_end, KEY_BLOCK):
            keys = min(KEY_BLOCK, span_end - key)
            if _block_logits(layout, tile, scratch, attention, key_head, lanes, key, keys):
                dot_block(
                    layout,
                    tile,
                    scratch.d_logits,
                    scratch.d_output,
                    attention.value_column,
                    d_output.width,
                    lanes,
                    keys,
                )
                _softmax_backward(scratch, lanes, keys)
                accumulate_block(layout, tile, scratch.d_logits, scratch.acc, 0, width, lanes, keys)
                if number:
                    wait_for(before, key + keys)
                d_keys, d_values = sums_at(sums, key_head, key, 0), sums_at(sums, key_head, key, layout.value_start)
                add_to_keys(layout, tile, d_keys, scratch.d_logits, scratch.query_rows, layout.key_width, lanes, keys)
                add_to_keys(
                    layout, tile, d_values, scratch.logits, scratch.d_output_rows, layout.value_width, lanes, keys
                )
                report_progress(sums.progress + task, key + keys)
        transpose_out(layout, scratch.acc, tile.block, lanes, width)
        for position in range(lanes):
            query, head = _pair(layout, key_head, first + position)
            write_query(d_queries, query, head, tile.block + layout.by_row[position])
        if number:
            wait_for(before, sums.tokens)
        report_progress(sums.progress + task, sums.tokens)
    return False


@inlined
def _pair(layout: Layout, key_head: int, number: int) -> tuple[int, int]:
    query, head = divmod(number, layout.heads)
    return query, key_head * layout.heads + head


@compiled
def _block_logits(
    layout: Layout,
    tile: Tile,
    scratch: Scratch,
    attention: AttentionArguments,
    key_head: int,
    lanes: int,
    key: int,
    keys: int,
) -> bool:
    """Read a block of keys and compute its logits, unless no lane sees it. Return whether a lane does."""
    some, whole = lanes_seeing(tile, lanes, key, keys)
    if some:
        width = attention.queries.query.width + attention.queries.rope.width
        read_block(layout, tile, attention.kv, key_head, key, keys)
        dot_block(layout, tile, scratch.logits, scratch.query, 0, width, lanes, keys)
        if whole < lanes:
            mask_out(tile, scratch.logits, lanes, key, keys, -math.inf)
    return some > 0


@compiled
def _update_softmax(scratch: Scratch, value_width: int, lanes: int, keys: int) -> None:
    """Replace the logits by `exp(logit - row_max)`, and rescale what earlier blocks have accumulated."""
    for column in range(0, lanes, LANES):
        logits, acc = scratch.logits + column, scratch.acc + column
        old_max = row_max = load(scratch.row_max + column)
        for row in range(0, keys * TILE, TILE):
            row_max = maximum(load(logits + row), row_max)
        rescale, row_sum = exp(old_max - row_max), broadcast(0.0)
        for row in range(0, keys * TILE, TILE):
            probs = exp(load(logits + row) - row_max)
            store(logits + row, probs)
            row_sum = row_sum + probs
        store(scratch.row_max + column, row_max)
        store(scratch.row_sum + column, row_sum + rescale * load(scratch.row_sum + column))
        for row in range(0, value_width * TILE, TILE):
            store(acc + row, rescale * load(acc + row))


@compiled
def _write_results(
    layout: Layout, tile: Tile, scratch: Scratch, attention: AttentionArguments, position: int, query: int, head: int
) -> None:
    row_sum, acc = scratch.row_sum[position], tile.block + layout.by_row[position]
    scalars_at(attention.row_max, query)[head] = scratch.row_max[position] if row_sum else 0.0
    scalars_at(attention.row_sum, query)[head] = row_sum
    write_output(attention.output, attention.residual, query, head, acc, row_sum, tile.row)


@compiled
def write_output(
    output: Rows, residual: Rows, query: int, head: int, acc: Floats, row_sum: float, spare: Floats
) -> None:
    """Divide one row by the softmax's sum, and write it with its rounding error. `acc` and `spare` are overwritten."""
    for start in range(0, output.width, LANES):
        store(acc + start, load(acc + start) / broadcast(row_sum if row_sum else 1.0))
    write_row(output, query, head, acc, 1.0)
    if residual.width:
        read_row(output, query, head, spare, 1.0)
        for channel in range(output.width):
            acc[channel] -= spare[channel]
        write_row(residual, query, head, acc, 1.0)


@compiled
def output_dot(output: Rows, residual: Rows, query: int, head: int, d_output: Floats, spare: Floats) -> Any:
    """Return `d_output . output` for one row, with the output as it was before the downcast."""
    delta = broadcast(0.0)
    for part in (output, residual):
        fill(spare + part.width, -part.width % LANES, 0.0)
        read_row(part, query, head, spare, 1.0)
        for column in range(0, part.width, LANES):
            delta = delta + load(d_output + column) * load(spare + column)
    return lane(sum_of_lanes(delta), 0)


@compiled
def _read_for_backward(
    layout: Layout,
    tile: Tile,
    scratch: Scratch,
    attention: AttentionArguments,
    d_output: Rows,
    position: int,
    query: int,
    head: int,
) -> None:
    """Read one lane's inputs, and compute its delta. Its `row_sum` gets the reciprocal of the softmax's sum."""
    queries, start = attention.queries, position * layout.row_stride
    query_row, d_output_row = scratch.query_rows + start, scratch.d_output_rows + start
    read_query(queries, query, head, query_row)
    read_row(d_output, query, head, d_output_row, 1.0)
    scratch.delta[position] = output_dot(attention.output, attention.residual, query, head, d_output_row, tile.row)
    scratch.row_max[position] = scalars_at(attention.row_max, query)[head]
    scratch.row_sum[position] = 1 / max(scalars_at(attention.row_sum, query)[head], 1.0)


@compiled
def _softmax_backward(scratch: Scratch, lanes: int, keys: int) -> None:
    """Replace the logits by the probabilities, and the probabilities' gradient by the logits' gradient."""
    for column in range(0, lanes, LANES):
        row_max, reciprocal = load(scratch.row_max + column), load(scratch.row_sum + column)
        delta = load(scratch.delta + column)
        for place in range(column, keys * TILE, TILE):
            probabilities = exp(load(scratch.logits + place) - row_max) * reciprocal
            store(scratch.logits + place, probabilities)
            store(scratch.d_logits + place, probabilities * (load(scratch.d_logits + place) - delta))
