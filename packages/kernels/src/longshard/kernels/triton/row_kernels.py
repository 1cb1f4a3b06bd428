"""Kernels that each work through one query's row of scores: its softmax statistics, and its loss."""

import triton
import triton.language as tl

from .blocks import LOWEST, own_row

# fmt: off


@triton.jit
def softmax_stats(
    scores: tl.tensor, ranges: tl.tensor, width: tl.tensor, row_maxes: tl.tensor, row_sums: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """Write the row's `max(scores)` and `sum(exp(scores - max))`, or zeros for a row without keys."""
    token, _, count = own_row(ranges)
    lane_max, lane_sum = tl.full([STEP], LOWEST, tl.float32), tl.zeros([STEP], tl.float32)
    for first in range(0, count, STEP):
        columns = first + tl.arange(0, STEP)
        x = tl.where(columns < count, tl.load(scores + token * width + columns, columns < width), -float("inf"))
        new_max = tl.maximum(lane_max, x)
        lane_max, lane_sum = new_max, lane_sum * tl.exp(lane_max - new_max) + tl.exp(x - new_max)
    row_max = tl.max(lane_max)
    tl.store(row_maxes + token, tl.where(count == 0, 0.0, row_max))
    tl.store(row_sums + token, tl.sum(lane_sum * tl.exp(lane_max - row_max)))


@triton.jit
def divergence(
    scores: tl.tensor, target: tl.tensor, ranges: tl.tensor, width: tl.tensor,
    row_maxes: tl.tensor, row_sums: tl.tensor, losses: tl.tensor, STEP: tl.constexpr,
) -> None:
    """Write the row's `KL(target || softmax(scores))`, and replace the scores by their gradient."""
    token, _, count = own_row(ranges)
    row_max, log_sum = tl.load(row_maxes + token), tl.log(tl.maximum(tl.load(row_sums + token), 1.0))
    terms = tl.zeros([STEP], tl.float32)
    for first in range(0, count, STEP):
        columns = first + tl.arange(0, STEP)
        places, inside, used = token * width + columns, columns < width, columns < count
        log_predicted = tl.where(used, tl.load(scores + places, inside) - row_max - log_sum, 0.0)
        probs = tl.where(used, tl.load(target + places, inside), 0.0)
        terms += probs * (tl.log(tl.maximum(probs, 1e-37)) - log_predicted)
        tl.store(scores + places, tl.exp(log_predicted) - probs, inside)
    tl.store(losses + token, tl.sum(terms))
