"""The exact top-k of each query's row of scores."""

import triton
import triton.language as tl

from .blocks import own_row

_INT_MIN, _INT_MAX = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)

# fmt: off


@triton.jit
def _load(scores: tl.tensor, columns: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Load scores, which are arbitrary from `count` on. Rows are padded, and a mask ending on 16 keeps loads wide."""
    return tl.load(scores + columns, columns < tl.multiple_of((count + 15) // 16 * 16, 16))


@triton.jit
def _ordinals(x: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Map scores to integers in the same order. NaN is the highest, both zeros are equal, and a gap is `_INT_MIN`."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return tl.where(exists, tl.where(x != x, _INT_MAX, _flip(bits)), _INT_MIN)


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Convert a float's sign and magnitude to two's complement, or back."""
    return bits ^ ((bits >> 31) & _INT_MAX)


@triton.jit
def _midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return the mean of two integers, rounded up, without overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def _threshold(ordinals: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Bisect for a value that `least` to `most` of the ordinals reach. If ties prevent it, find the `least`-th best."""
    low, high, reached = tl.min(tl.where(ordinals == _INT_MIN, _INT_MAX, ordinals)), tl.max(ordinals), most + 1
    while (low < high) & (reached > most):
        middle = _midpoint(low, high)
        found = tl.sum((ordinals >= middle).to(tl.int32))
        enough = found >= least
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
        reached = tl.where(enough, found, reached)
    return low


@triton.jit
def _floor(scores: tl.tensor, count: tl.tensor, topk: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Find an ordinal that at least `topk` scores reach, and usually few more: one that `topk` lanes' maxima reach."""
    best = tl.full([LANES], -float("inf"), tl.float32)
    for first in range(0, count, LANES):
        columns = first + tl.arange(0, LANES)
        x = tl.where(columns < count, _load(scores, columns, count), -float("inf"))
        best = tl.maximum(best, x, propagate_nan=tl.PropagateNan.ALL)
    return _threshold(_ordinals(best, True), topk, topk + topk // 8)


@triton.jit
def _list_candidates(
    scores: tl.tensor, count: tl.tensor, floor: tl.tensor, flags: tl.tensor, listed: tl.tensor,
    LANES: tl.constexpr, WORDS: tl.constexpr,
) -> tl.tensor:
    """List the first `LANES` columns that reach the floor, in order, and return how many there are in all.

    Each column first becomes one bit, since a prefix sum over every column would take longer than reading the row.
    """
    least, word, bit = _flip(floor).to(tl.float32, bitcast=True), tl.arange(0, WORDS), tl.arange(0, 32)[None, :]
    words = tl.cdiv(count, 32)
    for first in range(0, words, WORDS):
        columns = (first + word)[:, None] * 32 + bit
        dropped = (_load(scores, columns, count) < least) | (columns >= count)
        tl.store(flags + first + word, tl.sum(tl.where(dropped, 0, 1 << bit), 1), first + word < words)
    tl.debug_barrier()
    found = 0
    for first in range(0, words, WORDS):
        bits = tl.load(flags + first + word, first + word < words, 0)
        counts = _count_bits(bits)
        places = found + tl.cumsum(counts) - counts
        for turn in range(tl.max(counts)):
            columns = (first + word) * 32 + _count_bits((bits - 1) & ~bits)
            tl.store(listed + places + turn, columns, (turn < counts) & (places + turn < LANES))
            bits &= bits - 1
        found += tl.sum(counts)
    tl.debug_barrier()
    return found


@triton.jit
def _count_bits(bits: tl.tensor) -> tl.tensor:
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return (((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def _emit(
    indices: tl.tensor, keys: tl.tensor, ordinals: tl.tensor, threshold: tl.tensor, ties: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Store the keys above the threshold, and the first `ties` that equal it. Count the stored and the tied."""
    tied = (ordinals == threshold).to(tl.int32)
    taken = ((ordinals > threshold) | ((tied == 1) & (tl.cumsum(tied) <= ties))).to(tl.int32)
    tl.store(indices + tl.cumsum(taken) - 1, keys, taken == 1)
    return tl.sum(taken), tl.sum(tied)


@triton.jit
def _select_from_row(
    scores: tl.tensor, start: tl.tensor, count: tl.tensor, low: tl.tensor, indices: tl.tensor, topk: tl.tensor
) -> None:
    """Bisect the whole row, reading it again in each round. This handles many ties, or a very large top-k."""
    high, above, lane = tl.full([], _INT_MAX, tl.int32), 0, tl.arange(0, 1024)
    while low < high:
        middle, reached = _midpoint(low, high), tl.zeros([1024], tl.int32)
        for first in range(0, count, 1024):
            reached += (_ordinals(_load(scores, first + lane, count), first + lane < count) >= middle).to(tl.int32)
        enough = tl.sum(reached) >= topk
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
        above = tl.where(enough, above, tl.sum(reached))
    ties = topk - above
    for first in range(0, count, 1024):
        ordinals = _ordinals(_load(scores, first + lane, count), first + lane < count)
        taken, tied = _emit(indices, start + first + lane, ordinals, low, ties)
        indices, ties = indices + taken, ties - tied


@triton.jit(do_not_specialize=["topk"])
def top_k(
    scores: tl.tensor, ranges: tl.tensor, width: tl.tensor, scratch: tl.tensor, indices: tl.tensor, topk: tl.tensor,
    LANES: tl.constexpr, WORDS: tl.constexpr,
) -> None:
    """Write one query's exact top-k keys in ascending order. Ties go to the earlier key.

    Two passes over the row leave at most `LANES` candidates, which are bisected in registers. A row of `scratch` has
    `LANES + width / 32` values.
    """
    token, start, count = own_row(ranges)
    scores, indices, lane = scores + token * width, indices + token * topk, tl.arange(0, LANES)
    if count <= topk:
        for first in range(0, count, LANES):
            tl.store(indices + first + lane, start + first + lane, first + lane < count)
        return

    floor, candidates, columns = tl.full([], _INT_MIN + 1, tl.int32), count, lane
    if (count > LANES) & (topk < LANES):
        listed = scratch + token * (LANES + width // 32)
        floor = _floor(scores, count, topk, LANES)
        candidates = _list_candidates(scores, count, floor, listed + LANES, listed, LANES, WORDS)
        columns = tl.load(listed + lane, lane < candidates)
    if candidates <= LANES:
        ordinals = _ordinals(tl.load(scores + columns, lane < candidates), lane < candidates)
        kth = _threshold(ordinals, topk, topk)
        _emit(indices, start + columns, ordinals, kth, topk - tl.sum((ordinals > kth).to(tl.int32)))
    else:
        _select_from_row(scores, start, count, floor, indices, topk)
