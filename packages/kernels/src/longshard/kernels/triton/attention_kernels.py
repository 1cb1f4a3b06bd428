"""Attention's kernels, sparse and dense. The table's row is `D` key, `R` rope, and the `V` value columns at `VALUE`.

`DP`, `RP` and `VP` are those widths padded to powers of two. A value that is the key (`VALUE == 0`) is read once.
"""

import triton
import triton.language as tl

from .blocks import LENGTHS, LOG2E, accumulate, keys_at, load, own_rows, own_slots, store

# fmt: off


@triton.jit(do_not_specialize=LENGTHS)
def forward(
    query: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, query_rope: tl.tensor, table: tl.tensor,
    ranges: tl.tensor, indices: tl.tensor, topk: tl.tensor, queries: tl.tensor, scale: tl.tensor,
    output: tl.tensor, tops: tl.tensor, totals: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, R: tl.constexpr,
    RP: tl.constexpr, VALUE: tl.constexpr, V: tl.constexpr, VP: tl.constexpr,
    SPARSE: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    token, head, key_head, exists = own_rows(queries, N // G, QUERIES, HEADS)
    start, end, first, last = own_slots(ranges, token, exists)
    row = token * N + head
    q = load(query + token * token_stride + head * head_stride, exists, D, DP)
    q_rope = load(query_rope + row * R, exists, R, RP)

    # Finite, because -inf minus -inf is NaN for a row that has seen no key yet.
    top = tl.full([QUERIES * HEADS], -1e38, tl.float32)
    total = tl.zeros([QUERIES * HEADS], tl.float32)
    mixed = tl.zeros([QUERIES * HEADS, VP], tl.float32)
    for position in range(first, last, KEYS):
        keys, live, visible = keys_at(indices, topk, position + tl.arange(0, KEYS), last, start, end, SPARSE)
        entries = table + (keys * G + key_head) * ROW
        k = load(entries, live, D, DP)
        logits = tl.dot(q, tl.trans(k), tl.dot(q_rope, tl.trans(load(entries + D, live, R, RP))))
        logits = tl.where(visible, logits * (scale * LOG2E), -float("inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights = tl.exp2(logits - new_top[:, None])
        fade = tl.exp2(top - new_top)
        v = k if VALUE == 0 else load(entries + VALUE, live, V, VP)
        mixed = tl.dot(weights.to(k.dtype), v, mixed * fade[:, None])
        total = total * fade + tl.sum(weights, 1)
        top = new_top

    store(output + row * V, exists, mixed / tl.maximum(total, 1.0)[:, None], V)
    tl.store(tops + row, tl.where(total == 0, 0.0, top / LOG2E), exists)
    tl.store(totals + row, total, exists)


@triton.jit(do_not_specialize=LENGTHS)
def backward(
    query: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, query_rope: tl.tensor, table: tl.tensor,
    ranges: tl.tensor, indices: tl.tensor, topk: tl.tensor, queries: tl.tensor, scale: tl.tensor,
    output: tl.tensor, tops: tl.tensor, totals: tl.tensor, d_output: tl.tensor,
    d_query: tl.tensor, d_query_rope: tl.tensor, d_table: tl.tensor, unit: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, R: tl.constexpr,
    RP: tl.constexpr, VALUE: tl.constexpr, V: tl.constexpr, VP: tl.constexpr,
    SPARSE: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    token, head, key_head, exists = own_rows(queries, N // G, QUERIES, HEADS)
    start, end, first, last = own_slots(ranges, token, exists)
    row = token * N + head
    q = load(query + token * token_stride + head * head_stride, exists, D, DP)
    q_rope = load(query_rope + row * R, exists, R, RP)
    d_mixed = load(d_output + row * V, exists, V, VP)
    mean = tl.sum(d_mixed.to(tl.float32) * load(output + row * V, exists, V, VP).to(tl.float32), 1)
    shift = tl.load(tops + row, exists, 0.0) * LOG2E + tl.log2(tl.maximum(tl.load(totals + row, exists, 1.0), 1.0))

    d_q = tl.zeros([QUERIES * HEADS, DP], tl.float32)
    d_q_rope = tl.zeros([QUERIES * HEADS, RP], tl.float32)
    for position in range(first, last, KEYS):
        keys, live, visible = keys_at(indices, topk, position + tl.arange(0, KEYS), last, start, end, SPARSE)
        entries = (keys * G + key_head) * ROW
        k = load(table + entries, live, D, DP)
        k_rope = load(table + entries + D, live, R, RP)
        v = k if VALUE == 0 else load(table + entries + VALUE, live, V, VP)
        logits = tl.dot(q, tl.trans(k), tl.dot(q_rope, tl.trans(k_rope)))
        weights = tl.where(visible, tl.exp2(logits * (scale * LOG2E) - shift[:, None]), 0.0)
        d_logits = (weights * (tl.dot(d_mixed, tl.trans(v)) - mean[:, None]) * scale).to(k.dtype)
        d_q = tl.dot(d_logits, k, d_q)
        d_q_rope = tl.dot(d_logits, k_rope, d_q_rope)

        accumulate(d_table + entries + D, live, tl.dot(tl.trans(d_logits), q_rope), unit, R)
        d_v = tl.dot(tl.trans(weights.to(k.dtype)), d_mixed)
        if VALUE == 0:
            accumulate(d_table + entries, live, tl.dot(tl.trans(d_logits), q, d_v), unit, D)
        else:
            accumulate(d_table + entries + VALUE, live, d_v, unit, V)
            accumulate(d_table + entries, live, tl.dot(tl.trans(d_logits), q), unit, D)

    store(d_query + row * D, exists, d_q, D)
    store(d_query_rope + row * R, exists, d_q_rope, R)


@triton.jit(do_not_specialize=LENGTHS)
def head_sums(
    query: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor, query_rope: tl.tensor, table: tl.tensor,
    ranges: tl.tensor, indices: tl.tensor, topk: tl.tensor, queries: tl.tensor, scale: tl.tensor,
    tops: tl.tensor, totals: tl.tensor, sums: tl.tensor, origin: tl.tensor, span: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, R: tl.constexpr,
    RP: tl.constexpr, SPARSE: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """`sums[part, query, slot - origin]`: the probabilities of this program's heads, added up."""
    token, head, key_head, exists = own_rows(queries, N // G, QUERIES, HEADS)
    start, end, first, last = own_slots(ranges, token, exists)
    row = token * N + head
    q = load(query + token * token_stride + head * head_stride, exists, D, DP)
    q_rope = load(query_rope + row * R, exists, R, RP)
    shift = tl.load(tops + row, exists, 0.0) * LOG2E + tl.log2(tl.maximum(tl.load(totals + row, exists, 1.0), 1.0))
    owner = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)[:, None]
    lines = sums + (tl.program_id(1).to(tl.int64) * queries + owner) * span - origin

    for position in range(first, last, KEYS):
        slots = position + tl.arange(0, KEYS)
        keys, live, visible = keys_at(indices, topk, slots, last, start, end, SPARSE)
        entries = table + (keys * G + key_head) * ROW
        logits = tl.dot(q_rope, tl.trans(load(entries + D, live, R, RP)))
        logits = tl.dot(q, tl.trans(load(entries, live, D, DP)), logits)
        weights = tl.where(visible, tl.exp2(logits * (scale * LOG2E) - shift[:, None]), 0.0)
        added = tl.sum(tl.reshape(weights, [QUERIES, HEADS, KEYS]), 1)
        tl.store(lines + slots[None, :], added, (owner < queries) & live[None, :])
