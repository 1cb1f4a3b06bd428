"""Dense attention with a running softmax. A task is a tile of the pairs of queries and heads of one key head."""

import math
from typing import NamedTuple

from .compiling import LANES, compiled, inlined, kernel
from .dense_tiles import (
    KEY_BLOCK,
    TILE,
    KeySums,
    Tile,
    add_to_keys,
    begin_tile,
    dot_block,
    from_sheet,
    hide,
    lanes_seeing,
    mix_block,
    read_block,
    sums_at,
    to_sheet,
)
from .layout import Layout
from .pointers import Floats, fill
from .rows import Queries, Rows, Scalars, read_query, read_row, scalars_at, write_query, write_row
from .tasks import Tasks, claim, report_progress, wait_for
from .vectors import broadcast, exp, lane, load, maximum, store, sum_of_lanes

_LOWEST = -3.4e38
"""The running maximum starts finite, because -inf minus -inf is NaN for a query that has seen no key yet."""


class Attention(NamedTuple):
    """The inputs, and forward's results."""

    queries: Queries
    table: Rows
    pairs: int
    """The pairs of a query and a head that each key head has."""
    key_heads: int
    value_column: int
    output: Rows
    residual: Rows
    row_max: Scalars
    row_sum: Scalars


class Sheets(NamedTuple):
    """One thread's buffers, laid out as `dense_tiles.py` describes. Forward uses the first five."""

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
    """These two are not transposed. Their columns past the width stay zero."""


@kernel
def forward(tasks: Tasks, layout: Layout, tile: Tile, sheets: Sheets, attention: Attention) -> bool:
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
        to_sheet(layout, sheets.query, tile.block, lanes, width)
        fill(sheets.acc, value_width * TILE, 0.0)
        fill(sheets.row_max, TILE, _LOWEST)
        fill(sheets.row_sum, TILE, 0.0)
        for key in range(span_start, span_end, KEY_BLOCK):
            keys = min(KEY_BLOCK, span_end - key)
            if _block_logits(layout, tile, sheets, attention, key_head, lanes, key, keys):
                _update_softmax(sheets, value_width, lanes, keys)
                mix_block(layout, tile, sheets.logits, sheets.acc, attention.value_column, value_width, lanes, keys)
        from_sheet(layout, sheets.acc, tile.block, lanes, value_width)
        for position in range(lanes):
            query, head = _pair(layout, key_head, first + position)
            _write_results(layout, tile, sheets, attention, position, query, head)
    return False


@kernel
def backward(
    tasks: Tasks,
    layout: Layout,
    tile: Tile,
    sheets: Sheets,
    attention: Attention,
    d_output: Rows,
    d_lse: Scalars,
    d_queries: Queries,
    sums: KeySums,
) -> bool:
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
            _read_for_backward(layout, tile, sheets, attention, d_output, position, query, head)
            sheets.delta[position] -= scalars_at(d_lse, query)[head]
        to_sheet(layout, sheets.query, sheets.query_rows, lanes, width)
        to_sheet(layout, sheets.d_output, sheets.d_output_rows, lanes, d_output.width)
        fill(sheets.acc, width * TILE, 0.0)
        for key in range(span_start, span_end, KEY_BLOCK):
            keys = min(KEY_BLOCK, span_end - key)
            if _block_logits(layout, tile, sheets, attention, key_head, lanes, key, keys):
                dot_block(
                    layout, tile, sheets.d_logits, sheets.d_output, attention.value_column, d_output.width, lanes, keys
                )
                _softmax_backward(sheets, lanes, keys)
                mix_block(layout, tile, sheets.d_logits, sheets.acc, 0, width, lanes, keys)
                if number:
                    wait_for(before, key + keys)
                d_keys, d_values = sums_at(sums, key_head, key, 0), sums_at(sums, key_head, key, layout.value_start)
                add_to_keys(layout, tile, d_keys, sheets.d_logits, sheets.query_rows, layout.key_width, lanes, keys)
                add_to_keys(
                    layout, tile, d_values, sheets.logits, sheets.d_output_rows, layout.value_width, lanes, keys
                )
                report_progress(sums.progress + task, key + keys)
        from_sheet(layout, sheets.acc, tile.block, lanes, width)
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
    layout: Layout, tile: Tile, sheets: Sheets, attention: Attention, key_head: int, lanes: int, key: int, keys: int
) -> bool:
    """Read a block and compute its logits, unless no lane sees it. Returns whether one does."""
    some, whole = lanes_seeing(tile, lanes, key, keys)
    if some:
        width = attention.queries.query.width + attention.queries.rope.width
        read_block(layout, tile, attention.table, key_head, key, keys)
        dot_block(layout, tile, sheets.logits, sheets.query, 0, width, lanes, keys)
        if whole < lanes:
            hide(tile, sheets.logits, lanes, key, keys, -math.inf)
    return some > 0


@compiled
def _update_softmax(sheets: Sheets, value_width: int, lanes: int, keys: int) -> None:
    """Turn the logits into weights, and rescale what earlier blocks have summed."""
    for column in range(0, lanes, LANES):
        logits, acc = sheets.logits + column, sheets.acc + column
        previous = row_max = load(sheets.row_max + column)
        for row in range(0, keys * TILE, TILE):
            row_max = maximum(load(logits + row), row_max)
        rescale, row_sum = exp(previous - row_max), broadcast(0.0)
        for row in range(0, keys * TILE, TILE):
            weights = exp(load(logits + row) - row_max)
            store(logits + row, weights)
            row_sum = row_sum + weights
        store(sheets.row_max + column, row_max)
        store(sheets.row_sum + column, row_sum + rescale * load(sheets.row_sum + column))
        for row in range(0, value_width * TILE, TILE):
            store(acc + row, rescale * load(acc + row))


@compiled
def _write_results(
    layout: Layout, tile: Tile, sheets: Sheets, attention: Attention, position: int, query: int, head: int
) -> None:
    row_sum, exact, rounded = sheets.row_sum[position], tile.block + layout.by_row[position], tile.row
    scalars_at(attention.row_max, query)[head] = sheets.row_max[position] if row_sum else 0.0
    scalars_at(attention.row_sum, query)[head] = row_sum
    for start in range(0, attention.output.width, LANES):
        store(exact + start, load(exact + start) / broadcast(row_sum if row_sum else 1.0))
    write_row(attention.output, query, head, exact, 1.0)
    if attention.residual.width:
        read_row(attention.output, query, head, rounded, 1.0)
        for channel in range(attention.output.width):
            exact[channel] -= rounded[channel]
        write_row(attention.residual, query, head, exact, 1.0)


@compiled
def _read_for_backward(
    layout: Layout,
    tile: Tile,
    sheets: Sheets,
    attention: Attention,
    d_output: Rows,
    position: int,
    query: int,
    head: int,
) -> None:
    """Read one lane's inputs. Its `row_sum` gets the sum's reciprocal."""
    queries, start = attention.queries, position * layout.row_stride
    query_row, d_output_row, delta = sheets.query_rows + start, sheets.d_output_rows + start, broadcast(0.0)
    read_query(queries, query, head, query_row)
    read_row(d_output, query, head, d_output_row, 1.0)
    for part in (attention.output, attention.residual):
        fill(tile.row + part.width, -part.width % LANES, 0.0)
        read_row(part, query, head, tile.row, 1.0)
        for column in range(0, part.width, LANES):
            delta = delta + load(d_output_row + column) * load(tile.row + column)
    sheets.delta[position] = lane(sum_of_lanes(delta), 0)
    sheets.row_max[position] = scalars_at(attention.row_max, query)[head]
    sheets.row_sum[position] = 1 / max(scalars_at(attention.row_sum, query)[head], 1.0)


@compiled
def _softmax_backward(sheets: Sheets, lanes: int, keys: int) -> None:
    """From the logits and the probabilities' gradient, to the probabilities and the logits' gradient."""
    for column in range(0, lanes, LANES):
        row_max, reciprocal = load(sheets.row_max + column), load(sheets.row_sum + column)
        delta = load(sheets.delta + column)
        for place in range(column, keys * TILE, TILE):
            probabilities = exp(load(sheets.logits + place) - row_max) * reciprocal
            store(sheets.logits + place, probabilities)
            store(sheets.d_logits + place, probabilities * (load(sheets.d_logits + place) - delta))
