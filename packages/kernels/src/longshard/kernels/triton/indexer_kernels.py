"""The indexer's matmuls, sparse and dense. It has `N` heads of width `D`, and `HEADS` is `N` padded.

A program owns all heads of `QUERIES` queries, which is 1 in a sparse call. Scores and their gradients are stored as
`[query, slot - start]`, in rows of `width`. Keys come first in the scores' matmul, so that a sum over heads runs along
a thread's own registers.

`signs` `[query, word, slot - start]` has a bit for each head whose dot product is positive, in words of up to 32 heads.
With them, the gradients need not recompute the dot products. Without `RELU`, as in a block indexer, there are none.
"""

import triton
import triton.language as tl

from .blocks import GRADIENT_SCALE, accumulate, load, own_ranges, store

# fmt: off


@triton.jit
def _own_rows(queries: tl.tensor, N: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's queries, their rows among all `S * N`, and which of those rows exist."""
    first, member = tl.program_id(0).to(tl.int64) * QUERIES, tl.arange(0, QUERIES * HEADS)
    owner, head = first + member // HEADS, member % HEADS
    return first + tl.arange(0, QUERIES), owner * N + head, (owner < queries) & (head < N)


@triton.jit
def _own_words(
    signs: tl.tensor, ranges: tl.tensor, width: tl.tensor, queries: tl.tensor,
    QUERIES: tl.constexpr, HEADS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For each of this program's rows of `signs`, return its query, that query's range, and a pointer to its slot 0."""
    WORDS: tl.constexpr = (HEADS + 31) // 32
    row = tl.program_id(0).to(tl.int64) * (QUERIES * WORDS) + tl.arange(0, QUERIES * WORDS)
    start, end, _, _ = own_ranges(ranges, row // WORDS, row // WORDS < queries)
    return row // WORDS, start, end, signs + row * width - start


@triton.jit
def _keys_at(
    indices: tl.tensor, width: tl.tensor, slots: tl.tensor, last: tl.tensor, SPARSE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the slots' key rows, and which of them may be read."""
    keys = tl.load(indices + tl.program_id(0).to(tl.int64) * width + slots) if SPARSE else slots
    return keys.to(tl.int64), slots < last


@triton.jit(do_not_specialize=["queries"])
def index_scores(
    query: tl.tensor, key: tl.tensor, weights: tl.tensor, ranges: tl.tensor, indices: tl.tensor, width: tl.tensor,
    queries: tl.tensor, scores: tl.tensor, signs: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, RELU: tl.constexpr,
    SPARSE: tl.constexpr, SIGNS: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Write `scores = sum over heads of weight * relu(query . key)`. The grid's second dimension splits the slots."""
    token, row, exists = _own_rows(queries, N, QUERIES, HEADS)
    # It is transposed here, since inside the loop Triton 3.9 would copy it to shared memory in every step.
    q = tl.trans(load(query + row * D, exists, D, DP))
    w = tl.load(weights + row, exists, 0.0).to(tl.float32)
    start, end, first, last = own_ranges(ranges, token, token < queries)
    lines = scores + token * width - start
    if SIGNS:
        _, word_start, word_end, words = _own_words(signs, ranges, width, queries, QUERIES, HEADS)
    for position in range(first + tl.program_id(1) * KEYS, last, tl.num_programs(1) * KEYS):
        slots = position + tl.arange(0, KEYS)
        keys, used = _keys_at(indices, width, slots, last, SPARSE)
        dots = tl.dot(load(key + keys * D, used, D, DP), q)
        weighted = (tl.maximum(dots, 0.0, propagate_nan=tl.PropagateNan.ALL) if RELU else dots) * w[None, :]
        visible = (slots[:, None] >= start[None, :]) & (slots[:, None] < end[None, :])
        tl.store(lines[None, :] + slots[:, None], tl.sum(tl.reshape(weighted, [KEYS, QUERIES, HEADS]), 2), visible)
        if SIGNS:
            BITS: tl.constexpr = min(HEADS, 32)
            bits = tl.where(dots > 0, 1 << (tl.arange(0, QUERIES * HEADS) % BITS)[None, :], 0)
            visible = (slots[:, None] >= word_start[None, :]) & (slots[:, None] < word_end[None, :])
            packed = tl.sum(tl.reshape(bits, [KEYS, words.shape[0], BITS]), 2)
            tl.store(words[None, :] + slots[:, None], packed, visible)


@triton.jit(do_not_specialize=["queries"])
def index_gradients(
    query: tl.tensor, key: tl.tensor, weights: tl.tensor, ranges: tl.tensor, indices: tl.tensor, width: tl.tensor,
    queries: tl.tensor, d_scores: tl.tensor, signs: tl.tensor, d_query: tl.tensor, d_key: tl.tensor,
    unit: tl.tensor, d_weights: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, RELU: tl.constexpr,
    SPARSE: tl.constexpr, QUERIES: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Write the gradients of the query and the weights, and add to the key's, given the scores' gradient."""
    token, row, exists = _own_rows(queries, N, QUERIES, HEADS)
    q = load(query + row * D, exists, D, DP)
    w = tl.load(weights + row, exists, 0.0).to(tl.float32)
    max_weight = tl.maximum(tl.max(tl.abs(w)), 1e-30)
    weighted_q = (q * (w / max_weight)[:, None]).to(q.dtype)
    _, _, first, last = own_ranges(ranges, token, token < queries)
    owner, start, end, words = _own_words(signs, ranges, width, queries, QUERIES, HEADS)
    lines, bit = d_scores + owner * width - start, 1 << tl.arange(0, min(HEADS, 32))[None, :, None]

    # Hopper's fast matmul needs 64 rows.
    TRANSPOSED: tl.constexpr = QUERIES * HEADS < 64
    acc = tl.zeros([DP, QUERIES * HEADS] if TRANSPOSED else [QUERIES * HEADS, DP], tl.float32)
    for position in range(first, last, KEYS):
        slots = position + tl.arange(0, KEYS)
        keys, used = _keys_at(indices, width, slots, last, SPARSE)
        k = load(key + keys * D, used, D, DP)
        if RELU:
            visible = (slots[None, :] >= start[:, None]) & (slots[None, :] < end[:, None])
            d_score = tl.load(lines[:, None] + slots[None, :], visible, 0.0) * GRADIENT_SCALE
            positive = tl.load(words[:, None] + slots[None, :], visible, 0)[:, None, :] & bit != 0
            d_dots = tl.reshape(tl.where(positive, d_score.to(k.dtype)[:, None, :], 0.0), [QUERIES * HEADS, KEYS])
        else:  # each row is a query, and a pointer for each would not fit the registers
            columns = slots[None, :] - start[:, None]
            visible = columns.to(tl.uint32) < (end - start).to(tl.uint32)[:, None]
            own = d_scores + tl.program_id(0).to(tl.int64) * QUERIES * width
            d_score = tl.load(own + (tl.arange(0, QUERIES)[:, None] * width + columns), visible, 0.0)
            d_dots = (d_score * GRADIENT_SCALE).to(k.dtype)
        acc = tl.dot(tl.trans(k), tl.trans(d_dots), acc) if TRANSPOSED else tl.dot(d_dots, k, acc)
        # Without `RELU` the registers suffice for only 32 keys, which as rows are too few for the fast matmul.
        d_k = tl.dot(tl.trans(d_dots), weighted_q) if RELU else tl.trans(tl.dot(tl.trans(weighted_q), d_dots))
        accumulate(d_key + keys * D, used, d_k * (max_weight / GRADIENT_SCALE), unit, D)

    # `acc` lacks the head weights, so its dot product with the query is the sum of `d_score * relu(query . key)`.
    unweighted = (tl.trans(acc) if TRANSPOSED else acc) / GRADIENT_SCALE
    q = load(query + row * D, exists, D, DP)  # again, since the loop has no registers to keep it in
    tl.store(d_weights + row, tl.sum(unweighted * q, 1), exists)
    store(d_query + row * D, exists, unweighted * w[:, None], D)
