"""Sparse attention's matmuls, for any shape. A program owns one query, and `HEADS` heads that share a key head.

The kernels pass values of each head and slot to one another as `[queries, N, width]`. Beyond a query's last slot these
hold anything. `blocks.py` explains the constants.

If one matmul's result reaches another, Triton gives each warp 16 rows of it. With 8 warps and 64 heads, it is then
computed twice. So the kernels that need 8 warps have no such chain.
"""

import triton
import triton.language as tl

from .blocks import LOG2E, LOWEST, at_least_one_step, awaited, load, load_lse, softmax_step, store, store_stats

# fmt: off


@triton.jit
def _own_heads(program: tl.tensor, N: tl.constexpr, G: tl.constexpr, HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the query, its rows among all `S * N`, and which of those exist.

    The key head is the grid's last dimension, so that the programs that run together share their keys in the L2 cache.
    """
    PARTS: tl.constexpr = (N // G + HEADS - 1) // HEADS
    query, member = (program // PARTS).to(tl.int64), program % PARTS * HEADS + tl.arange(0, HEADS)
    return query, query * N + tl.program_id(2) * (N // G) + member, member < N // G


@triton.jit
def _keys_from(indices: tl.tensor, first: tl.tensor, width: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Load one tile of a query's indices. Loops with spare registers do so a step early, so that no gather waits."""
    return tl.load(indices + tl.minimum(first, width - KEYS) + tl.arange(0, KEYS))


@triton.jit
def _kv_rows(kv: tl.tensor, keys: tl.tensor, G: tl.constexpr, ROW: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return pointers to some slots' rows of `kv`, and which slots are in use."""
    return kv + (keys.to(tl.int64) * G + tl.program_id(2)) * ROW, keys >= 0


@triton.jit
def sparse_forward(
    query: tl.tensor, query_rope: tl.tensor, kv: tl.tensor, scale: tl.tensor,
    extents: tl.tensor, indices: tl.tensor, width: tl.tensor,
    output: tl.tensor, row_maxes: tl.tensor, row_sums: tl.tensor, probabilities: tl.tensor, tile_maxes: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, R: tl.constexpr,
    RP: tl.constexpr, VALUE: tl.constexpr, V: tl.constexpr, VP: tl.constexpr,
    GROUP: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Compute `softmax(logits) @ value` with an online softmax.

    If `probabilities` is given, also write each tile's `exp2(logit - tile_max)` there, and its `tile_max` in
    `tile_maxes`.
    """
    token, row, exists = _own_heads(tl.program_id(0), N, G, HEADS)
    q = load(query + row * D, exists, D, DP)
    q_rope = load(query_rope + row * R, exists, R, RP)
    row_max, row_sum = tl.full([HEADS], LOWEST, tl.float32), tl.zeros([HEADS], tl.float32)
    acc = tl.zeros([HEADS, VP], tl.float32)
    first_gap, end = tl.load(extents + 2 * token), tl.load(extents + 2 * token + 1)
    indices += token * width
    for first in range(0, at_least_one_step(0, end), KEYS):
        kv_rows, used = _kv_rows(kv, _keys_from(indices, first, width, KEYS), G, ROW)
        k = load(kv_rows, used, D, DP)
        logits = tl.dot(q, tl.trans(k)) * (scale * LOG2E)
        if R:  # scaled on its own, or the compiler would chain the two
            logits += tl.dot(q_rope, tl.trans(load(kv_rows + D, used, R, RP))) * (scale * LOG2E)
        if first + KEYS > first_gap:  # the compiler sees no chain through the result of a branch
            logits = tl.where(tl.load(indices + first + tl.arange(0, KEYS))[None, :] >= 0, logits, -float("inf"))
        probs, rescale, row_max, row_sum = softmax_step(logits, row_max, row_sum, tl.float32)
        if probabilities is not None:
            # The factor 2**15 keeps small values within fp16's range. It also makes this tile differ from the matmul's
            # operand. One tile in both roles would need two copies in shared memory, which do not fit.
            saved = (probs * 32768.0).to(probabilities.dtype.element_ty)
            store(probabilities + row * width + first, exists, saved, KEYS)
            tl.store(tile_maxes + row * (width // KEYS) + first // KEYS, row_max - 15, exists)
        v = k if VALUE == 0 else load(kv_rows + VALUE, used, V, VP)
        acc = tl.dot(probs.to(k.dtype), v, acc * rescale[:, None])
    store(output + row * V, exists, acc * (1 / tl.where(row_sum == 0, 1.0, row_sum))[:, None], V)
    store_stats(row_maxes + row, row_sums + row, exists, row_max, row_sum)


@triton.jit
def sparse_probabilities(
    query: tl.tensor, query_rope: tl.tensor, kv: tl.tensor, scale: tl.tensor,
    extents: tl.tensor, indices: tl.tensor, width: tl.tensor,
    row_maxes: tl.tensor, row_sums: tl.tensor, probabilities: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, R: tl.constexpr,
    RP: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Recompute the probabilities `exp(logit - lse)` from forward's statistics."""
    token, row, exists = _own_heads(tl.program_id(0), N, G, HEADS)
    q = load(query + row * D, exists, D, DP)
    q_rope = load(query_rope + row * R, exists, R, RP)
    lse = load_lse(row_maxes + row, row_sums + row, exists)
    first_gap, end = tl.load(extents + 2 * token), tl.load(extents + 2 * token + 1)
    indices += token * width
    keys = _keys_from(indices, 0, width, KEYS)
    for first in range(0, at_least_one_step(0, end), KEYS):
        kv_rows, used = _kv_rows(kv, keys, G, ROW)
        keys = _keys_from(indices, first + KEYS, width, KEYS)
        logits = tl.dot(q, tl.trans(load(kv_rows, used, D, DP)))
        if R:
            logits = tl.dot(q_rope, tl.trans(load(kv_rows + D, used, R, RP)), logits)
        probs = tl.exp2(logits * (scale * LOG2E) - lse[:, None])
        if first + KEYS > first_gap:
            probs = tl.where(_keys_from(indices, first, width, KEYS)[None, :] >= 0, probs, 0.0)
        store(probabilities + row * width + first, exists, probs.to(q.dtype), KEYS)


@triton.jit
def sparse_probability_gradients(
    kv: tl.tensor, scale: tl.tensor, extents: tl.tensor, indices: tl.tensor, width: tl.tensor,
    d_output: tl.tensor, d_lse: tl.tensor, probabilities: tl.tensor, d_probabilities: tl.tensor, deltas: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, VALUE: tl.constexpr, V: tl.constexpr, VP: tl.constexpr,
    GROUP: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Write `d_probabilities` and `deltas`, such that `d_logits = probabilities * (d_probabilities - delta)`.

    Both include the scale. Delta is the weighted mean of `d_probabilities` as they are stored, so that each row of
    `d_logits` adds up to zero. Otherwise the remainder, times any mean that the keys share, would spoil the query's
    gradient.
    """
    token, row, exists = _own_heads(tl.program_id(0), N, G, HEADS)
    d_out, end = load(d_output + row * V, exists, V, VP), tl.load(extents + 2 * token + 1)
    # A row may be shifted by any number. Subtracting its last entry removes the values' mean before the downcast.
    last, found = _kv_rows(kv, _keys_from(indices + token * width, tl.maximum(end - 1, 0), width, 1), G, ROW)
    shift = tl.sum(d_out.to(tl.float32) * load(last + VALUE, found, V, VP), 1)
    weighted_sum, row_sum = tl.zeros([HEADS], tl.float32), tl.zeros([HEADS], tl.float32)
    indices += token * width
    keys = _keys_from(indices, 0, width, KEYS)
    for first in range(0, at_least_one_step(0, end), KEYS):
        slots = first + tl.arange(0, KEYS)
        kv_rows, used = _kv_rows(kv, keys, G, ROW)
        keys = _keys_from(indices, first + KEYS, width, KEYS)
        dots = tl.dot(d_out, tl.trans(load(kv_rows + VALUE, used, V, VP)))
        d_probs = ((dots - shift[:, None]) * scale).to(d_out.dtype)
        store(d_probabilities + row * width + first, exists, d_probs, KEYS)
        probs = load(probabilities + row * width + first, exists, KEYS, KEYS)
        probs = tl.where(slots[None, :] < end, probs, 0.0).to(tl.float32)
        weighted_sum, row_sum = weighted_sum + tl.sum(probs * d_probs, 1), row_sum + tl.sum(probs, 1)
    delta = weighted_sum / tl.maximum(row_sum, 1e-30)
    if d_lse is not None:
        delta -= tl.load(d_lse + row, exists) * scale
    tl.store(deltas + row, delta, exists)


@triton.jit
def sparse_query_gradient(
    kv: tl.tensor, extents: tl.tensor, indices: tl.tensor, width: tl.tensor,
    probabilities: tl.tensor, d_probabilities: tl.tensor, deltas: tl.tensor,
    d_logits: tl.tensor, d_query: tl.tensor, d_query_rope: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, R: tl.constexpr,
    RP: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Write `d_logits`, which includes the scale, and `d_query = d_logits @ key` for both parts of the query."""
    token, row, exists = _own_heads(tl.program_id(0), N, G, HEADS)
    delta, end = tl.load(deltas + row, exists, 0.0), tl.load(extents + 2 * token + 1)
    acc, acc_rope = tl.zeros([HEADS, DP], tl.float32), tl.zeros([HEADS, RP], tl.float32)
    indices += token * width
    keys = _keys_from(indices, 0, width, KEYS)
    for first in range(0, at_least_one_step(0, end), KEYS):
        slots, places = first + tl.arange(0, KEYS), row * width + first
        kv_rows, used = _kv_rows(kv, keys, G, ROW)
        keys = _keys_from(indices, first + KEYS, width, KEYS)
        probs = load(probabilities + places, exists, KEYS, KEYS)
        d_tile = probs * (load(d_probabilities + places, exists, KEYS, KEYS) - delta[:, None])
        d_tile = tl.where(slots[None, :] < end, d_tile, 0.0).to(probs.dtype)
        store(d_logits + places, exists, d_tile, KEYS)
        acc = tl.dot(d_tile, load(kv_rows, used, D, DP), acc)
        if R:
            acc_rope = awaited(tl.dot(d_tile, load(kv_rows + D, used, R, RP), acc_rope))
        else:
            acc = awaited(acc)
    store(d_query + row * D, exists, acc, D)
    store(d_query_rope + row * R, exists, acc_rope, R)


@triton.jit
def sparse_key_gradient(
    d_logits: tl.tensor, query: tl.tensor, probabilities: tl.tensor, d_output: tl.tensor,
    extents: tl.tensor, width: tl.tensor, rows: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, START: tl.constexpr, W: tl.constexpr,
    HEADS: tl.constexpr, OF_KEY: tl.constexpr, OF_VALUE: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Write each slot's term of `kv`'s gradient: `d_logits^T @ query`, `probabilities^T @ d_output`, or their sum.

    It fills the `W` columns from `START` on of `rows` `[queries, width, parts, G, ROW]`, which has a part for each
    `HEADS` heads of a key head. A program takes `COLUMNS` of them.
    """
    PIECES: tl.constexpr = (W + COLUMNS - 1) // COLUMNS
    PARTS: tl.constexpr = (N // G + HEADS - 1) // HEADS
    token, row, exists = _own_heads(tl.program_id(0) // PIECES, N, G, HEADS)
    column, part = tl.program_id(0) % PIECES * COLUMNS, tl.program_id(0) // PIECES % PARTS
    rows += (part * G + tl.program_id(2)) * ROW + START + column
    if OF_KEY:
        q = load(query + row * W + column, exists, W - column, COLUMNS)
    if OF_VALUE:
        d_out = load(d_output + row * W + column, exists, W - column, COLUMNS)
    end = tl.load(extents + 2 * token + 1)
    for first in range(0, at_least_one_step(0, end), KEYS):
        slots, acc = first + tl.arange(0, KEYS), tl.zeros([KEYS, COLUMNS], tl.float32)
        if OF_KEY:
            acc = tl.dot(tl.trans(load(d_logits + row * width + first, exists, KEYS, KEYS)), q, acc)
        if OF_VALUE:
            acc = tl.dot(tl.trans(load(probabilities + row * width + first, exists, KEYS, KEYS)), d_out, acc)
        store(rows + (token * width + slots) * (PARTS * G * ROW), slots < end, acc, W - column)


@triton.jit
def sparse_target(
    query: tl.tensor, query_rope: tl.tensor, kv: tl.tensor, scale: tl.tensor,
    extents: tl.tensor, indices: tl.tensor, width: tl.tensor,
    row_maxes: tl.tensor, row_sums: tl.tensor, head_weights: tl.tensor, sums: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, R: tl.constexpr,
    RP: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Write `sums[key head, program, slot]`, this program's part of the probabilities' weighted mean over all heads."""
    token, row, exists = _own_heads(tl.program_id(0), N, G, HEADS)
    q = tl.trans(load(query + row * D, exists, D, DP))
    q_rope = tl.trans(load(query_rope + row * R, exists, R, RP))
    weight = tl.where(exists, 1 / N, 0.0) if head_weights is None else tl.load(head_weights + row, exists, 0.0)
    offset = tl.log2(tl.maximum(weight, 1e-37)) - load_lse(row_maxes + row, row_sums + row, exists)
    sums += (tl.program_id(2).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * width
    indices += token * width
    for first in range(0, tl.load(extents + 2 * token + 1), KEYS):
        slots = first + tl.arange(0, KEYS)
        kv_rows, used = _kv_rows(kv, _keys_from(indices, first, width, KEYS), G, ROW)
        # The keys come first, so that the sum over heads runs along a thread's own registers.
        logits = tl.dot(load(kv_rows, used, D, DP), q)
        if R:
            logits = tl.dot(load(kv_rows + D, used, R, RP), q_rope, logits)
        tl.store(sums + slots, tl.sum(tl.exp2(logits * (scale * LOG2E) + offset[None, :]), 1))
