"""Keep the best `topk` of a stream of scores. Ties go to the earlier key, and NaN counts as infinity.

A score is a candidate if it is above the threshold. When the candidates fill their buffer, they are cut to the best
`topk`, and the threshold rises. They stay in the order of their keys throughout, so nothing is sorted.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .compiling import LANES, compiled
from .pointers import Floats, Ints, Typed
from .vectors import broadcast, copy_above, count_above, lane, load, max_of_lanes, maximum, minimum, store


@compiled
def keep_best(scores: Floats, keys: Ints, count: int, topk: int, threshold: float) -> float:
    """Cut more than `topk` candidates, of which none is below `threshold`, to `topk`. Return the new threshold."""
    store(scores + count, broadcast(-math.inf))
    largest = broadcast(-math.inf)
    for start in range(0, count, LANES):
        numbers = minimum(load(scores + start), broadcast(math.inf))  # NaN becomes infinity
        store(scores + start, numbers)
        largest = maximum(numbers, largest)
    # Bisect the floats as integers. At least `topk` scores are above `low`, and fewer are above `high`.
    low, above_low = _ordinal_of(threshold), _count_above(scores, count, threshold)
    high, above_high = (low, above_low) if above_low < topk else (_ordinal_of(lane(max_of_lanes(largest), 0)), 0)
    while above_low > topk and high > low + 1:
        middle = (low + high) >> 1
        above = _count_above(scores, count, _float_of(middle))
        if above >= topk:
            low, above_low = middle, above
        else:
            high, above_high = middle, above
    threshold = cut = _float_of(low)
    if above_low != topk:  # scores tie at `high`, and the earliest of them take the slots that are left
        threshold, cut, room = _float_of(high), -math.inf, topk - above_high
        for position in range(count):
            tied = scores[position] == threshold
            if scores[position] < threshold or (tied and room <= 0):
                scores[position] = -math.inf
            room -= tied
    kept = 0
    for start in range(0, count, LANES):
        kept += copy_above(scores + kept, keys + kept, load(scores + start), keys + start, cut)
    return threshold


@compiled
def _count_above(scores: Floats, count: int, threshold: float) -> int:
    above = 0
    for start in range(0, count, LANES):
        above += count_above(load(scores + start), threshold)
    return above


def _flip_negative(builder: Any, bits: Any) -> Any:
    """Convert a float's bits to an integer that sorts as the float does, or convert such an integer back."""
    return builder.xor(bits, builder.lshr(builder.ashr(bits, bits.type(31)), bits.type(1)))


@intrinsic
def _ordinal_of(_typing: Any, _number: Any) -> Typed:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.sext(_flip_negative(builder, builder.bitcast(args[0], ir.IntType(32))), ir.IntType(64))

    return types.int64(types.float32), emit


@intrinsic
def _float_of(_typing: Any, _ordinal: Any) -> Typed:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(_flip_negative(builder, args[0]), ir.FloatType())

    return types.float32(types.int32), emit
