"""Sparse attention's matmuls, for any shape. A program owns one query, and `HEADS` heads that share a key head.

The kernels pass values of each head and slot to one another as `[queries, N, width]`. Beyond a query's last slot these
hold anything. `blocks.py` explains the constants.

If one matmul's result reaches another, Triton gives each warp 16 rows of it. With 8 warps and 64 heads, it is then
computed twice. So the kernels that need 8 warps have no such chain.
"""

import triton
import triton.language as tl

from .blocks import LOG2E, LOWEST, at_least_one_step, load, load_lse, softmax_step, store, store_stats

# fmt: off


@triton.jit
def _own_heads(program: tl.tensor, N: tl.constexpr, G: tl.constexpr, HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The query, its rows among all `S * N`, and which of those exist.

    The key head is the grid's last dimension, so that the programs that run together share their keys in the L2 cache.
    """
    PARTS: tl.constexpr = (N // G + HEADS - 1) // HEADS
    query, member = (program // PARTS).to(tl.int64), program % PARTS * HEADS + tl.arange(0, HEADS)
    return query, query * N + tl.program_id(2) * (N // G) + member, member < N // G


@triton.jit
def _keys_from(indices: tl.tensor, first: tl.tensor, width: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """One tile of a query's indices. Loops with registers to spare read it a step early, so that no gather waits."""
    return tl.load(indices + tl.minimum(first, width - KEYS) + tl.arange(0, KEYS))


@triton.jit
def _entries(table: tl.tensor, keys: tl.tensor, G: tl.constexpr, ROW: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Pointers to the table's rows for some slots, and which slots are in use."""
    return table + (keys.to(tl.int64) * G + tl.program_id(2)) * ROW, keys >= 0


@triton.jit
def sparse_forward(
    query: tl.tensor, query_rope: tl.tensor, table: tl.tensor, scale: tl.tensor,
    extents: tl.tensor, indices: tl.tensor, width: tl.tensor,
    output: tl.tensor, row_maxes: tl.tensor, row_sums: tl.tensor, probabilities: tl.tensor, tile_maxes: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, R: tl.constexpr,
    RP: tl.constexpr, VALUE: tl.constexpr, V: tl.constexpr, VP: tl.constexpr,
    GROUP: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Given `probabilities`, it also writes each tile's softmax weights, and the maximum that they are relative to."""
    token, row, exists = _own_heads(tl.program_id(0), N, G, HEADS)
    q = load(query + row * D, exists, D, DP)
    q_rope = load(query_rope + row * R, exists, R, RP)
    row_max, row_sum = tl.full([HEADS], LOWEST, tl.float32), tl.zeros([HEADS], tl.float32)
    acc = tl.zeros([HEADS, VP], tl.float32)
    first_gap, end = tl.load(extents + 2 * token), tl.load(extents + 2 * token + 1)
    indices += token * width
    for first in range(0, at_least_one_step(0, end), KEYS):
        entries, used = _entries(table, _keys_from(indices, first, width, KEYS), G, ROW)
        k = load(entries, used, D, DP)
        logits = tl.dot(q, tl.trans(k)) * (scale * LOG2E)
        if R:  # scaled on its own, or the compiler would chain the two
            logits += tl.dot(q_rope, tl.trans(load(entries + D, used, R, RP))) * (scale * LOG2E)
        if first + KEYS > first_gap:  # the compiler sees no chain through the result of a branch
            logits = tl.where(tl.load(indices + first + tl.arange(0, KEYS))[None, :] >= 0, logits, -float("inf"))
        weights, rescale, row_max, row_sum = softmax_step(logits, row_max, row_sum, tl.float32)
        if probabilities is not None:
            # Times 2**15, small weights stay within fp16's range. The factor also makes this another tile than the
            # matmul's operand: one tile in both roles would need two copies in shared memory, which do not fit.
            kept = (weights * 32768.0).to(probabilities.dtype.element_ty)
            store(probabilities + row * width + first, exists, kept, KEYS)
            tl.store(tile_maxes + row * (width // KEYS) + first // KEYS, row_max - 15, exists)
        v = k if VALUE == 0 else load(entries + VALUE, used, V, VP)
        acc = tl.dot(weights.to(k.dtype), v, acc * rescale[:, None])
    store(output + row * V, exists, acc * (1 / tl.where(row_sum == 0, 1.0, row_sum))[:, None], V)
    store_stats(row_maxes + row, row_sums + row, exists, row_max, row_sum)


@triton.jit
def sparse_probabilities(
    query: tl.tensor, query_rope: tl.tensor, table: tl.tensor, scale: tl.tensor,
    extents: tl.tensor, indices: tl.tensor, width: tl.tensor,
    row_maxes: tl.tensor, row_sums: tl.tensor, probabilities: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, R: tl.constexpr,
    RP: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """The probabilities, from forward's statistics."""
    token, row, exists = _own_heads(tl.program_id(0), N, G, HEADS)
    q = load(query + row * D, exists, D, DP)
    q_rope = load(query_rope + row * R, exists, R, RP)
    lse = load_lse(row_maxes + row, row_sums + row, exists)
    first_gap, end = tl.load(extents + 2 * token), tl.load(extents + 2 * token + 1)
    indices += token * width
    keys = _keys_from(indices, 0, width, KEYS)
    for first in range(0, at_least_one_step(0, end), KEYS):
        entries, used = _entries(table, keys, G, ROW)
        keys = _keys_from(indices, first + KEYS, width, KEYS)
        logits = tl.dot(q, tl.trans(load(entries, used, D, DP)))
        if R:
            logits = tl.dot(q_rope, tl.trans(load(entries + D, used, R, RP)), logits)
        weights = tl.exp2(logits * (scale * LOG2E) - lse[:, None])
        if first + KEYS > first_gap:
            weights = tl.where(_keys_from(indices, first, width, KEYS)[None, :] >= 0, weights, 0.0)
        store(probabilities + row * width + first, exists, weights.to(q.dtype), KEYS)


@triton.jit
def sparse_probability_gradients(
    table: tl.tensor, scale: tl.tensor, extents: tl.tensor, indices: tl.tensor, width: tl.tensor,
    d_output: tl.tensor, d_lse: tl.tensor, probabilities: tl.tensor, d_probabilities: tl.tensor, deltas: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, VALUE: tl.constexpr, V: tl.constexpr, VP: tl.constexpr,
    GROUP: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """`d_probabilities` and `deltas`, such that `probabilities * (d_probabilities - delta)` is the logits' gradient.

    Both have the scale in them. Delta is the mean of the values as they are stored, so the logits' gradients add up to
    zero. Otherwise the rest, times any mean that the keys share, would spoil the query's gradient.
    """
    token, row, exists = _own_heads(tl.program_id(0), N, G, HEADS)
    d_out, end = load(d_output + row * V, exists, V, VP), tl.load(extents + 2 * token + 1)
    # A row may be shifted by any number. Its last slot's takes out a mean that the values share, before the rounding.
    last, found = _entries(table, _keys_from(indices + token * width, tl.maximum(end - 1, 0), width, 1), G, ROW)
    shift = tl.sum(d_out.to(tl.float32) * load(last + VALUE, found, V, VP), 1)
    weighted, total = tl.zeros([HEADS], tl.float32), tl.zeros([HEADS], tl.float32)
    indices += token * width
    keys = _keys_from(indices, 0, width, KEYS)
    for first in range(0, at_least_one_step(0, end), KEYS):
        slots = first + tl.arange(0, KEYS)
        entries, used = _entries(table, keys, G, ROW)
        keys = _keys_from(indices, first + KEYS, width, KEYS)
        products = tl.dot(d_out, tl.trans(load(entries + VALUE, used, V, VP)))
        gradients = ((products - shift[:, None]) * scale).to(d_out.dtype)
        store(d_probabilities + row * width + first, exists, gradients, KEYS)
        weights = load(probabilities + row * width + first, exists, KEYS, KEYS)
        weights = tl.where(slots[None, :] < end, weights, 0.0).to(tl.float32)
        weighted, total = weighted + tl.sum(weights * gradients, 1), total + tl.sum(weights, 1)
    delta = weighted / tl.maximum(total, 1e-30)
    if d_lse is not None:
        delta -= tl.load(d_lse + row, exists) * scale
    tl.store(deltas + row, delta, exists)


@triton.jit
def sparse_query_gradient(
    table: tl.tensor, extents: tl.tensor, indices: tl.tensor, width: tl.tensor,
    probabilities: tl.tensor, d_probabilities: tl.tensor, deltas: tl.tensor,
    d_logits: tl.tensor, d_query: tl.tensor, d_query_rope: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, R: tl.constexpr,
    RP: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """The logits' gradients, with the scale in them, and those of both parts of the query."""
    token, row, exists = _own_heads(tl.program_id(0), N, G, HEADS)
    delta, end = tl.load(deltas + row, exists, 0.0), tl.load(extents + 2 * token + 1)
    acc, acc_rope = tl.zeros([HEADS, DP], tl.float32), tl.zeros([HEADS, RP], tl.float32)
    indices += token * width
    keys = _keys_from(indices, 0, width, KEYS)
    for first in range(0, at_least_one_step(0, end), KEYS):
        slots, places = first + tl.arange(0, KEYS), row * width + first
        entries, used = _entries(table, keys, G, ROW)
        keys = _keys_from(indices, first + KEYS, width, KEYS)
        weights = load(probabilities + places, exists, KEYS, KEYS)
        gradients = weights * (load(d_probabilities + places, exists, KEYS, KEYS) - delta[:, None])
        gradients = tl.where(slots[None, :] < end, gradients, 0.0).to(weights.dtype)
        store(d_logits + places, exists, gradients, KEYS)
        acc = tl.dot(gradients, load(entries, used, D, DP), acc)
        if R:
            acc_rope = tl.dot(gradients, load(entries + D, used, R, RP), acc_rope)
    store(d_query + row * D, exists, acc, D)
    store(d_query_rope + row * R, exists, acc_rope, R)


@triton.jit
def sparse_key_gradient(
    d_logits: tl.tensor, query: tl.tensor, probabilities: tl.tensor, d_output: tl.tensor,
    extents: tl.tensor, width: tl.tensor, rows: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, START: tl.constexpr, W: tl.constexpr,
    HEADS: tl.constexpr, OF_KEY: tl.constexpr, OF_VALUE: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Each slot's share of the table's gradient: `d_logits^T @ query`, `probabilities^T @ d_output`, or their sum.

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
        slots, sums = first + tl.arange(0, KEYS), tl.zeros([KEYS, COLUMNS], tl.float32)
        if OF_KEY:
            sums = tl.dot(tl.trans(load(d_logits + row * width + first, exists, KEYS, KEYS)), q, sums)
        if OF_VALUE:
            sums = tl.dot(tl.trans(load(probabilities + row * width + first, exists, KEYS, KEYS)), d_out, sums)
        store(rows + (token * width + slots) * (PARTS * G * ROW), slots < end, sums, W - column)


@triton.jit
def sparse_target(
    query: tl.tensor, query_rope: tl.tensor, table: tl.tensor, scale: tl.tensor,
    extents: tl.tensor, indices: tl.tensor, width: tl.tensor,
    row_maxes: tl.tensor, row_sums: tl.tensor, head_weights: tl.tensor, sums: tl.tensor,
    N: tl.constexpr, G: tl.constexpr, ROW: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, R: tl.constexpr,
    RP: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """`sums[key head, program, slot]`: this program's share of the probabilities' weighted mean over all heads."""
    token, row, exists = _own_heads(tl.program_id(0), N, G, HEADS)
    q = tl.trans(load(query + row * D, exists, D, DP))
    q_rope = tl.trans(load(query_rope + row * R, exists, R, RP))
    share = tl.where(exists, 1 / N, 0.0) if head_weights is None else tl.load(head_weights + row, exists, 0.0)
    offset = tl.log2(tl.maximum(share, 1e-37)) - load_lse(row_maxes + row, row_sums + row, exists)
    sums += (tl.program_id(2).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * width
    indices += token * width
    for first in range(0, tl.load(extents + 2 * token + 1), KEYS):
        slots = first + tl.arange(0, KEYS)
        entries, used = _entries(table, _keys_from(indices, first, width, KEYS), G, ROW)
        # Keys first, so that the sum over heads runs along a thread's own registers.
        logits = tl.dot(load(entries, used, D, DP), q)
        if R:
            logits = tl.dot(load(entries + D, used, R, RP), q_rope, logits)
        tl.store(sums + slots, tl.sum(tl.exp2(logits * (scale * LOG2E) + offset[None, :]), 1))
