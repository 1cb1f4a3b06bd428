"""Select blocks. Each (query, key head) pair has a vector lane, so a block's scores are pooled in registers."""

import math
from typing import NamedTuple

from .compiling import LANES, TILE_ROWS, TILE_VECTORS, compiled, inlined, kernel
from .matmuls import Matrix, max_tile, transpose
from .pointers import Floats, Ints, Longs, fill
from .rows import Rows, read_row
from .tasks import Tasks, claim
from .top_k import keep_best

STRIP = min(4, TILE_VECTORS) * LANES
"""The number of pairs that are multiplied with a key at once. They stay in the L1 cache, transposed."""
STRIPS = 4
"""The number of strips in a task, which share each block's way from memory."""


class BlockScoring(NamedTuple):
    """The inputs and the results that all threads share."""

    query: Rows
    key: Floats
    ranges: Longs
    pairs: int
    key_heads: int
    block_size: int
    blocks: int
    local_blocks: int
    steps: Longs
    by_key: Longs
    by_strip_row: Longs
    """The multiples of 1, of the width and of `STRIP`, for `max_tile`."""
    capacity: int
    """The number of candidates that a pair's buffers hold."""
    indices: Ints


class BlockWorkspace(NamedTuple):
    """One thread's memory. From `scored` on, each field has an entry, or a buffer, for each lane."""

    rows: Floats
    strips: Floats
    """One strip's queries in fp32, and all the strips, transposed."""
    scored: Longs
    """The number of keys, from the range's start, whose blocks compete by their scores."""
    limits: Ints
    pooled: Floats
    candidates: Floats
    candidate_blocks: Ints
    counts: Longs
    thresholds: Floats


@kernel
def select(tasks: Tasks, scoring: BlockScoring, work: BlockWorkspace) -> bool:
    """Select the blocks of up to `tasks.quota` tiles of pairs. Return whether no task is left."""
    for _ in range(tasks.quota):
        task = claim(tasks)
        if task >= tasks.total:
            return True
        # The last queries see the most keys. They go first, so that the threads end together.
        first = (tasks.total - 1 - task) * STRIP * STRIPS
        last = min(scoring.pairs, first + STRIP * STRIPS)
        while first < last:  # only pairs whose ranges start together have the same blocks
            start, lanes = _range_of(scoring, first)[0], 1
            while first + lanes < last and _range_of(scoring, first + lanes)[0] == start:
                lanes += 1
            for offset in range(0, _read_pairs(scoring, work, first, lanes), scoring.block_size):
                for strip in range(0, lanes, STRIP):
                    _score_block(scoring, work, strip, min(STRIP, lanes - strip), start, offset)
            for position in range(lanes):
                _write_indices(scoring, work, first + position, position)
            first += lanes
    return False


@inlined
def _range_of(scoring: BlockScoring, pair: int) -> tuple[int, int]:
    query = pair // scoring.key_heads
    return scoring.ranges[2 * query], scoring.ranges[2 * query + 1]


@compiled
def _read_pairs(scoring: BlockScoring, work: BlockWorkspace, first: int, lanes: int) -> int:
    """Prepare the lanes, and return the most keys that one of them scores."""
    size, width, most = scoring.block_size, scoring.query.width, 0
    for position in range(lanes):
        start, end = _range_of(scoring, first + position)
        visible = -((start - end) // size)
        has_choice = scoring.local_blocks < scoring.blocks < visible
        work.scored[position] = min(end - start, (visible - scoring.local_blocks) * size) if has_choice else 0
        work.counts[position], work.thresholds[position] = 0, -math.inf
        most = max(most, work.scored[position])
    for strip in range(0, lanes if most else 0, STRIP):
        for position in range(min(STRIP, lanes - strip)):
            query, head = divmod(first + strip + position, scoring.key_heads)
            read_row(scoring.query, query, head, work.rows + position * width, 1.0)
        # A square that reaches past the width spills into the next strip, which is written later.
        transpose(work.strips + strip * width, STRIP, work.rows, width, STRIP, width)
    return most


@compiled
def _score_block(scoring: BlockScoring, work: BlockWorkspace, strip: int, lanes: int, start: int, offset: int) -> None:
    """Pool a strip's scores for the block at `offset` from the range's start, and keep those that may be selected."""
    width, keys, wanted = scoring.query.width, 0, scoring.blocks - scoring.local_blocks
    for position in range(lanes):
        limit = max(0, min(scoring.block_size, work.scored[strip + position] - offset))
        work.limits[position], keys = limit, max(keys, limit)
    fill(work.pooled, STRIP, -math.inf)
    queries, vectors = Matrix(work.strips + strip * width, scoring.by_strip_row), -(-lanes // LANES)
    for key in range(0, keys, TILE_ROWS):
        some = Matrix(scoring.key + (start + offset + key) * width, scoring.by_key)
        max_tile(work.pooled, work.limits, key, some, scoring.steps, queries, keys - key, vectors, width)
    for position in range(strip, strip + lanes):
        if work.pooled[position - strip] > work.thresholds[position]:
            count, own = work.counts[position], position * scoring.capacity
            scores, blocks = work.candidates + own, work.candidate_blocks + own
            scores[count], blocks[count] = work.pooled[position - strip], offset
            count += 1
            if count + LANES >= scoring.capacity:
                work.thresholds[position] = keep_best(scores, blocks, count, wanted, work.thresholds[position])
                count = wanted
            work.counts[position] = count


@compiled
def _write_indices(scoring: BlockScoring, work: BlockWorkspace, pair: int, position: int) -> None:
    """Write the best candidates, and then the blocks that need no score: the latest ones, or all that are visible."""
    (start, end), size, wanted = _range_of(scoring, pair), scoring.block_size, scoring.blocks - scoring.local_blocks
    indices, count, own = scoring.indices + pair * scoring.blocks, work.counts[position], position * scoring.capacity
    if count > wanted:
        keep_best(work.candidates + own, work.candidate_blocks + own, count, wanted, work.thresholds[position])
        count = wanted
    for slot in range(count):
        indices[slot] = start + work.candidate_blocks[own + slot]
    visible = -((start - end) // size)
    latest = visible if visible <= scoring.blocks else scoring.local_blocks
    for slot in range(latest):
        indices[count + slot] = start + (visible - latest + slot) * size
