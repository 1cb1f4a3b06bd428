"""Launch sparse attention's forward and backward, and the kernel that computes the indexer's target."""

from typing import TypeVar

import torch
import triton
from torch import Tensor

from ..backend import SPARSE_SCRATCH
from ..problems import AttentionGradients, ForwardResults, LossProblem, Problem
from . import launching, sparse_sums
from . import sparse_kernels as kernels
from .launching import Budget, Launch, blocks_of, padded, shrinking_blocks
from .slots import Selection, Slots, query_chunks

AnyProblem = TypeVar("AnyProblem", Problem, LossProblem)

_MAX_HEADS = 128
"""The most heads that one program takes."""
_GATHERED_PER_REGISTER = 3
"""A gather's addresses and masks take about one register for so many values."""


@shrinking_blocks
def forward(problem: Problem) -> ForwardResults:
    """Compute `softmax(logits) @ value` and the softmax's statistics, and the target if that is wanted."""
    problem, results = _contiguous(problem), problem.allocate_results(sparse=True)
    selection, (queries, heads, _) = Selection.of(problem.indices_or_ranges), problem.query.shape
    if not problem.with_target:
        _forward(problem, selection, results)
        return results
    for rows in query_chunks(queries, 2 * heads * selection.width, SPARSE_SCRATCH):
        _forward(_of_queries(problem, rows), selection.of_queries(rows), results.of_queries(rows))
    return results


@shrinking_blocks
def backward(problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: ForwardResults) -> AttentionGradients:
    """Compute the gradients, one chunk of queries at a time. The output is neither read nor written."""
    problem, d_output, whole = _contiguous(problem), d_output.contiguous(), Selection.of(problem.indices_or_ranges)
    (queries, heads, _), (keys, groups, row) = problem.query.shape, problem.kv.shape
    d_query, d_query_rope = torch.empty_like(problem.query), torch.empty_like(problem.query_rope)
    sums = problem.kv.new_zeros(keys, blocks_of(heads // groups, _MAX_HEADS), groups, row, dtype=torch.float32)
    # The probabilities and `d_logits` are held throughout. `d_probabilities` is freed before the keys' rows are made.
    values_per_slot = 2 * heads + max(heads, sums.shape[1:].numel())
    for rows in query_chunks(queries, values_per_slot * whole.width, SPARSE_SCRATCH):
        part, selection = _of_queries(problem, rows), whole.of_queries(rows)
        probabilities = _probabilities(part, selection, results.of_queries(rows))
        incoming = d_output[rows], None if d_lse is None else d_lse[rows]
        d_logits = _query_gradient(part, selection, probabilities, *incoming, d_query[rows], d_query_rope[rows])
        _add_kv_gradient(part, selection, probabilities, d_logits, d_output[rows], sums)
        del probabilities, d_logits  # before the next chunk's are allocated
    return d_query, d_query_rope, (sums[:, 0] if sums.shape[1] == 1 else sums.sum(1)).to(problem.kv.dtype)


def target(problem: LossProblem, slots: Slots) -> Tensor:
    """Return `[queries, width]`: each slot's probability, averaged over the heads. Unused slots hold anything."""
    assert slots.indices is not None
    (queries, _, width), rope = problem.query.shape, problem.query_rope.shape[2]
    key = padded(width) + padded(rope)
    launch = _ByHeads(kernels.sparse_target, problem, Budget(key, key, 0), D=width, R=rope)
    # Each key head, and each block of its heads, writes a partial sum.
    sums = problem.query.new_empty(problem.kv.shape[1], queries, launch.parts, slots.width, dtype=torch.float32)
    heads = {"row_maxes": problem.row_max, "row_sums": problem.row_sum, "head_weights": problem.head_weights}
    launch.over(
        Selection(slots.ranges, slots.indices, slots.width),
        **_logit_inputs(_contiguous(problem)),
        **{name: None if tensor is None else tensor.float().contiguous() for name, tensor in heads.items()},
        sums=sums,
    )
    return sums.sum((0, 2)) if len(sums) * launch.parts > 1 else sums[0, :, 0]


class _ByHeads(Launch):
    """The launch of a kernel whose programs each own some heads of one query."""

    def __init__(
        self, kernel: triton.JITFunction, problem: Problem | LossProblem, budget: Budget, **sizes: int
    ) -> None:
        heads, (_, groups, row) = problem.query.shape[1], problem.kv.shape
        group = min(padded(heads // groups), _MAX_HEADS)
        super().__init__(kernel, budget._replace(outer=(16, group)), problem.query.device, GROUP=group, **sizes)
        self.parts = blocks_of(heads // groups, self.blocks.outer)
        self._shape = {"N": heads, "G": groups, "ROW": row, "HEADS": self.blocks.outer, "KEYS": self.blocks.inner}

    def over(self, selection: Selection, **arguments: object) -> None:
        grid = (len(selection.indices) * self.parts, 1, self._shape["G"])
        self(grid, **self._shape, **selection._asdict(), **arguments)


def _forward(problem: Problem, selection: Selection, results: ForwardResults) -> None:
    (queries, heads, width), rope, value = problem.query.shape, problem.query_rope.shape[2], _value(problem)
    key, value_width = padded(width) + padded(rope), padded(value["V"])
    budget = Budget(key, key + value_width * bool(value["VALUE"]), value_width, key // _GATHERED_PER_REGISTER)
    # The blocks must not depend on `with_target`. A recomputed layer asks for none, and needs the same last bits:
    # others could send a token to other experts.
    launch = _ByHeads(kernels.sparse_forward, problem, budget, D=width, R=rope, **value)
    stats = {"row_maxes": results.row_max, "row_sums": results.row_sum}
    inputs = _logit_inputs(problem) | stats | {"output": results.output, "VP": value_width}
    if not problem.with_target:
        launch.over(selection, **inputs, probabilities=None, tile_maxes=None)
        return
    tiles = selection.width // launch.blocks.inner
    dtype = torch.float16 if problem.query.itemsize == 2 else problem.query.dtype  # fp16 is finer than bf16
    saved = {
        "probabilities": problem.query.new_empty(queries, heads, selection.width, dtype=dtype),
        "tile_maxes": results.row_max.new_empty(queries, heads, tiles),
    }
    launch.over(selection, **inputs, **saved)
    slots = {"extents": selection.extents, "width": selection.width, "topk": results.target.shape[1]}
    sizes = {"N": heads, "HEADS": min(padded(heads), 64), "KEYS": launch.blocks.inner}
    arguments = {**saved, **stats, **slots, **sizes, "target": results.target}
    launching.run("sum_heads", sparse_sums.sum_heads, [queries * tiles], arguments)


def _probabilities(problem: Problem, selection: Selection, results: ForwardResults) -> Tensor:
    (queries, heads, width), rope = problem.query.shape, problem.query_rope.shape[2]
    key, probabilities = padded(width) + padded(rope), problem.query.new_empty(queries, heads, selection.width)
    launch = _ByHeads(kernels.sparse_probabilities, problem, Budget(key, key, 0), D=width, R=rope)
    stats = {"row_maxes": results.row_max, "row_sums": results.row_sum}
    launch.over(selection, **_logit_inputs(problem), **stats, probabilities=probabilities)
    return probabilities


def _query_gradient(
    problem: Problem,
    selection: Selection,
    probabilities: Tensor,
    d_output: Tensor,
    d_lse: Tensor | None,
    d_query: Tensor,
    d_query_rope: Tensor,
) -> Tensor:
    """Fill `d_query` and `d_query_rope`, and return the logits' gradients."""
    d_probabilities, d_logits = torch.empty_like(probabilities), torch.empty_like(probabilities)
    deltas = d_query.new_empty(d_query.shape[:2], dtype=torch.float32)
    both = {
        "kv": problem.kv,
        "probabilities": probabilities,
        "d_probabilities": d_probabilities,
        "deltas": deltas,
    }
    value = padded(d_output.shape[2])
    launch = _ByHeads(kernels.sparse_probability_gradients, problem, Budget(value, value, 64), **_value(problem))
    launch.over(selection, **both, scale=problem.scale, d_output=d_output, d_lse=d_lse, VP=value)

    width, rope = d_query.shape[2], d_query_rope.shape[2]
    key = padded(width) + padded(rope)
    budget = Budget(64, key + 64, key, key // _GATHERED_PER_REGISTER)
    launch = _ByHeads(kernels.sparse_query_gradient, problem, budget, D=width, R=rope)
    outputs = {"d_logits": d_logits, "d_query": d_query, "d_query_rope": d_query_rope}
    launch.over(selection, **both, **outputs, DP=padded(width), RP=padded(rope))
    return d_logits


def _add_kv_gradient(
    problem: Problem, selection: Selection, probabilities: Tensor, d_logits: Tensor, d_output: Tensor, sums: Tensor
) -> None:
    """Write a row for each query and slot, and add each key's rows to `sums` `[T, parts, G, ROW]`, without atomics."""
    query, query_rope, start = problem.query, problem.query_rope, problem.value_columns.start
    rows = query.new_empty(len(query), selection.width, *sums.shape[1:])
    of_key, of_value = {"d_logits": d_logits, "query": query}, {"probabilities": probabilities, "d_output": d_output}
    if start == 0:
        _fill_rows(rows, 0, selection, **of_key, **of_value)
    else:
        _fill_rows(rows, 0, selection, **of_key)
        _fill_rows(rows, start, selection, **of_value)
    _fill_rows(rows, query.shape[2], selection, d_logits=d_logits, query=query_rope)
    add_rows(rows, selection.indices, sums)


def add_rows(rows: Tensor, keys: Tensor, sums: Tensor) -> None:
    """Add each row to `sums[key]`, in a fixed order. A row whose key is -1 is not read."""
    # Invert the indices: sort the rows by their keys, and find where each key's rows begin. Unused slots come first.
    keys, order = keys.flatten().sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(len(sums) + 1, dtype=keys.dtype, device=keys.device), out_int32=True)
    row = sums.shape[1:].numel()
    sizes = {"ROW": row, "COLUMNS": 64 if row % 128 else 128, "KEYS": 16, "STEP": 8}
    inputs = {"rows": rows, "order": order, "starts": starts, "sums": sums, "keys": len(sums)}
    programs = blocks_of(len(sums), sizes["KEYS"]) * blocks_of(row, sizes["COLUMNS"])
    launching.run("sum_rows", sparse_sums.sum_rows, [programs], inputs | sizes)


def _fill_rows(rows: Tensor, start: int, selection: Selection, **given: Tensor) -> None:
    """Write the columns from `start` on: the gradient of a key, of a value, or of both where they are one."""
    factors = dict.fromkeys(["d_logits", "query", "probabilities", "d_output"]) | given
    vectors = [given[name] for name in ("query", "d_output") if name in given]
    (queries, heads, width), (*_, parts, groups, row) = vectors[0].shape, rows.shape
    if not width:
        return
    group = min(padded(heads // groups), _MAX_HEADS)
    budget = Budget(len(vectors) * group, len(vectors) * group, 0, outer=(16, min(padded(width), 256)))
    sizes = {"HEADS": group, "W": width, "OF_KEY": "query" in given, "OF_VALUE": "d_output" in given}
    launch = Launch(kernels.sparse_key_gradient, budget, rows.device, **sizes)
    inputs = {**factors, "extents": selection.extents, "width": selection.width}
    columns, keys = launch.blocks[:2]
    grid = (queries * parts * blocks_of(width, columns), 1, groups)
    launch(grid, **inputs, rows=rows, N=heads, G=groups, ROW=row, START=start, COLUMNS=columns, KEYS=keys)


def _of_queries(problem: Problem, rows: slice) -> Problem:
    return problem._replace(query=problem.query[rows], query_rope=problem.query_rope[rows])


def _contiguous(problem: AnyProblem) -> AnyProblem:
    query, query_rope, kv = (tensor.contiguous() for tensor in (problem.query, problem.query_rope, problem.kv))
    return problem._replace(query=query, query_rope=query_rope, kv=kv)


def _logit_inputs(problem: Problem | LossProblem) -> dict[str, object]:
    widths = {"DP": padded(problem.query.shape[2]), "RP": padded(problem.query_rope.shape[2])}
    return {name: getattr(problem, name) for name in ("query", "query_rope", "kv", "scale")} | widths


def _value(problem: Problem) -> dict[str, int]:
    return {"VALUE": problem.value_columns.start, "V": problem.value_columns.stop - problem.value_columns.start}
