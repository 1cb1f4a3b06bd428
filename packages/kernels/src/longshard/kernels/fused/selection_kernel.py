"""Score a tile of queries against one panel of keys at a time, and fold each panel into the top-k or the softmax."""

import math
from typing import NamedTuple

from .compiling import LANES, TILE_ROWS, TILE_VECTORS, compiled, inlined, kernel
from .matmuls import Matrix, matmul_tile, transpose
from .pointers import Floats, Ints, Longs, fill
from .rows import Rows, read_row
from .tasks import Tasks, claim
from .top_k import keep_best
from .vectors import (
    broadcast,
    copy_above,
    count_above,
    exp,
    lane,
    load,
    max_of_lanes,
    maximum,
    store,
    sum_of_lanes,
    where_positive,
)

_PANEL_VECTORS = min(4, TILE_VECTORS)
PANEL = _PANEL_VECTORS * LANES
"""The number of keys in a panel. They stay in the L1 cache, transposed, during the loop over the tile's queries."""


class Scoring(NamedTuple):
    """The inputs and the results that all threads share."""

    query: Rows
    key: Rows
    weights: Floats
    ranges: Longs
    queries: int
    heads: int
    tile: int
    """The number of queries in a task."""
    steps: Longs
    by_head: Longs
    by_panel_row: Longs
    """The multiples of 1, of the width and of `PANEL`, for `matmul_tile`."""
    topk: int
    """0 asks for the softmax's statistics instead of the top-k."""
    capacity: int
    """The number of candidates that a query's buffers hold."""
    indices: Ints
    row_max: Floats
    row_sum: Floats


class Workspace(NamedTuple):
    """One thread's memory."""

    heads: Floats
    """The tile's queries in fp32."""
    rows: Floats
    panel: Floats
    """The panel's keys, and their transpose."""
    panel_keys: Ints
    dots: Floats
    scores: Floats
    candidates: Floats
    candidate_keys: Ints
    counts: Longs
    thresholds: Floats


@kernel
def score(tasks: Tasks, scoring: Scoring, work: Workspace) -> bool:
    """Compute the top-k or the statistics of up to `tasks.quota` tiles. Return whether no task is left."""
    heads, width, ranges = scoring.heads, scoring.query.width, scoring.ranges
    for _ in range(tasks.quota):
        task = claim(tasks)
        if task >= tasks.total:
            return True
        # The last queries see the most keys. They go first, so that the threads end together.
        first = (tasks.total - 1 - task) * scoring.tile
        last, span_start, span_end = min(scoring.queries, first + scoring.tile), 2**31, 0
        for query in range(first, last):
            work.counts[query - first], work.thresholds[query - first] = 0, -math.inf
            if _is_scored(scoring, query):
                span_start, span_end = min(span_start, ranges[2 * query]), max(span_end, ranges[2 * query + 1])
                for head in range(heads):
                    read_row(scoring.query, query, head, work.heads + ((query - first) * heads + head) * width, 1.0)
        # Panels begin at the same keys for any tile, so that the tiles' size changes no sum.
        for key in range(span_start - span_start % PANEL, span_end, PANEL):
            transposed = False
            for query in range(first, last):
                start, end = ranges[2 * query] - key, ranges[2 * query + 1] - key
                if start < PANEL and end > 0 and _is_scored(scoring, query):
                    if not transposed:
                        _transpose_panel(scoring, work, key, min(PANEL, span_end - key))
                        transposed = True
                    _score_panel(scoring, work, query, query - first, start, end)
                    if scoring.topk:
                        _add_candidates(scoring, work, query - first)
                    else:
                        _add_to_softmax(scoring, work, query, start >= 0)
        for query in range(first, last if scoring.topk else first):
            _write_indices(scoring, work, query, query - first)
    return False


@inlined
def _is_scored(scoring: Scoring, query: int) -> bool:
    """Return whether the query needs scores. One with no more keys than `topk` selects them all."""
    return bool(scoring.ranges[2 * query + 1] - scoring.ranges[2 * query] > scoring.topk)


@compiled
def _transpose_panel(scoring: Scoring, work: Workspace, first: int, count: int) -> None:
    for key in range(PANEL):
        work.panel_keys[key] = first + key
        read_row(scoring.key, first + min(key, count - 1), 0, work.rows + key * scoring.key.width, 1.0)
    transpose(work.panel, PANEL, work.rows, scoring.key.width, PANEL, scoring.key.width)


@inlined
def _score_panel(scoring: Scoring, work: Workspace, query: int, number: int, start: int, end: int) -> None:
    """Write the scores of the tile's query `number`. They are -inf outside the panel's keys `[start, end)`."""
    heads, width, scores = scoring.heads, scoring.query.width, work.scores
    dots, panel = Matrix(work.dots, scoring.by_panel_row), Matrix(work.panel, scoring.by_panel_row)
    for column in range(0, PANEL, LANES):
        store(scores + column, broadcast(0.0))
    for first in range(0, heads, TILE_ROWS):
        some = Matrix(work.heads + number * heads * width, scoring.by_head + first)
        matmul_tile(dots, some, scoring.steps, panel, heads - first, _PANEL_VECTORS, width, False)
        for head in range(min(TILE_ROWS, heads - first)):
            weight = broadcast(scoring.weights[query * heads + first + head])
            for column in range(0, PANEL, LANES):
                dot = load(work.dots + (head * PANEL + column))
                store(scores + column, load(scores + column) + weight * where_positive(dot, dot))
    fill(scores, start, -math.inf)
    fill(scores + min(end, PANEL), PANEL - end, -math.inf)


@inlined
def _add_candidates(scoring: Scoring, work: Workspace, number: int) -> None:
    count, threshold, found = work.counts[number], work.thresholds[number], 0
    for column in range(0, PANEL, LANES):
        found += count_above(load(work.scores + column), threshold)
    if found:
        scores, keys = work.candidates + number * scoring.capacity, work.candidate_keys + number * scoring.capacity
        for column in range(0, PANEL, LANES):
            count += copy_above(
                scores + count, keys + count, load(work.scores + column), work.panel_keys + column, threshold
            )
        if count + PANEL + LANES > scoring.capacity:
            work.thresholds[number], count = keep_best(scores, keys, count, scoring.topk, threshold), scoring.topk
        work.counts[number] = count


@compiled
def _write_indices(scoring: Scoring, work: Workspace, query: int, number: int) -> None:
    indices, topk = scoring.indices + query * scoring.topk, scoring.topk
    if _is_scored(scoring, query):
        scores, keys = work.candidates + number * scoring.capacity, work.candidate_keys + number * scoring.capacity
        if work.counts[number] > topk:
            keep_best(scores, keys, work.counts[number], topk, work.thresholds[number])
        for slot in range(min(topk, work.counts[number])):
            indices[slot] = keys[slot]
    else:
        start = scoring.ranges[2 * query]
        for slot in range(scoring.ranges[2 * query + 1] - start):
            indices[slot] = start + slot


@compiled
def _add_to_softmax(scoring: Scoring, work: Workspace, query: int, is_first: bool) -> None:
    old_max = broadcast(-math.inf if is_first else scoring.row_max[query])
    row_max, row_sum = old_max, broadcast(0.0)
    for column in range(0, PANEL, LANES):
        row_max = maximum(load(work.scores + column), row_max)
    row_max = max_of_lanes(row_max)
    for column in range(0, PANEL, LANES):
        row_sum = row_sum + exp(load(work.scores + column) - row_max)
    row_sum = sum_of_lanes(row_sum) + exp(old_max - row_max) * broadcast(scoring.row_sum[query])
    scoring.row_max[query], scoring.row_sum[query] = lane(row_max, 0), lane(row_sum, 0)
