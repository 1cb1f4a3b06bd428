"""The matmuls of block attention and of its indexer's loss. A program owns one segment: see `block_lists.py`.

It loads its tile of `KEYS` keys once, and then works through its *rows*, `ROWS` at a time. A row is one entry and one
of the `GROUP` heads of its key head. What a program finds for a row is *partial*, since the query has other slots too.
Partial results are stored as `[entries, GROUP, ...]`, and the kernels of `block_sums.py` add them up.

The pointers are to a piece's first query and head, in contiguous tensors of `N` or `G` heads. `blocks.py` explains the
other constants.
"""

import triton
import triton.language as tl

from .blocks import GRADIENT_SCALE, LOG2E, LOWEST, at_least_one_step, load, softmax_step, store

LENGTHS = ["key_heads", "queries", "keys"]
"""Kernels are not specialised on these, so that the small input of the first-use check runs the same code as any."""

# fmt: off


@triton.jit
def _own_segment(tiles: tl.tensor, bounds: tl.tensor, keys: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the segment's key head, its first key, its first place in the lists, and its number of entries."""
    tile, begin = tl.load(tiles + tl.program_id(0)), tl.load(bounds + tl.program_id(0))
    return (tile // keys).to(tl.int32), tile % keys, begin, tl.load(bounds + tl.program_id(0) + 1) - begin


@triton.jit
def _own_keys(
    key: tl.tensor, head: tl.tensor, first: tl.tensor, keys: tl.tensor,
    G: tl.constexpr, W: tl.constexpr, WP: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tensor:
    """Load the tile of keys or values. If there is only one head, all key heads share it."""
    member = tl.arange(0, KEYS)
    return load(key + (first.to(tl.int64) * G + head % G) * W + member * (G * W), member < keys - first, W, WP)


@triton.jit
def _listed(
    column: tl.tensor, position: tl.tensor, length: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Load `entries` or `counts` for the rows from `position` on. Rows beyond the segment repeat its last entry."""
    return tl.load(column + tl.minimum((position + tl.arange(0, ROWS)) // GROUP, length - 1))


@triton.jit
def _rows(
    entry: tl.tensor, position: tl.tensor, head: tl.tensor, queries: tl.tensor,
    N: tl.constexpr, GROUP: tl.constexpr, SLOTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return these rows' places among all `S * N` heads, and among the partial results, whose offsets fit 32 bits."""
    member = (position + tl.arange(0, entry.shape[0])) % GROUP
    query = entry // SLOTS - head * queries
    return query * N + (head * GROUP + member), entry * GROUP + member


@triton.jit
def _gather(tensor: tl.tensor, row: tl.tensor, W: tl.constexpr, WP: tl.constexpr) -> tl.tensor:
    """Load rows that `_rows` returned. All of them exist, and a mask would take registers."""
    return load(tensor + row.to(tl.int64) * W, tl.full(row.shape, 1, tl.int1), W, WP)


@triton.jit
def _store_scaled(rows: tl.tensor, units: tl.tensor, exists: tl.tensor, values: tl.tensor, width: tl.tensor) -> None:
    """Store rows as multiples of a unit. In bf16 they would spoil the query's gradient if keys or values share a mean.

    In 16-bit integers each row has its own unit, and its largest values keep about 7 bits more than in bf16. In fp16
    all keep 3 bits more, and the rows share a unit, which takes fewer registers.
    """
    if rows.dtype.element_ty == tl.int16:
        # As integers, magnitudes keep their order, and NaN is the largest. So it reaches the unit.
        unit = _unit(tl.max(tl.abs(values).to(tl.int32, bitcast=True), 1).to(tl.float32, bitcast=True))
        # Adding 1.5 * 2**23 leaves the nearest integer in the low bits, far faster than a conversion would.
        values = (values * (1 / unit)[:, None] + 12582912.0).to(tl.int32, bitcast=True).to(tl.int16)
    else:
        unit = _unit(tl.max(tl.abs(values)))
        values *= 1 / unit
    tl.store(units, unit, exists)
    store(rows, exists, values, width)


@triton.jit
def _unit(magnitude: tl.tensor) -> tl.tensor:
    """Return a power of two above `magnitude / 32760`. Dividing by it rounds nothing."""
    exponent = (magnitude * (1 / 16380)).to(tl.int32, bitcast=True) & 0x7F800000
    return tl.maximum(exponent, 1 << 23).to(tl.float32, bitcast=True)


@triton.jit
def _store_own(sums: tl.tensor, values: tl.tensor, ROW: tl.constexpr, W: tl.constexpr) -> None:
    """Store the gradient of this segment's keys in `sums` `[segments, KEYS, ROW]`."""
    member = tl.arange(0, values.shape[0])
    store(sums + tl.program_id(0).to(tl.int64) * (values.shape[0] * ROW) + member * ROW, member >= 0, values, W)


@triton.jit(do_not_specialize=LENGTHS)
def block_forward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, scale: tl.tensor,
    tiles: tl.tensor, bounds: tl.tensor, entries: tl.tensor, counts: tl.tensor,
    key_heads: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    outputs: tl.tensor, units: tl.tensor, maxes: tl.tensor, sums: tl.tensor,
    N: tl.constexpr, GROUP: tl.constexpr, SLOTS: tl.constexpr, G: tl.constexpr,
    D: tl.constexpr, DP: tl.constexpr, V: tl.constexpr, VP: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    """Write each row's largest logit in base 2, its sum of `exp2(logit - max)`, and those exponentials times values."""
    head, first, begin, length = _own_segment(tiles, bounds, keys)
    if head == key_heads:
        return
    k = tl.trans(_own_keys(key, head, first, keys, G, D, DP, KEYS))
    if V:
        v = _own_keys(value, head, first, keys, G, V, VP, KEYS)
    entry = _listed(entries + begin, 0, length, GROUP, ROWS)
    for position in range(0, at_least_one_step(0, length * GROUP), ROWS):
        row, place = _rows(entry, position, head, queries, N, GROUP, SLOTS)
        entry = _listed(entries + begin, position + ROWS, length, GROUP, ROWS)
        exists = position + tl.arange(0, ROWS) < length * GROUP
        logits = tl.dot(_gather(query, row, D, DP), k) * (scale * LOG2E)
        visible = tl.arange(0, KEYS)[None, :] < _listed(counts + begin, position, length, GROUP, ROWS)[:, None]
        logits, lowest = tl.where(visible, logits, -float("inf")), tl.full([ROWS], LOWEST, tl.float32)
        probs, _, row_max, row_sum = softmax_step(logits, lowest, 0.0, k.dtype if V else tl.float32)
        tl.store(maxes + place, row_max, exists)
        tl.store(sums + place, row_sum, exists)
        if V:
            _store_scaled(outputs + place * V, units + place, exists, tl.dot(probs, v), V)


@triton.jit(do_not_specialize=LENGTHS)
def block_backward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, scale: tl.tensor,
    tiles: tl.tensor, bounds: tl.tensor, entries: tl.tensor, counts: tl.tensor,
    key_heads: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    d_output: tl.tensor, lses: tl.tensor, deltas: tl.tensor,
    d_queries: tl.tensor, units: tl.tensor, d_keys: tl.tensor,
    N: tl.constexpr, GROUP: tl.constexpr, SLOTS: tl.constexpr, G: tl.constexpr,
    D: tl.constexpr, DP: tl.constexpr, V: tl.constexpr, VP: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    """Write this segment's part of its keys' and values' gradients, and each row's part of `d_query / scale`."""
    head, first, begin, length = _own_segment(tiles, bounds, keys)
    if head == key_heads:
        return
    k = _own_keys(key, head, first, keys, G, D, DP, KEYS)
    v = _own_keys(value, head, first, keys, G, V, VP, KEYS)
    d_k, d_v = tl.zeros([KEYS, DP], tl.float32), tl.zeros([KEYS, VP], tl.float32)
    entry = _listed(entries + begin, 0, length, GROUP, ROWS)
    # What the compiler would hoist out of this loop does not fit the registers.
    for position in tl.range(0, at_least_one_step(0, length * GROUP), ROWS, disable_licm=True):
        row, place = _rows(entry, position, head, queries, N, GROUP, SLOTS)
        entry = _listed(entries + begin, position + ROWS, length, GROUP, ROWS)
        exists = position + tl.arange(0, ROWS) < length * GROUP
        q, d_out = _gather(query, row, D, DP), _gather(d_output, row, V, VP)
        count = tl.load(counts + begin + (position + tl.arange(0, ROWS)) // GROUP, exists, 0)
        logits = tl.dot(k, tl.trans(q)) * (scale * LOG2E) - tl.load(lses + row)[None, :]
        probs = tl.exp2(tl.where(tl.arange(0, KEYS)[:, None] < count[None, :], logits, -float("inf")))
        d_tile = (probs * (tl.dot(v, tl.trans(d_out)) - tl.load(deltas + row)[None, :])).to(k.dtype)
        d_v = tl.dot(probs.to(k.dtype), d_out, d_v)
        d_k = tl.dot(d_tile, q, d_k)
        d_q = tl.trans(tl.dot(tl.trans(k), d_tile))  # without the transposes, the loop would spill
        _store_scaled(d_queries + place * D, units + place, exists, d_q, D)
    _store_own(d_keys, d_k * scale, D + V, D)
    _store_own(d_keys + D, d_v, D + V, V)


@triton.jit(do_not_specialize=LENGTHS)
def block_target(
    query: tl.tensor, key: tl.tensor, scale: tl.tensor,
    tiles: tl.tensor, bounds: tl.tensor, entries: tl.tensor, counts: tl.tensor,
    key_heads: tl.tensor, queries: tl.tensor, keys: tl.tensor, lses: tl.tensor, target: tl.tensor,
    N: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, SLOTS: tl.constexpr, G: tl.constexpr,
    D: tl.constexpr, DP: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    """Write `target[place in the lists, key]`, the mean probability of an entry's heads. Hidden keys get anything.

    An entry has `HEADS` rows here, which is `GROUP` padded. The keys come first in the matmul, so that the sum over
    heads runs along a thread's own registers.
    """
    head, first, begin, length = _own_segment(tiles, bounds, keys)
    if head == key_heads:
        return
    k = _own_keys(key, head, first, keys, G, D, DP, KEYS)
    member, target = tl.arange(0, ROWS) % HEADS, target + begin.to(tl.int64) * KEYS
    entry = _listed(entries + begin, 0, length, HEADS, ROWS)
    for position in range(0, at_least_one_step(0, length * HEADS), ROWS):
        row = (entry // SLOTS - head * queries) * N + (head * GROUP + member)
        entry = _listed(entries + begin, position + ROWS, length, HEADS, ROWS)
        logits = tl.dot(k, tl.trans(load(query + row.to(tl.int64) * D, member < GROUP, D, DP))) * (scale * LOG2E)
        probs = tl.exp2(logits - tl.load(lses + row, member < GROUP, float("inf"))[None, :])
        own = position // HEADS + tl.arange(0, ROWS // HEADS)[None, :]
        mean = tl.sum(tl.reshape(probs, [KEYS, ROWS // HEADS, HEADS]), 2) / GROUP
        tl.store(target + own * KEYS + tl.arange(0, KEYS)[:, None], mean, own < length)


@triton.jit(do_not_specialize=LENGTHS)
def block_divergence(
    query: tl.tensor, key: tl.tensor, tiles: tl.tensor, bounds: tl.tensor, entries: tl.tensor, counts: tl.tensor,
    key_heads: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    lses: tl.tensor, target: tl.tensor, losses: tl.tensor, d_queries: tl.tensor, d_keys: tl.tensor,
    N: tl.constexpr, SLOTS: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    """Write this segment's part of `KL(target || softmax(query . key))`, and of its gradients if they are given.

    The query and the key are the indexer's. So a row is an entry, and all key heads share the key.
    """
    head, first, begin, length = _own_segment(tiles, bounds, keys)
    if head == key_heads:
        return
    k = _own_keys(key, head, first, keys, 1, D, DP, KEYS)
    terms, d_k = tl.zeros([KEYS], tl.float32), tl.zeros([KEYS, DP], tl.float32)
    target += begin.to(tl.int64) * KEYS + tl.arange(0, KEYS)[:, None]
    entry = _listed(entries + begin, 0, length, 1, ROWS)
    for position in range(0, at_least_one_step(0, length), ROWS):
        row, place = _rows(entry, position, head, queries, N, 1, SLOTS)
        entry, own = _listed(entries + begin, position + ROWS, length, 1, ROWS), position + tl.arange(0, ROWS)
        q, count = _gather(query, row, D, DP), tl.load(counts + begin + own, own < length, 0)
        visible = tl.arange(0, KEYS)[:, None] < count[None, :]
        log_predicted = tl.where(visible, tl.dot(k, tl.trans(q)) * LOG2E - tl.load(lses + row)[None, :], -1e4)
        probs = tl.where(visible, tl.load(target + own[None, :] * KEYS, own[None, :] < length), 0.0)
        terms += tl.sum(probs * (tl.log2(tl.maximum(probs, 1e-37)) - log_predicted), 1)
        if d_keys is not None:
            d_tile = ((tl.exp2(log_predicted) - probs) * GRADIENT_SCALE).to(k.dtype)
            d_k = tl.dot(d_tile, q, d_k)
            store(d_queries + place * D, own < length, tl.trans(tl.dot(tl.trans(k), d_tile)) / GRADIENT_SCALE, D)
    tl.store(losses + tl.program_id(0), tl.sum(terms) / LOG2E)
    if d_keys is not None:
        _store_own(d_keys, d_k / GRADIENT_SCALE, D, D)
