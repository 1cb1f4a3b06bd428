"""Sparse attention on the dense kernels, which hide the keys in range that were not selected."""

from functools import partial

from torch import Tensor

from ..custom_ops.attention import Attended, Passes, Problem, Triple
from . import dense, dense_backward


def passes(ranges: Tensor) -> Passes:
    """For problems whose indices all lie within these key ranges.

    Forward's results are a dense call's. Backward computes them again if it gets an output without width.
    """
    return Passes(partial(_forward, ranges), partial(_backward, ranges))


def _forward(ranges: Tensor, problem: Problem) -> Attended:
    return dense.attend(problem, problem.blank_results(sparse=False), ranges, problem.keys)


def _backward(ranges: Tensor, problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: Attended) -> Triple:
    if not results.output.shape[2]:
        results = _forward(ranges, problem)
    return dense_backward.gradients(problem, d_output, d_lse, results, ranges, problem.keys)
