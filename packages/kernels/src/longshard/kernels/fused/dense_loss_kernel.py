"""The dense indexer loss and its gradients. A task is a tile of queries, with all their heads."""

import math
from typing import NamedTuple

from .compiling import LANES, compiled, kernel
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
from .rows import Queries, Rows, Scalars, read_query, read_row, scalars_at, write_row
from .tasks import Tasks, claim, report_progress, wait_for
from .vectors import broadcast, exp, load, log, store, where_positive

_SHEET = KEY_BLOCK * TILE


class Teacher(NamedTuple):
    """The attention that the indexer imitates, and one thread's sheets for it. All but `logits` are for each head."""

    queries: Queries
    table: Rows
    key_heads: int
    row_max: Scalars
    row_sum: Scalars
    head_weights: Scalars
    query_sheets: Floats
    max_sheets: Floats
    share_sheets: Floats
    """A head's weight over its softmax's sum."""
    logits: Floats


class Indexer(NamedTuple):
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


class Sheets(NamedTuple):
    """One thread's buffers for the indexer. The first six hold a sheet for each head."""

    query: Floats
    query_rows: Floats
    """These are not transposed. Their columns past the width stay zero."""
    weights: Floats
    products: Floats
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
    teacher: Teacher,
    layout: Layout,
    indexer: Indexer,
    tile: Tile,
    sheets: Sheets,
    sums: KeySums,
) -> bool:
    heads, width = layout.heads, indexer.query.width
    for _ in range(tasks.quota):
        task = claim(tasks)
        if task >= tasks.total:
            return True
        first, lanes = task * TILE, min(TILE, indexer.queries - task * TILE)
        span_start, span_end = begin_tile(tile, first, lanes, 1)
        _read_teacher(teacher_layout, teacher, tile, first, lanes)
        _read_indexer(layout, indexer, sheets, first, lanes)
        waits = indexer.with_gradients and task > 0
        for key in range(span_start, span_end, KEY_BLOCK):
            keys = min(KEY_BLOCK, span_end - key)
            if lanes_seeing(tile, lanes, key, keys)[0]:
                _sum_target(teacher_layout, teacher, tile, sheets.target, lanes, key, keys)
                read_block(layout, tile, indexer.key, 0, key, keys)
                _score(layout, tile, sheets, width, lanes, keys)
                hide(tile, sheets.target, lanes, key, keys, 0.0)
                hide(tile, sheets.scores, lanes, key, keys, -math.inf)
                _add_divergence(sheets, lanes, keys)
                if indexer.with_gradients:
                    _through_relu(layout, tile, sheets, width, lanes, keys)
                    if waits:
                        wait_for(sums.progress + (task - 1), key + keys)
                    for head in range(heads):
                        d_products = sheets.products + head * _SHEET
                        rows = sheets.query_rows + head * TILE * layout.row_stride
                        add_to_keys(layout, tile, sums_at(sums, 0, key, 0), d_products, rows, sums.width, lanes, keys)
                    report_progress(sums.progress + task, key + keys)
        _write_results(layout, indexer, tile, sheets, first, lanes)
        if waits:
            wait_for(sums.progress + (task - 1), sums.tokens)
        report_progress(sums.progress + task, sums.tokens)
    return False


@compiled
def _read_teacher(layout: Layout, teacher: Teacher, tile: Tile, first: int, lanes: int) -> None:
    width = teacher.queries.query.width + teacher.queries.rope.width
    for head in range(teacher.key_heads * layout.heads):
        for position in range(lanes):
            query, place = first + position, head * TILE + position
            read_query(teacher.queries, query, head, tile.block + layout.by_row[position])
            teacher.max_sheets[place] = scalars_at(teacher.row_max, query)[head]
            row_sum = max(scalars_at(teacher.row_sum, query)[head], 1.0)
            teacher.share_sheets[place] = scalars_at(teacher.head_weights, query)[head] / row_sum
        to_sheet(layout, teacher.query_sheets + head * layout.key_width * TILE, tile.block, lanes, width)


@compiled
def _read_indexer(layout: Layout, indexer: Indexer, sheets: Sheets, first: int, lanes: int) -> None:
    heads, width = layout.heads, indexer.query.width
    fill(sheets.d_query, heads * layout.key_width * TILE, 0.0)
    fill(sheets.d_weights, heads * TILE, 0.0)
    for position in range(lanes):
        query = first + position
        sheets.index_max[position], sheets.losses[position] = indexer.index_max[query], 0.0
        sheets.log_sum[position] = math.log(max(indexer.index_sum[query], 1.0))
    for head in range(heads):
        rows = sheets.query_rows + head * TILE * layout.row_stride
        for position in range(lanes):
            read_row(indexer.query, first + position, head, rows + layout.by_row[position], 1.0)
            sheets.weights[head * TILE + position] = scalars_at(indexer.weights, first + position)[head]
        to_sheet(layout, sheets.query + head * layout.key_width * TILE, rows, lanes, width)


@compiled
def _sum_target(layout: Layout, teacher: Teacher, tile: Tile, target: Floats, lanes: int, key: int, keys: int) -> None:
    """Sum the heads' weighted probabilities for one block. The caller must zero the keys that a lane does not see."""
    width = teacher.queries.query.width + teacher.queries.rope.width
    fill(target, keys * TILE, 0.0)
    for head in range(teacher.key_heads * layout.heads):
        if head % layout.heads == 0:
            read_block(layout, tile, teacher.table, head // layout.heads, key, keys)
        dot_block(
            layout, tile, teacher.logits, teacher.query_sheets + head * layout.key_width * TILE, 0, width, lanes, keys
        )
        for column in range(0, lanes, LANES):
            row_max = load(teacher.max_sheets + (head * TILE + column))
            share = load(teacher.share_sheets + (head * TILE + column))
            for place in range(column, keys * TILE, TILE):
                store(target + place, load(target + place) + share * exp(load(teacher.logits + place) - row_max))


@compiled
def _score(layout: Layout, tile: Tile, sheets: Sheets, width: int, lanes: int, keys: int) -> None:
    """Write the scores, and keep each head's products after the ReLU."""
    fill(sheets.scores, keys * TILE, 0.0)
    for head in range(layout.heads):
        products = sheets.products + head * _SHEET
        dot_block(layout, tile, products, sheets.query + head * layout.key_width * TILE, 0, width, lanes, keys)
        for column in range(0, lanes, LANES):
            weights = load(sheets.weights + (head * TILE + column))
            for place in range(column, keys * TILE, TILE):
                positive = where_positive(load(products + place), load(products + place))
                store(products + place, positive)
                store(sheets.scores + place, load(sheets.scores + place) + weights * positive)


@compiled
def _add_divergence(sheets: Sheets, lanes: int, keys: int) -> None:
    """Add the block's part of each lane's loss, and replace the scores by their gradient."""
    for column in range(0, lanes, LANES):
        index_max, log_sum, total = load(sheets.index_max + column), load(sheets.log_sum + column), broadcast(0.0)
        for place in range(column, keys * TILE, TILE):
            target, log_predicted = load(sheets.target + place), load(sheets.scores + place) - index_max - log_sum
            total = total + where_positive(target, target * (log(target) - log_predicted))
            store(sheets.scores + place, exp(log_predicted) - target)
        store(sheets.losses + column, load(sheets.losses + column) + total)


@compiled
def _through_relu(layout: Layout, tile: Tile, sheets: Sheets, width: int, lanes: int, keys: int) -> None:
    """Add to the gradients of the weights and the query, and replace the products by their gradient."""
    for head in range(layout.heads):
        products = sheets.products + head * _SHEET
        for column in range(0, lanes, LANES):
            weights = load(sheets.weights + (head * TILE + column))
            d_weights, total = sheets.d_weights + (head * TILE + column), broadcast(0.0)
            for place in range(column, keys * TILE, TILE):
                positive, d_scores = load(products + place), load(sheets.scores + place)
                total = total + positive * d_scores
                store(products + place, where_positive(positive, weights * d_scores))
            store(d_weights, load(d_weights) + total)
        mix_block(layout, tile, products, sheets.d_query + head * layout.key_width * TILE, 0, width, lanes, keys)


@compiled
def _write_results(layout: Layout, indexer: Indexer, tile: Tile, sheets: Sheets, first: int, lanes: int) -> None:
    width = indexer.query.width
    for position in range(lanes):
        indexer.losses[first + position] = sheets.losses[position]
    for head in range(layout.heads if indexer.with_gradients else 0):
        from_sheet(layout, sheets.d_query + head * layout.key_width * TILE, tile.block, lanes, width)
        for position in range(lanes):
            write_row(indexer.d_query, first + position, head, tile.block + layout.by_row[position], 1.0)
            scalars_at(indexer.d_weights, first + position)[head] = sheets.d_weights[head * TILE + position]
