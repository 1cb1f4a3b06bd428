"""Block attention's kernels without matmuls, which add up each query's partial results in the order of its slots.

A program owns `ROWS` heads of consecutive queries, all of one key head. A row is `W` wide, and `WP` is that
padded. `block_kernels.py` explains the other arguments.
"""

import triton
import triton.language as tl

from .blocks import LOWEST, load, store, store_stats

# fmt: off


@triton.jit
def _own_rows(
    queries: tl.tensor, N: tl.constexpr, GROUP: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the rows' places among all `S * N` heads, their first entries and partial results, and which exist."""
    own, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    query, member = (own // GROUP).to(tl.int64), own % GROUP
    entry = (head * queries + query) * SLOTS
    return query * N + head * GROUP + member, entry, entry * GROUP + member, query < queries


@triton.jit(do_not_specialize=["queries"])
def merge_slots(
    seen: tl.tensor, queries: tl.tensor, outputs: tl.tensor, units: tl.tensor, maxes: tl.tensor, sums: tl.tensor,
    output: tl.tensor, residual: tl.tensor, row_maxes: tl.tensor, row_sums: tl.tensor,
    N: tl.constexpr, GROUP: tl.constexpr, SLOTS: tl.constexpr, W: tl.constexpr, WP: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    """Merge the partial softmaxes that `block_forward` wrote."""
    row, entry, place, exists = _own_rows(queries, N, GROUP, SLOTS, ROWS)
    row_max, row_sum = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, WP], tl.float32)
    for slot in range(SLOTS):
        used, own = tl.load(seen + entry + slot, exists, 0) > 0, place + slot * GROUP
        own_max = tl.load(maxes + own, used, LOWEST)
        new_max = tl.maximum(row_max, own_max)
        rescale, factor, row_max = tl.exp2(row_max - new_max), tl.exp2(own_max - new_max), new_max
        row_sum = row_sum * rescale + tl.load(sums + own, used, 0.0) * factor
        if W:
            factor *= tl.load(units + own, used, 0.0)
            acc = acc * rescale[:, None] + load(outputs + own * W, used, W, WP).to(tl.float32) * factor[:, None]
    if W:
        acc *= 1 / tl.maximum(row_sum, 1.0)[:, None]
        store(output + row * W, exists, acc, W)
        if residual is not None:
            store(residual + row * W, exists, acc - acc.to(output.dtype.element_ty).to(tl.float32), W)
    store_stats(row_maxes + row, row_sums + row, exists, row_max, row_sum)


@triton.jit(do_not_specialize=["queries"])
def sum_slots(
    seen: tl.tensor, queries: tl.tensor, d_queries: tl.tensor, units: tl.tensor, scale: tl.tensor, d_query: tl.tensor,
    N: tl.constexpr, GROUP: tl.constexpr, SLOTS: tl.constexpr, W: tl.constexpr, WP: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    """Add up the parts of each query's gradient, and scale it."""
    row, entry, place, exists = _own_rows(queries, N, GROUP, SLOTS, ROWS)
    acc = tl.zeros([ROWS, WP], tl.float32)
    for slot in range(SLOTS):
        used, own = tl.load(seen + entry + slot, exists, 0) > 0, place + slot * GROUP
        part = load(d_queries + own * W, used, W, WP).to(tl.float32)
        acc += part if units is None else part * tl.load(units + own, used, 0.0)[:, None]
    store(d_query + row * W, exists, acc * scale, W)
