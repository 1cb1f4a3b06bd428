"""The indexer's kernels, sparse and dense. It has `N` heads of width `D`, and all of them fit one program."""

import triton
import triton.language as tl

from .blocks import LENGTHS, accumulate, keys_at, load, own_rows, own_slots, store

_LIFT = tl.constexpr(16384.0)
"""A score's gradient is a difference of probabilities. This keeps the small ones within fp16's range."""

# fmt: off


@triton.jit(do_not_specialize=LENGTHS)
def scores(
    query: tl.tensor, key: tl.tensor, weights: tl.tensor, ranges: tl.tensor, indices: tl.tensor, topk: tl.tensor,
    queries: tl.tensor, origin: tl.tensor, span: tl.tensor, results: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, DP: tl.constexpr,
    SPARSE: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """`results[query, slot - origin]`, where the slot is visible. The grid's third dimension shares out the slots."""
    token, head, _, exists = own_rows(queries, N, QUERIES, HEADS)
    q = load(query + (token * N + head) * D, exists, D, DP)
    w = tl.load(weights + token * N + head, exists, 0.0).to(tl.float32)
    owner = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    start, end, first, last = own_slots(ranges, owner, owner < queries)
    lines = results + owner[:, None] * span - origin

    for position in range(first + tl.program_id(2) * KEYS, last, tl.num_programs(2) * KEYS):
        slots = position + tl.arange(0, KEYS)
        keys, live, visible = keys_at(indices, topk, slots, last, start, end, SPARSE)
        # Keys first, so that the sum over heads runs along a thread's own registers.
        products = tl.dot(load(key + keys * D, live, D, DP), tl.trans(q))
        weighted = tl.where(products < 0, 0.0, products) * w[None, :]  # unlike `maximum`, this keeps a NaN
        tl.store(lines + slots[None, :], tl.trans(tl.sum(tl.reshape(weighted, [KEYS, QUERIES, HEADS]), 2)), visible)


@triton.jit(do_not_specialize=LENGTHS)
def gradients(
    query: tl.tensor, key: tl.tensor, weights: tl.tensor, ranges: tl.tensor, indices: tl.tensor, topk: tl.tensor,
    queries: tl.tensor, origin: tl.tensor, span: tl.tensor, d_scores: tl.tensor,
    d_query: tl.tensor, d_key: tl.tensor, unit: tl.tensor, d_weights: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, DP: tl.constexpr,
    SPARSE: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    token, head, _, exists = own_rows(queries, N, QUERIES, HEADS)
    start, end, first, last = own_slots(ranges, token, exists)
    row = token * N + head
    q = load(query + row * D, exists, D, DP)
    w = tl.load(weights + row, exists, 0.0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(w)), 1e-30)
    lines = d_scores + token[:, None] * span - origin

    d_q = tl.zeros([QUERIES * HEADS, DP], tl.float32)
    d_w = tl.zeros([QUERIES * HEADS], tl.float32)
    for position in range(first, last, KEYS):
        slots = position + tl.arange(0, KEYS)
        keys, live, visible = keys_at(indices, topk, slots, last, start, end, SPARSE)
        k = load(key + keys * D, live, D, DP)
        products = tl.dot(q, tl.trans(k))
        d_products = tl.where(products > 0, tl.load(lines + slots[None, :], visible, 0.0), 0.0)
        d_w += tl.sum(d_products * products, 1)
        d_q = tl.dot((d_products * _LIFT).to(k.dtype), k, d_q)
        weighted = (d_products * (w * (_LIFT / largest))[:, None]).to(k.dtype)
        accumulate(d_key + keys * D, live, tl.dot(tl.trans(weighted), q) * (largest / _LIFT), unit, D)

    store(d_query + row * D, exists, d_q * (w / _LIFT)[:, None], D)
    tl.store(d_weights + row, d_w, exists)
