"""The dense indexer loss and its gradients. A task is a tile of queries, with all their heads."""

import math
from typing import NamedTuple

from .compiling import LANES, compiled, kernel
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
from .rows import Queries, Rows, Scalars, read_query, read_row, scalars_at, write_row
from .tasks import Tasks, claim, report_progress, wait_for
from .vectors import broadcast, exp, load, log, store, where_positive

_BUFFER_SIZE = KEY_BLOCK * TILE


class TeacherArguments(NamedTuple):
    """The attention that the indexer imitates, and one thread's lane buffers for it.

    Each field whose name ends in `buffers` holds a lane buffer for each head.
    """

    queries: Queries
    kv: Rows
    key_heads: int
    row_max: Scalars
    row_sum: Scalars
    head_weights: Scalars
    query_buffers: Floats
    max_buffers: Floats
    factor_buffers: Floats
    """Each head's weight in the target, divided by its `row_sum`."""
    logits: Floats
    target: Scalars
    """The target of each query's range, which `dense_target` writes, and the loss reads if `is_given`."""
    is_given: bool


class IndexerArguments(NamedTuple):
    """The indexer's inputs and results."""

    query: Rows
    key: Rows
    weights: Scalars
    queries: int
    index_max: Floats
    index_sum: Floats
    losses: Floats
    with_gradients: bool
    d_query: Rows
    d_weights: Scalars
    relu: bool


class Scratch(NamedTuple):
    """One thread's lane buffers for the indexer. Each of the first six holds a buffer for each head."""

    query: Floats
    query_rows: Floats
    """These are not transposed. Their columns past the width stay zero."""
    weights: Floats
    dots: Floats
    d_query: Floats
    d_weights: Floats
    target: Floats
    scores: Floats
    index_max: Floats
    log_sum: Floats
    losses: Floats


@kernel
def dense_loss(
    tasks: Tasks,
    teacher_layout: Layout,
    teacher: TeacherArguments,
    layout: Layout,
    indexer: IndexerArguments,
    tile: Tile,
    scratch: Scratch,
    sums: KeySums,
) -> bool:
    """Compute the losses and the gradients of up to `tasks.quota` tiles. Return whether no task is left.

    The loss is `sum of target * (log(target) - log(predicted))`, and the scores' gradient is `predicted - target`.
    """
    heads, width = layout.heads, indexer.query.width
    for _ in range(tasks.quota):
        task = claim(tasks)
        if task >= tasks.total:
            return True
        first, lanes = task * TILE, min(TILE, indexer.queries - task * TILE)
        span_start, span_end = begin_tile(tile, first, lanes, 1)
        if not teacher.is_given:
            _read_teacher(teacher_layout, teacher, tile, first, lanes)
        _read_indexer(layout, indexer, scratch, first, lanes)
        waits = indexer.with_gradients and task > 0
        for key in range(span_start, span_end, KEY_BLOCK):
            keys = min(KEY_BLOCK, span_end - key)
            if lanes_seeing(tile, lanes, key, keys)[0]:
                if teacher.is_given:
                    _copy_target(teacher, tile, scratch.target, first, lanes, key, keys)
                else:
                    _sum_target(teacher_layout, teacher, tile, scratch.target, lanes, key, keys)
                read_block(layout, tile, indexer.key, 0, key, keys)
                _score(layout, tile, scratch, width, lanes, keys, indexer.relu)
                mask_out(tile, scratch.target, lanes, key, keys, 0.0)
                mask_out(tile, scratch.scores, lanes, key, keys, -math.inf)
                _add_divergence(scratch, lanes, keys)
                if indexer.with_gradients:
                    _through_relu(layout, tile, scratch, width, lanes, keys, indexer.relu)
                    if waits:
                        wait_for(sums.progress + (task - 1), key + keys)
                    for head in range(heads):
                        d_dots = scratch.dots + head * _BUFFER_SIZE
                        rows = scratch.query_rows + head * TILE * layout.row_stride
                        add_to_keys(layout, tile, sums_at(sums, 0, key, 0), d_dots, rows, sums.width, lanes, keys)
                    report_progress(sums.progress + task, key + keys)
        _write_results(layout, indexer, tile, scratch, first, lanes)
        if waits:
            wait_for(sums.progress + (task - 1), sums.tokens)
        report_progress(sums.progress + task, sums.tokens)
    return False


@kernel
def dense_target(
    tasks: Tasks, layout: Layout, teacher: TeacherArguments, tile: Tile, buffer: Floats, queries: int
) -> bool:
    """Write the target of up to `tasks.quota` tiles. Return whether no task is left."""
    for _ in range(tasks.quota):
        task = claim(tasks)
        if task >= tasks.total:
            return True
        first, lanes = task * TILE, min(TILE, queries - task * TILE)
        span_start, span_end = begin_tile(tile, first, lanes, 1)
        _read_teacher(layout, teacher, tile, first, lanes)
        for key in range(span_start, span_end, KEY_BLOCK):
            keys = min(KEY_BLOCK, span_end - key)
            if lanes_seeing(tile, lanes, key, keys)[0]:
                _sum_target(layout, teacher, tile, buffer, lanes, key, keys)
                _copy_target(teacher, tile, buffer, first, lanes, key, keys)
    return False


@compiled
def _copy_target(
    teacher: TeacherArguments, tile: Tile, buffer: Floats, first: int, lanes: int, key: int, keys: int
) -> None:
    """Copy a block's visible part of a given target into a lane buffer, or else the other way."""
    for lane in range(lanes):
        own, start = scalars_at(teacher.target, first + lane), tile.starts[lane]
        for seen in range(max(start, key), min(tile.ends[lane], key + keys)):
            if teacher.is_given:
                buffer[(seen - key) * TILE + lane] = own[seen - start]
            else:
                own[seen - start] = buffer[(seen - key) * TILE + lane]


@compiled
def _read_teacher(layout: Layout, teacher: TeacherArguments, tile: Tile, first: int, lanes: int) -> None:
    width = teacher.queries.query.width + teacher.queries.rope.width
    for head in range(teacher.key_heads * layout.heads):
        for position in range(lanes):
            query, place = first + position, head * TILE + position
            read_query(teacher.queries, query, head, tile.block + layout.by_row[position])
            teacher.max_buffers[place] = scalars_at(teacher.row_max, query)[head]
            row_sum = max(scalars_at(teacher.row_sum, query)[head], 1.0)
            teacher.factor_buffers[place] = scalars_at(teacher.head_weights, query)[head] / row_sum
        transpose_in(layout, teacher.query_buffers + head * layout.key_width * TILE, tile.block, lanes, width)


@compiled
def _read_indexer(layout: Layout, indexer: IndexerArguments, scratch: Scratch, first: int, lanes: int) -> None:
    heads, width = layout.heads, indexer.query.width
    fill(scratch.d_query, heads * layout.key_width * TILE, 0.0)
    fill(scratch.d_weights, heads * TILE, 0.0)
    for position in range(lanes):
        query = first + position
        scratch.index_max[position], scratch.losses[position] = indexer.index_max[query], 0.0
        scratch.log_sum[position] = math.log(max(indexer.index_sum[query], 1.0))
    for head in range(heads):
        rows = scratch.query_rows + head * TILE * layout.row_stride
        for position in range(lanes):
            read_row(indexer.query, first + position, head, rows + layout.by_row[position], 1.0)
            scratch.weights[head * TILE + position] = scalars_at(indexer.weights, first + position)[head]
        transpose_in(layout, scratch.query + head * layout.key_width * TILE, rows, lanes, width)


@compiled
def _sum_target(
    layout: Layout, teacher: TeacherArguments, tile: Tile, target: Floats, lanes: int, key: int, keys: int
) -> None:
    """Sum the heads' weighted probabilities for one block. The caller must zero the keys that a lane does not see."""
    width = teacher.queries.query.width + teacher.queries.rope.width
    fill(target, keys * TILE, 0.0)
    for head in range(teacher.key_heads * layout.heads):
        if head % layout.heads == 0:
            read_block(layout, tile, teacher.kv, head // layout.heads, key, keys)
        dot_block(
            layout, tile, teacher.logits, teacher.query_buffers + head * layout.key_width * TILE, 0, width, lanes, keys
        )
        for column in range(0, lanes, LANES):
            row_max = load(teacher.max_buffers + (head * TILE + column))
            factor = load(teacher.factor_buffers + (head * TILE + column))
            for place in range(column, keys * TILE, TILE):
                store(target + place, load(target + place) + factor * exp(load(teacher.logits + place) - row_max))


@compiled
def _score(layout: Layout, tile: Tile, scratch: Scratch, width: int, lanes: int, keys: int, relu: bool) -> None:
    """Write the scores, and keep each head's `relu(query . key)` in `scratch.dots`."""
    fill(scratch.scores, keys * TILE, 0.0)
    for head in range(layout.heads):
        dots = scratch.dots + head * _BUFFER_SIZE
        dot_block(layout, tile, dots, scratch.query + head * layout.key_width * TILE, 0, width, lanes, keys)
        for column in range(0, lanes, LANES):
            weights = load(scratch.weights + (head * TILE + column))
            for place in range(column, keys * TILE, TILE):
                positive = where_positive(load(dots + place), load(dots + place)) if relu else load(dots + place)
                store(dots + place, positive)
                store(scratch.scores + place, load(scratch.scores + place) + weights * positive)


@compiled
def _add_divergence(scratch: Scratch, lanes: int, keys: int) -> None:
    """Add the block's part of each lane's loss, and replace the scores by their gradient."""
    for column in range(0, lanes, LANES):
        index_max, log_sum, acc = load(scratch.index_max + column), load(scratch.log_sum + column), broadcast(0.0)
        for place in range(column, keys * TILE, TILE):
            target, log_predicted = load(scratch.target + place), load(scratch.scores + place) - index_max - log_sum
            acc = acc + where_positive(target, target * (log(target) - log_predicted))
            store(scratch.scores + place, exp(log_predicted) - target)
        store(scratch.losses + column, load(scratch.losses + column) + acc)


@compiled
def _through_relu(layout: Layout, tile: Tile, scratch: Scratch, width: int, lanes: int, keys: int, relu: bool) -> None:
    """Add to the gradients of the weights and the query, and replace the dot products by their gradient."""
    for head in range(layout.heads):
        dots = scratch.dots + head * _BUFFER_SIZE
        for column in range(0, lanes, LANES):
            weights = load(scratch.weights + (head * TILE + column))
            d_weights, acc = scratch.d_weights + (head * TILE + column), broadcast(0.0)
            for place in range(column, keys * TILE, TILE):
                positive, d_scores = load(dots + place), load(scratch.scores + place)
                acc = acc + positive * d_scores
                store(dots + place, where_positive(positive, weights * d_scores) if relu else weights * d_scores)
            store(d_weights, load(d_weights) + acc)
        accumulate_block(layout, tile, dots, scratch.d_query + head * layout.key_width * TILE, 0, width, lanes, keys)


@compiled
def _write_results(
    layout: Layout, indexer: IndexerArguments, tile: Tile, scratch: Scratch, first: int, lanes: int
) -> None:
    width = indexer.query.width
    for position in range(lanes):
        indexer.losses[first + position] = scratch.losses[position]
    for head in range(layout.heads if indexer.with_gradients else 0):
        transpose_out(layout, scratch.d_query + head * layout.key_width * TILE, tile.block, lanes, width)
        for position in range(lanes):
            write_row(indexer.d_query, first + position, head, tile.block + layout.by_row[position], 1.0)
            scalars_at(indexer.d_weights, first + position)[head] = scratch.d_weights[head * TILE + position]
