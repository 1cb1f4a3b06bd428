"""Run sparse attention as dense attention under a mask, for the queries that see few enough keys.

A dense kernel shares each tile of keys among many queries, whereas a sparse one gathers the keys again for each query.
The host chooses between them from the key ranges, for runs of consecutive queries.
"""

from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import accumulation_dtype
from .problems import AttentionGradients, ForwardResults, Passes, PassesFor, Problem
from .ranges import TILE, tile_ranges

MAX_MASKED_QUERIES = 2**14
"""The most queries in a masked run. This bounds its mask, and its expanded keys."""
MIN_SAVING = 2**37
"""The multiply-adds that a masked run must save to make up for its launches. They take about half a millisecond."""
FORCE_MASK: ContextVar[bool | None] = ContextVar("FORCE_MASK", default=None)
"""If set, it decides whether to mask, whatever the ranges. The first-use check sets it to reach both kernels."""

_MATMUL_ROWS = 64
"""A sparse kernel's matmuls have a row for each head that shares a key. Fewer rows than this take just as long."""


class Costs(NamedTuple):
    """The multiply-adds of forward, backward and the loss's target together, over all heads."""

    gathered: float
    """The cost of a query and one selected key in the sparse kernels."""
    masked: float
    """The cost of a query and one key of its range in the masked kernels."""
    absorbing: float = 0
    """In latent attention, the cost of absorbing each query that takes the sparse kernels."""
    expanding: float = 0
    """In latent attention, the cost of expanding each key that takes the masked kernels."""


def gathered_cost(heads: int, key_heads: int, key: int, value: int) -> float:
    """Return `Costs.gathered` for a key and a value of these widths.

    Forward has one matmul of each width. Backward has three of the key's width and two of the value's.
    """
    return max(heads, _MATMUL_ROWS * key_heads) * (4 * key + 3 * value)


def masked_cost(heads: int, key: int, value: int, *, keeps_output: bool) -> float:
    """Return `Costs.masked` for a key and a value of these widths.

    Besides the matmuls of `gathered_cost`, the target recomputes the logits, and backward recomputes the output unless
    that was saved.
    """
    return heads * (5 * key + 3 * value + (0 if keeps_output else key + value))


class Run(NamedTuple):
    """Consecutive queries that take the same kernels, and the keys that they see."""

    rows: slice
    keys: slice = slice(None)
    ranges: Tensor | None = None
    """The key ranges of a masked run, counted from its first key. `None` if the run gathers its keys."""

    def own_indices(self, indices: Tensor) -> Tensor:
        """Return the run's rows of the indices, counted from its first key. Unused slots stay negative."""
        return indices[self.rows] - self.keys.start if self.keys.start else indices[self.rows]


def runs(ranges: Tensor, topk: int, costs: Costs) -> list[Run]:
    """Cut the queries into masked runs, and those between them. The list is empty if none is masked."""
    forced = FORCE_MASK.get()
    if forced is False or costs.masked >= costs.gathered or not ranges.is_cpu:
        return []
    found, done = [], 0
    for rows, keys, saving in _candidates(ranges, topk, costs, bool(forced)):
        saving += (rows.stop - rows.start) * costs.absorbing - (keys.stop - keys.start) * costs.expanding
        if keys.start < keys.stop and (forced or saving >= MIN_SAVING):
            if done < rows.start:
                found.append(_gathered(ranges, slice(done, rows.start)))
            found.append(Run(rows, keys, ranges[rows].clamp(keys.start, keys.stop) - keys.start))
            done = rows.stop
    if 0 < done < len(ranges):
        found.append(_gathered(ranges, slice(done, len(ranges))))
    return found


def _gathered(ranges: Tensor, rows: slice) -> Run:
    """Make a run for the sparse kernels, with only the keys that it sees, since backward's buffers grow with them."""
    return Run(rows, slice(*map(int, ranges[rows].aminmax())))


def _candidates(ranges: Tensor, topk: int, costs: Costs, forced: bool) -> list[tuple[slice, slice, float]]:
    """List the runs of tiles that are cheaper under a mask, each with its queries, its keys and its saving."""
    max_keys = MAX_MASKED_QUERIES + topk * costs.gathered / costs.masked
    found: list[tuple[slice, slice, float]] = []
    for tile, (first, last) in enumerate(tile_ranges(ranges)[:, :2].tolist()):
        rows, keys = slice(tile * TILE, min((tile + 1) * TILE, len(ranges))), slice(first, last)
        saving = (rows.stop - rows.start) * (min(last - first, topk) * costs.gathered - (last - first) * costs.masked)
        if saving < 0 and not forced:
            continue
        if found:
            old_rows, old_keys, old_saving = found[-1]
            both = slice(min(first, old_keys.start), max(last, old_keys.stop)) if first < last else old_keys
            fits = rows.stop - old_rows.start <= MAX_MASKED_QUERIES and both.stop - both.start <= max_keys
            if old_rows.stop == rows.start and fits:
                found.pop()
                rows, keys, saving = slice(old_rows.start, rows.stop), both, old_saving + saving
        found.append((rows, keys, saving))
    return found


def routed(gathering: Passes, masked: PassesFor) -> Passes:
    """Return passes that take the cheaper kernels for each run of queries, if the problem has key ranges."""
    return Passes(partial(_forward, gathering, masked), partial(_backward, gathering, masked))


def _forward(gathering: Passes, masked: PassesFor, problem: Problem) -> ForwardResults:
    if problem.ranges is None:
        return gathering.forward(problem)
    parts = [
        (gathering if run.ranges is None else masked(run.ranges)).forward(piece)
        for run, piece in _pieces(problem, problem.ranges)
    ]
    parts = [part._replace(residual=part.residual.new_empty(*part.row_max.shape, 0)) for part in parts]
    return parts[0] if len(parts) == 1 else ForwardResults(*map(torch.cat, zip(*parts, strict=True)))


def _backward(
    gathering: Passes,
    masked: PassesFor,
    problem: Problem,
    d_output: Tensor,
    d_lse: Tensor | None,
    results: ForwardResults,
) -> AttentionGradients:
    if problem.ranges is None:
        return gathering.backward(problem, d_output, d_lse, results)

    def gradients(run: Run, piece: Problem) -> AttentionGradients:
        passes = gathering if run.ranges is None else masked(run.ranges)
        d_run_lse = None if d_lse is None else d_lse[run.rows]
        return passes.backward(piece, d_output[run.rows], d_run_lse, results.of_queries(run.rows))

    pieces = _pieces(problem, problem.ranges)
    if len(pieces) == 1 and len(pieces[0][1].kv) == len(problem.kv):
        return gradients(*pieces[0])
    d_query, d_query_rope = (tensor.new_empty(tensor.shape) for tensor in (problem.query, problem.query_rope))
    d_kv = problem.kv.new_zeros(problem.kv.shape, dtype=accumulation_dtype(problem.kv))
    for run, piece in pieces:
        d_query[run.rows], d_query_rope[run.rows], d_piece = gradients(run, piece)
        d_kv[run.keys] += d_piece
    return d_query, d_query_rope, d_kv.to(problem.kv.dtype)


def _pieces(problem: Problem, ranges: Tensor) -> list[tuple[Run, Problem]]:
    query, query_rope, kv, value_columns, indices, *_ = problem
    heads, key, value = query.shape[1], query.shape[2] + query_rope.shape[2], value_columns.stop - value_columns.start
    costs = Costs(gathered_cost(heads, kv.shape[1], key, value), masked_cost(heads, key, value, keeps_output=False))
    pieces = []
    for run in runs(ranges, indices.shape[1], costs) or [Run(slice(None))]:
        tensors = (query[run.rows], query_rope[run.rows], kv[run.keys])
        pieces.append(
            (run, Problem(*tensors, value_columns, run.own_indices(indices), problem.scale, problem.with_target))
        )
    return pieces
