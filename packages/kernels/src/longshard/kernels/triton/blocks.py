"""The pieces that every kernel is made of.

A program owns `QUERIES x HEADS` rows: (query, head) pairs that share a key head. It walks over its queries' slots,
`KEYS` at a time. In a dense call a slot is a key. In a sparse call `QUERIES` is 1, and a slot is a column of `indices`.
Either way `ranges` holds each query's slots. Offsets are 64-bit: a full-size query passes 2**31 at 29,128 tokens.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LENGTHS = ["queries", "topk", "origin", "span"]
"""Not compiled into a kernel, so that the small input of its first check runs the same code as every later call."""


@triton.jit
def own_rows(
    queries: tl.tensor, GROUP: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each row's query and head, the key head, and which rows exist. A key head has `GROUP` heads."""
    row = tl.arange(0, QUERIES * HEADS)
    parts = (GROUP + HEADS - 1) // HEADS
    key_head = tl.program_id(1) // parts
    member = tl.program_id(1) % parts * HEADS + row % HEADS
    query = tl.program_id(0).to(tl.int64) * QUERIES + row // HEADS
    return query, (key_head * GROUP + member).to(tl.int64), key_head, (query < queries) & (member < GROUP)


@triton.jit
def own_slots(ranges: tl.tensor, query: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, ...]:
    """The slots `[start, end)` of each of `query`, and the span of them all."""
    start = tl.load(ranges + 2 * query, exists, 0)
    end = tl.load(ranges + 2 * query + 1, exists, 0)
    last = tl.max(tl.where(start < end, end, 0))
    return start, end, tl.min(tl.where(start < end, start, last)), last


@triton.jit
def keys_at(
    indices: tl.tensor,
    topk: tl.tensor,
    slots: tl.tensor,
    last: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    SPARSE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The slots' key rows, which of them may be read, and `[len(start), KEYS]`: who sees which."""
    rows = slots
    if SPARSE:
        rows = tl.load(indices + tl.program_id(0).to(tl.int64) * topk + slots, slots < last, -1)
    live = (slots < last) & (rows >= 0)
    return rows.to(tl.int64), live, live[None, :] & (slots[None, :] >= start[:, None]) & (slots[None, :] < end[:, None])


@triton.jit
def _tile(rows: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tuple[tl.tensor, ...]:
    columns = tl.arange(0, PADDED)[None, :]
    return rows[:, None] + columns, exists[:, None] & (columns < WIDTH)


@triton.jit
def load(rows: tl.tensor, exists: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """From a pointer to each row; zero where there is no row or no column."""
    pointers, inside = _tile(rows, exists, WIDTH, PADDED)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store(rows: tl.tensor, exists: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr) -> None:
    pointers, inside = _tile(rows, exists, WIDTH, values.shape[1])
    tl.store(pointers, values, inside)


@triton.jit
def accumulate(rows: tl.tensor, exists: tl.tensor, values: tl.tensor, unit: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Add into an `Accumulator`."""
    pointers, inside = _tile(rows, exists, WIDTH, values.shape[1])
    if rows.dtype.element_ty == tl.int64:
        values = (values * tl.load(unit)).to(tl.int64)
    tl.atomic_add(pointers, values, inside, sem="relaxed")
