"""Sparse attention's kernels without matmuls, which add up what the others wrote. Each sum has a fixed order."""

import triton
import triton.language as tl

from .blocks import load, load_lse

# fmt: off


@triton.jit(do_not_specialize=["topk"])
def sum_heads(
    probabilities: tl.tensor, tile_maxes: tl.tensor, row_maxes: tl.tensor, row_sums: tl.tensor,
    extents: tl.tensor, width: tl.tensor, target: tl.tensor, topk: tl.tensor,
    N: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Write one tile of one query's target: normalise what `sparse_forward` saved, and average it over the heads."""
    token, first = (tl.program_id(0) // (width // KEYS)).to(tl.int64), tl.program_id(0) % (width // KEYS) * KEYS
    heads = tl.where(first < tl.load(extents + 2 * token + 1), N, 0)  # later tiles were never written
    acc = tl.zeros([HEADS, KEYS], tl.float32)
    for head in range(0, heads, HEADS):
        row, exists = token * N + head + tl.arange(0, HEADS), head + tl.arange(0, HEADS) < N
        tile_max = tl.load(tile_maxes + row * (width // KEYS) + first // KEYS, exists, 0.0)
        factor = tl.exp2(tile_max - load_lse(row_maxes + row, row_sums + row, exists))
        acc += load(probabilities + row * width + first, exists, KEYS, KEYS) * factor[:, None]
    slots = first + tl.arange(0, KEYS)
    tl.store(target + token * topk + slots, tl.sum(acc, 0) / N, slots < topk)


@triton.jit(do_not_specialize=["keys"])
def sum_rows(
    rows: tl.tensor, order: tl.tensor, starts: tl.tensor, sums: tl.tensor, keys: tl.tensor,
    ROW: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr, STEP: tl.constexpr,
) -> None:
    """Add the rows `order[starts[key]:starts[key + 1]]` to each key's sum. A program owns `KEYS` by `COLUMNS`."""
    PIECES: tl.constexpr = (ROW + COLUMNS - 1) // COLUMNS
    key = (tl.program_id(0) // PIECES).to(tl.int64) * KEYS + tl.arange(0, KEYS)
    columns = tl.program_id(0) % PIECES * COLUMNS + tl.arange(0, COLUMNS)
    start, end = tl.load(starts + key, key < keys, 0), tl.load(starts + key + 1, key < keys, 0)
    inside = columns[None, :] < ROW
    acc = tl.zeros([KEYS, COLUMNS], tl.float32)
    for first in range(0, tl.max(end - start), STEP):
        for step in tl.static_range(STEP):  # so that several loads are in flight
            place = start + first + step
            row = tl.load(order + place, place < end, 0)
            acc += tl.load(rows + row[:, None] * ROW + columns[None, :], (place < end)[:, None] & inside, 0.0)
    places, selected = sums + key[:, None] * ROW + columns[None, :], (start < end)[:, None] & inside
    tl.store(places, tl.load(places, selected) + acc, selected)
