"""The kernels of dense attention's forward, and of the probabilities that the indexer imitates.

`query`, `key`, `value`, their rope parts and `d_output` come from `dense_operands.tiles`. They have a row for each
token, in which the key side's heads lie `STEP` columns apart.

A `mask` has a bit for each query and key, and then decides alone what is visible: see `mask_bits`. `GROUP` is the
number of heads that share a key head. `blocks.py` explains the other constants.
"""

import triton
import triton.language as tl

from .blocks import LOG2E, LOWEST, at_least_one_step, load, load_lse, own_ranges, softmax_step, store, store_stats

LENGTHS = ["queries", "keys", "heads", "topk"]
"""Kernels are not specialised on these, so that the small input of the first-use check runs the same code as any."""

# fmt: off


@triton.jit
def read(source: tl.tensor, first: tl.tensor, head: tl.tensor, STEP: tl.constexpr = 0) -> tl.tensor:
    """Load a tile of one head, from token `first` on, with zeros beyond the last token.

    The heads lie `STEP` columns apart, or by default side by side.
    """
    if isinstance(source, tl.tensor_descriptor):
        tile = source.load([first, head * (STEP if STEP else source.block_shape[1])])
    else:
        token = first + tl.arange(0, source[3])
        rows = source[0] + token.to(tl.int64) * source[2] + head * (STEP if STEP else source[4])
        tile = load(rows, token < source[1], source[4], source[4])
    return tile


@triton.jit(do_not_specialize=LENGTHS)
def mask_bits(
    indices: tl.tensor, topk: tl.tensor, mask: tl.tensor, mask_stride: tl.tensor, BY_KEY: tl.constexpr
) -> None:
    """Set one query's bits in `mask[key // 32, query]`, or with `BY_KEY` in `mask[query // 32, key]`."""
    query = tl.program_id(0)
    for first in range(0, topk, 512):
        slots = first + tl.arange(0, 512)
        keys = tl.load(indices + query.to(tl.int64) * topk + slots, slots < topk, -1).to(tl.int32)
        own, other = (keys, query) if BY_KEY else (query, keys)
        tl.atomic_or(mask + (other // 32).to(tl.int64) * mask_stride + own, 1 << (other & 31), keys >= 0, sem="relaxed")


@triton.jit
def apply_mask(
    logits: tl.tensor, mask: tl.tensor, mask_stride: tl.tensor, first_row: tl.tensor, first: tl.tensor
) -> tl.tensor:
    """Set the logits whose mask bit is 0 to -inf. `first`, the tile's first column, is a multiple of its width."""
    words = mask + (tl.cast(first // 32, tl.int64) * mask_stride + first_row) + tl.arange(0, logits.shape[0])
    columns, bits = tl.arange(0, logits.shape[1])[None, :], tl.load(words)[:, None]
    if logits.shape[1] < 32:
        bits >>= first % 32
    for word in tl.static_range(1, logits.shape[1] // 32):
        bits = tl.where(columns >= 32 * word, tl.load(words + word * mask_stride)[:, None], bits)
    return tl.where(bits & (1 << (columns % 32)) != 0, logits, -float("inf"))


@triton.jit(do_not_specialize=LENGTHS)
def dense_forward(
    query: tl.tensor, query_rope: tl.tensor, key: tl.tensor, key_rope: tl.tensor, value: tl.tensor, scale: tl.tensor,
    ranges: tl.tensor, mask: tl.tensor, mask_stride: tl.tensor, queries: tl.tensor, heads: tl.tensor,
    output: tl.tensor, residual: tl.tensor, row_maxes: tl.tensor, row_sums: tl.tensor,
    GROUP: tl.constexpr, STEP: tl.constexpr, D: tl.constexpr, R: tl.constexpr, V: tl.constexpr, VP: tl.constexpr,
    MASKED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Compute `softmax(logits) @ value` for one head of a tile of queries. Late queries cost most, and go first."""
    first_query = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES
    token, head, key_head = first_query + tl.arange(0, QUERIES), tl.program_id(1), tl.program_id(1) // GROUP
    start, end, first, last = own_ranges(ranges, token.to(tl.int64), token < queries)
    if MASKED:
        first = first // KEYS * KEYS
    else:  # the keys that all of its queries see
        common_start, common_end = tl.max(start), tl.min(tl.where(token < queries, end, last))
    q = read(query, first_query, head)
    if R:
        q_rope = read(query_rope, first_query, head)
    row_max, row_sum = tl.full([QUERIES], LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    acc = tl.zeros([QUERIES, VP], tl.float32)
    for position in range(first, at_least_one_step(first, last), KEYS):
        logits = tl.dot(q, tl.trans(read(key, position, key_head, STEP)))
        if R:
            logits = tl.dot(q_rope, tl.trans(read(key_rope, position, key_head, STEP)), logits)
        logits *= scale * LOG2E
        if MASKED:
            logits = apply_mask(logits, mask, mask_stride, first_query, position)
        elif (position < common_start) | (position + KEYS > common_end):
            keys = position + tl.arange(0, KEYS)[None, :]
            logits = tl.where((keys >= start[:, None]) & (keys < end[:, None]), logits, -float("inf"))
        # `row_sum` adds the downcast `probs`, so that their rounding does not scale a mean that all values share.
        probs, rescale, row_max, row_sum = softmax_step(logits, row_max, row_sum, q.dtype)
        if V:
            acc = tl.dot(probs, read(value, position, key_head, STEP), acc * rescale[:, None])

    row, exists = token.to(tl.int64) * heads + head, token < queries
    acc *= 1 / tl.maximum(row_sum, 1.0)[:, None]
    store(output + row * V, exists, acc, V)
    if residual is not None:
        store(residual + row * V, exists, acc - acc.to(q.dtype).to(tl.float32), V)
    store_stats(row_maxes + row, row_sums + row, exists, row_max, row_sum)


@triton.jit(do_not_specialize=LENGTHS)
def target_shifts(
    row_maxes: tl.tensor, row_sums: tl.tensor, head_weights: tl.tensor, queries: tl.tensor, heads: tl.tensor,
    shifts: tl.tensor, stride: tl.tensor, QUERIES: tl.constexpr,
) -> None:
    """Write `shifts[head, query]`, such that `exp2(logit - shift)` is the probability times the head's weight."""
    token, head = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES), tl.program_id(1)
    row, exists = token * heads + head, token < queries
    weight = 1.0 / heads if head_weights is None else tl.load(head_weights + row, exists, 1.0)
    lse = load_lse(row_maxes + row, row_sums + row, exists)
    tl.store(shifts + head.to(tl.int64) * stride + token, lse - tl.log2(weight))


@triton.jit(do_not_specialize=LENGTHS)
def dense_target(
    query: tl.tensor, query_rope: tl.tensor, key: tl.tensor, key_rope: tl.tensor, scale: tl.tensor,
    ranges: tl.tensor, queries: tl.tensor, heads: tl.tensor, shifts: tl.tensor, stride: tl.tensor,
    target: tl.tensor, width: tl.tensor,
    GROUP: tl.constexpr, STEP: tl.constexpr, D: tl.constexpr, R: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Write `target[query, key - start]`, the probabilities' weighted mean over all heads.

    The grid is a few tiles of queries, by the tiles of keys, by the other queries. So the programs that run together
    share both sides in the L2 cache.
    """
    first_query = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * QUERIES
    token = first_query.to(tl.int64) + tl.arange(0, QUERIES)
    start, end, first, last = own_ranges(ranges, token, token < queries)
    for position in tl.range(first + tl.program_id(1) * KEYS, last, tl.num_programs(1) * KEYS, disable_licm=True):
        acc = tl.zeros([QUERIES, KEYS], tl.float32)
        for head in range(at_least_one_step(0, heads)):
            logits = tl.dot(read(query, first_query, head), tl.trans(read(key, position, head // GROUP, STEP)))
            if R:
                k_rope = read(key_rope, position, head // GROUP, STEP)
                logits = tl.dot(read(query_rope, first_query, head), tl.trans(k_rope), logits)
            acc += tl.exp2(logits * (scale * LOG2E) - tl.load(shifts + head * stride + token)[:, None])
        columns = tl.arange(0, KEYS)[None, :]
        visible = (columns >= (start - position)[:, None]) & (columns < (end - position)[:, None])
        tl.store((target + token * width + (position - start))[:, None] + columns, acc, visible)
