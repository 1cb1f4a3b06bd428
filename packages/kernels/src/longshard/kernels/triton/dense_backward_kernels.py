"""The kernels of dense attention's backward, which has no atomics and computes each of its five matmuls once.

They work on a chunk: the keys from `first_key` on, and the queries `[first_query, last_query)`. `dense_backward` owns
keys, and writes the chunk's `d_logits` as `[head, tile of queries, key, query in the tile]`, for `dense_matmul`.

`spans` are those of `ranges.tile_spans`. Where a tile's span reaches beyond the chunk, its gradient passes from one
chunk to the next in fp32 sums. `dense_kernels.py` explains the other arguments.
"""

import triton
import triton.language as tl

from ..ranges import TILE
from .blocks import LOG2E, at_least_one_step, load, load_lse, store
from .dense_kernels import LENGTHS, apply_mask, read

_TILE = tl.constexpr(TILE)

# fmt: off


@triton.jit(do_not_specialize=LENGTHS)
def dense_deltas(
    output: tl.tensor, residual: tl.tensor, row_maxes: tl.tensor, row_sums: tl.tensor, d_output: tl.tensor,
    d_lse: tl.tensor, queries: tl.tensor, heads: tl.tensor, lses: tl.tensor, deltas: tl.tensor, stride: tl.tensor,
    V: tl.constexpr, QUERIES: tl.constexpr,
) -> None:
    """Write `lses` in base 2 and `deltas = d_output . output - d_lse`, both as `[head, query]`."""
    first_query, head = tl.program_id(0) * QUERIES, tl.program_id(1)
    token = first_query.to(tl.int64) + tl.arange(0, QUERIES)
    row, exists, d_out = token * heads + head, token < queries, read(d_output, first_query, head)
    exact = load(output + row * V, exists, V, d_out.shape[1]).to(tl.float32)
    if residual is not None:
        exact += load(residual + row * V, exists, V, d_out.shape[1])
    delta = tl.sum(exact * d_out, 1)
    if d_lse is not None:
        delta -= tl.load(d_lse + row, exists, 0.0)
    tl.store(lses + head.to(tl.int64) * stride + token, load_lse(row_maxes + row, row_sums + row, exists))
    tl.store(deltas + head.to(tl.int64) * stride + token, delta)


@triton.jit
def _place(head: tl.tensor, query: tl.tensor, key: tl.tensor, chunk: tl.tuple) -> tuple[tl.tensor, ...]:
    """Return the row and the column of `d_logits` for this head, query and key."""
    first_query, last_query, first_key, last_key = chunk
    tile = head * ((last_query - first_query) // _TILE) + (query - first_query) // _TILE
    return tile * (last_key - first_key) + key - first_key, query % _TILE


@triton.jit
def _write(d_logits: tl.tensor, row: tl.tensor, column: tl.tensor, tile: tl.tensor) -> None:
    if isinstance(d_logits, tl.tensor_descriptor):
        d_logits.store([row, column], tile)
    else:
        rows = d_logits[0] + (row + tl.arange(0, tile.shape[0])).to(tl.int64) * _TILE + tl.multiple_of(column, 16)
        tl.store(rows[:, None] + tl.arange(0, tile.shape[1])[None, :], tile)


@triton.jit
def _own_sums(sums: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """Point to this program's part of `sums` `[tiles, heads, TOKENS, W]`. Its constant offsets take no registers."""
    sums += (tile.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * (TOKENS * W)
    return sums + (tl.arange(0, TOKENS)[:, None] * W + tl.arange(0, W)[None, :])


@triton.jit
def _begin(sums: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """Start an accumulator: from the sums of other chunks if `earlier` counts any tokens, and else from zero."""
    return tl.load(sums, tl.zeros(sums.shape, tl.int32) < earlier, 0.0)


@triton.jit
def _finish(
    results: tl.tensor, sums: tl.tensor, tile: tl.tuple, acc: tl.tensor, scale: tl.tensor,
    ROW: tl.constexpr, W: tl.constexpr,
) -> None:
    """Store an accumulator for later chunks, or else in `results` `[tokens, heads, ROW]`."""
    first, tokens, has_later = tile
    if has_later:
        tl.store(sums, acc)
    else:
        member, heads = tl.arange(0, acc.shape[0]), tl.num_programs(1)
        results += (first.to(tl.int64) * heads + tl.program_id(1)) * ROW
        store(results + member * (heads * ROW), member < tokens - first, acc * scale, W)


@triton.jit(do_not_specialize=LENGTHS)
def dense_backward(
    query: tl.tensor, query_rope: tl.tensor, key: tl.tensor, key_rope: tl.tensor, value: tl.tensor, scale: tl.tensor,
    ranges: tl.tensor, mask: tl.tensor, mask_stride: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    d_output: tl.tensor, lses: tl.tensor, deltas: tl.tensor, stride: tl.tensor, spans: tl.tensor,
    first_query: tl.tensor, last_query: tl.tensor, first_key: tl.tensor, last_key: tl.tensor,
    d_logits: tl.tensor, d_kv: tl.tensor, key_sums: tl.tensor, rope_sums: tl.tensor, value_sums: tl.tensor,
    GROUP: tl.constexpr, STEP: tl.constexpr, D: tl.constexpr, R: tl.constexpr, V: tl.constexpr,
    WITH_KEY: tl.constexpr, MASKED: tl.constexpr, KEYS: tl.constexpr, QUERIES: tl.constexpr,
) -> None:
    """Write `d_logits = P * (dP - delta)`, and the values' gradient `P^T @ d_output` in `d_kv` `[T, G, D + R + V]`.

    With `WITH_KEY`, also write the keys' gradient `scale * d_logits^T @ query`.
    """
    own_first, key_head = first_key + tl.program_id(0) * KEYS, tl.program_id(1)
    spans += 4 * (own_first // _TILE)
    first, last = tl.maximum(tl.load(spans), first_query), tl.minimum(tl.load(spans + 1), last_query)
    if first >= last:
        return
    common_first, common_last = tl.load(spans + 2), tl.load(spans + 3)
    k, v = read(key, own_first, key_head, STEP), read(value, own_first, key_head, STEP)
    earlier = first - tl.load(spans)
    value_sums = _own_sums(value_sums, tl.program_id(0), KEYS, v.shape[1])
    d_v = _begin(value_sums, earlier)
    if R:
        k_rope = read(key_rope, own_first, key_head, STEP)
    if WITH_KEY:
        key_sums = _own_sums(key_sums, tl.program_id(0), KEYS, k.shape[1])
        d_k = _begin(key_sums, earlier)
        if R:
            rope_sums = _own_sums(rope_sums, tl.program_id(0), KEYS, k_rope.shape[1])
            d_k_rope = _begin(rope_sums, earlier)

    # What the compiler would hoist out of a masked loop does not fit the registers.
    for step in tl.range(at_least_one_step(0, (last - first) // QUERIES * GROUP), disable_licm=MASKED):
        head, position = key_head * GROUP + step % GROUP, first + step // GROUP * QUERIES
        token = tl.multiple_of(position, 16) + tl.arange(0, QUERIES)
        q, d_out = read(query, position, head), read(d_output, position, head)
        logits = tl.dot(k, tl.trans(q))
        if R:
            q_rope = read(query_rope, position, head)
            logits = tl.dot(k_rope, tl.trans(q_rope), logits)
        d_probs = tl.dot(v, tl.trans(d_out))
        logits = logits * (scale * LOG2E) - tl.load(lses + head.to(tl.int64) * stride + token)[None, :]
        if MASKED:
            logits = apply_mask(logits, mask, mask_stride, own_first, position)
        elif (position < common_first) | (position >= common_last):
            start = tl.load(ranges + 2 * token.to(tl.int64), token < queries, 0)
            end = tl.load(ranges + 2 * token.to(tl.int64) + 1, token < queries, 0)
            own = own_first + tl.arange(0, KEYS)[:, None]
            logits = tl.where((own >= start[None, :]) & (own < end[None, :]), logits, -float("inf"))
        probs, delta = tl.exp2(logits), tl.load(deltas + head.to(tl.int64) * stride + token)
        d_tile = (probs * (d_probs - delta[None, :])).to(k.dtype)
        row, column = _place(head, position, own_first, (first_query, last_query, first_key, last_key))
        _write(d_logits, row, column, d_tile)
        d_v = tl.dot(probs.to(k.dtype), d_out, d_v)
        if WITH_KEY:
            d_k = tl.dot(d_tile, q, d_k)
            if R:
                d_k_rope = tl.dot(d_tile, q_rope, d_k_rope)

    tile = (own_first, keys, tl.load(spans + 1) > last)
    _finish(d_kv + D + R, value_sums, tile, d_v, 1.0, D + R + V, V)
    if WITH_KEY:
        _finish(d_kv, key_sums, tile, d_k, scale, D + R + V, D)
        if R:
            _finish(d_kv + D, rope_sums, tile, d_k_rope, scale, D + R + V, R)


@triton.jit(do_not_specialize=["tokens"])
def dense_matmul(
    d_logits: tl.tensor, vectors: tl.tensor, vectors_rope: tl.tensor, scale: tl.tensor, spans: tl.tensor,
    first_query: tl.tensor, last_query: tl.tensor, first_key: tl.tensor, last_key: tl.tensor, tokens: tl.tensor,
    results: tl.tensor, results_rope: tl.tensor, key_sums: tl.tensor, rope_sums: tl.tensor,
    GROUP: tl.constexpr, STEP: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, R: tl.constexpr, RP: tl.constexpr,
    ROW: tl.constexpr, ROPE_ROW: tl.constexpr,
    OF_KEY: tl.constexpr, OUTER: tl.constexpr, INNER: tl.constexpr,
) -> None:
    """Compute the queries' gradient `scale * d_logits @ key`, or with `OF_KEY` the keys' `scale * d_logits^T @ query`.

    `vectors` is the second operand. `ROW` and `ROPE_ROW` are the distances between two heads in `results` and
    `results_rope`.
    """
    own_first, own_head = (first_key if OF_KEY else first_query) + tl.program_id(0) * OUTER, tl.program_id(1)
    chunk, spans = (first_query, last_query, first_key, last_key), spans + 4 * (own_first // _TILE)
    first = tl.maximum(tl.load(spans), first_query if OF_KEY else first_key)
    last = tl.minimum(tl.load(spans + 1), last_query if OF_KEY else last_key)
    if first >= last:
        return
    place, earlier = tl.program_id(0) if OF_KEY else own_first // OUTER, first - tl.load(spans)
    key_sums, rope_sums = _own_sums(key_sums, place, OUTER, DP), _own_sums(rope_sums, place, OUTER, RP)
    acc = _begin(key_sums, earlier)
    if R:
        acc_rope = _begin(rope_sums, earlier)
    HEADS: tl.constexpr = GROUP if OF_KEY else 1
    for step in range(at_least_one_step(0, (last - first) // INNER * HEADS)):
        position = first + step // HEADS * INNER
        if OF_KEY:
            head = own_head * GROUP + step % GROUP
            row, column = _place(head, position, own_first, chunk)
            d_tile = read(d_logits, row, column // INNER)
        else:
            head = own_head // GROUP
            row, column = _place(own_head, own_first, position, chunk)
            d_tile = tl.trans(read(d_logits, row, column // OUTER))
        acc = tl.dot(d_tile, read(vectors, position, head, STEP), acc)
        if R:
            acc_rope = tl.dot(d_tile, read(vectors_rope, position, head, STEP), acc_rope)

    tile = (own_first, tokens, tl.load(spans + 1) > last)
    _finish(results, key_sums, tile, acc, scale, ROW, D)
    if R:
        _finish(results_rope, rope_sums, tile, acc_rope, scale, ROPE_ROW, R)
