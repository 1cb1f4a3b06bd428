"""Sparse latent attention in both forms: expanded and masked for short documents, and absorbed for the other queries.

It needs sparse `Kernels` that set `keeps_output`.
"""

from torch import Tensor

from ..backend import accumulation_dtype
from ..problems import ForwardResults, Passes, PassesFor
from ..ranges import KeyBlock
from ..short_documents import Costs, Run, gathered_cost, masked_cost, runs
from . import absorbed, expanded
from .problem import LatentGradients, LatentProblem


def forward(kernels: Passes, masked: PassesFor, problem: LatentProblem, output: Tensor, saved: ForwardResults) -> None:
    """Fill `output` `[S, N, V]` and `saved`, with the cheaper form for each run of queries."""
    for run in _runs(problem) or [Run(slice(None))]:
        piece, own = _piece(problem, run), saved.of_queries(run.rows)
        if run.ranges is None:
            absorbed.forward(kernels, piece, output[run.rows], own)
        else:
            own = _as_expanded(own, output.shape[2])
            expanded.forward(masked(run.ranges), piece, own.output, own, _whole(piece))
            output[run.rows] = own.output


def backward(
    kernels: Passes,
    masked: PassesFor,
    problem: LatentProblem,
    d_output: Tensor,
    d_lse: Tensor | None,
    saved: ForwardResults,
) -> LatentGradients:
    """Return the gradients, with the same form for each run of queries as in `forward`."""
    if not (all_runs := _runs(problem)):
        return absorbed.backward(kernels, problem, d_output, d_lse, saved)
    d_query, d_query_rope = (tensor.new_empty(tensor.shape) for tensor in (problem.query, problem.query_rope))
    summed = (problem.latent, problem.key_rope, problem.key_expansion, problem.value_expansion)
    sums: list[Tensor] = []
    # The run with the most keys goes first, so that its scratch space is free again before the sums are allocated.
    for run in sorted(all_runs, key=lambda run: run.keys.start - run.keys.stop):
        piece, rows = _piece(problem, run), run.rows
        given = (piece, d_output[rows], None if d_lse is None else d_lse[rows])
        own = saved.of_queries(rows)
        if run.ranges is None:
            others = list(absorbed.backward(kernels, *given, own, (d_query[rows], d_query_rope[rows]))[2:])
        else:
            d_query[rows], d_query_rope[rows], *others = expanded.backward(
                masked(run.ranges), *given, _as_expanded(own, d_output.shape[2]), _whole(piece)
            )
        sums = sums or [tensor.new_zeros(tensor.shape, dtype=accumulation_dtype(tensor)) for tensor in summed]
        for acc in (sums[0][run.keys], sums[1][run.keys], *sums[2:]):
            acc += others.pop(0)
    return problem.downcast(d_query, d_query_rope, *sums)


def costs(heads: int, rank: int, rope: int, key: int, value: int) -> Costs:
    """Return the costs of both forms, given the latent's width `rank` and the widths of one head.

    Both forms apply each expansion about four times.
    """
    pairs = gathered_cost(heads, 1, rank + rope, rank), masked_cost(heads, key + rope, value, keeps_output=True)
    return Costs(*pairs, 4 * heads * rank * (key + value), 4 * heads * (rank + rope) * (key + rope + value))


def can_expand(rank: int, key: int, value: int) -> bool:
    """Return whether the masked kernels can run these widths.

    The backend has agreed only to keys as wide as the latent. An expanded output and its residual must also fit in the
    place of an absorbed output.
    """
    return 0 < key <= rank and 2 * value <= rank


def _as_expanded(saved: ForwardResults, value: int) -> ForwardResults:
    """View the buffer of an absorbed output as an expanded output and its residual."""
    residual = saved.output[..., value : 2 * value] if saved.output.itemsize == 2 else saved.residual
    return saved._replace(output=saved.output[..., :value], residual=residual)


def _runs(problem: LatentProblem) -> list[Run]:
    (rank, heads, key), value = problem.key_expansion.shape, problem.value_expansion.shape[2]
    if problem.ranges is None or not can_expand(rank, key, value):
        return []
    topk, rope = problem.indices_or_ranges.shape[1], problem.key_rope.shape[2]
    return runs(problem.ranges, topk, costs(heads, rank, rope, key, value))


def _piece(problem: LatentProblem, run: Run) -> LatentProblem:
    return problem._replace(
        query=problem.query[run.rows],
        query_rope=problem.query_rope[run.rows],
        latent=problem.latent[run.keys],
        key_rope=problem.key_rope[run.keys],
        indices_or_ranges=run.own_indices(problem.indices_or_ranges),
        ranges=None,
    )


def _whole(piece: LatentProblem) -> KeyBlock:
    return KeyBlock(slice(0, len(piece.latent)), slice(0, len(piece.query)), piece.indices_or_ranges)
