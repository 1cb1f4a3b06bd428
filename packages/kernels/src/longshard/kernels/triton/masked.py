"""Sparse attention on the dense kernels, which mask the keys in range that were not selected."""

from functools import partial

from torch import Tensor

from ..problems import AttentionGradients, ForwardResults, Passes, Problem
from . import dense, dense_backward


def passes(ranges: Tensor) -> Passes:
    """Return the passes for problems whose indices all lie within these key ranges.

    Forward's results are those of a dense call. Backward recomputes them if it gets an output of width 0.
    """
    return Passes(partial(_forward, ranges), partial(_backward, ranges))


def _forward(ranges: Tensor, problem: Problem) -> ForwardResults:
    return dense.attend(problem, problem.allocate_results(sparse=False), ranges, problem.indices_or_ranges)


def _backward(
    ranges: Tensor, problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: ForwardResults
) -> AttentionGradients:
    if not results.output.shape[2]:
        results = _forward(ranges, problem)
    return dense_backward.gradients(problem, d_output, d_lse, results, ranges, problem.indices_or_ranges)
