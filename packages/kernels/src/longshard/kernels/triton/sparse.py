"""Sparse attention, forward and backward, and the probabilities that the indexer imitates."""

from typing import TypeVar

import torch
import triton
from torch import Tensor

from ..backend import SPARSE_WEIGHTS
from ..custom_ops.attention import Attended, Problem, Triple
from ..custom_ops.losses import LossProblem
from . import sparse_kernels as kernels
from .accumulator import Accumulator, norms
from .launching import Budget, Launch, blocks_of, padded
from .slots import Slots

AnyProblem = TypeVar("AnyProblem", Problem, LossProblem)

_CACHED_BYTES = 2**24
"""How much of the keys' gradient the atomics can count on finding in the L2 cache."""
_LEAST_SPAN = 256


def forward(problem: Problem) -> Attended:
    if problem.with_target:
        raise NotImplementedError("The triton backend returns no target.")
    problem, results = _contiguous(problem), problem.blank_results(sparse=True)
    _forward(problem, Slots.of_indices(problem.keys), results)
    return results


def backward(problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: Attended) -> Triple:
    if d_lse is not None:
        raise NotImplementedError("The triton backend has no gradient of the log-sum-exp.")
    problem, d_output = _contiguous(problem), d_output.contiguous()
    query, query_rope, table, values, indices, scale, _ = problem
    d_query, d_query_rope = torch.empty_like(query), torch.empty_like(query_rope)

    def bound() -> Tensor:
        # A row's probabilities add up to 1, and its logits' gradients to twice the largest |d_output . value| at most.
        longest = torch.cat([norms(table[..., values]).flatten(), results.row_max.new_zeros(1)]).max()
        return (norms(d_output) * (1 + 2 * abs(scale) * longest * (norms(query) + norms(query_rope)))).sum()

    d_table, all_slots = Accumulator(table, bound), Slots.of_indices(indices)
    for rows, slots in all_slots.chunks(2 * query.shape[1] * all_slots.width, SPARSE_WEIGHTS):
        part, part_results = problem._replace(query=query[rows], query_rope=query_rope[rows]), results.of_queries(rows)
        if not results.output.shape[2]:
            part_results = part_results._replace(output=torch.empty_like(d_output[rows]))
        weights = query.new_empty(2, *part.query.shape[:2], slots.width)
        _query_gradient(part, slots, part_results, d_output[rows], weights, d_query[rows])
        of_values, of_keys = (weights[0], d_output[rows]), (weights[1], part.query)
        if values.start == 0:
            _key_gradient(slots, d_table, 0, of_keys, of_values)
        else:
            _key_gradient(slots, d_table, 0, of_keys)
            _key_gradient(slots, d_table, values.start, of_values)
        if query_rope.shape[2]:
            _rope_gradients(part, slots, weights[1], d_query_rope[rows], d_table)
        del weights, of_values, of_keys  # before the next chunk's are allocated
    return d_query, d_query_rope, d_table.result().to(table.dtype)


def target(problem: LossProblem, slots: Slots) -> Tensor:
    """`[queries, width]`: each slot's probability, averaged over the heads. Unused slots hold anything."""
    row_max, row_sum = (tensor.float().contiguous() for tensor in (problem.row_max, problem.row_sum))
    problem = _contiguous(problem)._replace(row_max=row_max, row_sum=row_sum)
    sums = _target_parts(problem, slots)
    return sums.sum((0, 2)) if len(sums) * sums.shape[2] > 1 else sums[0, :, 0]


class _ByHeads(Launch):
    """The launch of a kernel whose programs each own some heads of one query."""

    def __init__(
        self, kernel: triton.JITFunction, problem: Problem | LossProblem, budget: Budget, **sizes: int
    ) -> None:
        heads, (_, groups, row) = problem.query.shape[1], problem.table.shape
        group = min(padded(heads // groups), 128)
        super().__init__(kernel, budget._replace(outer=(16, group)), problem.query.device, GROUP=group, **sizes)
        self.parts = blocks_of(heads // groups, self.blocks.outer)
        self._shape = {"N": heads, "G": groups, "ROW": row, "HEADS": self.blocks.outer, "KEYS": self.blocks.inner}

    def over(self, slots: Slots, **arguments: object) -> None:
        self((len(slots.ranges) * self.parts, 1, self._shape["G"]), **self._shape, **slots._asdict(), **arguments)


def _forward(problem: Problem, slots: Slots, results: Attended, **again: Tensor) -> None:
    width, rope, value = problem.query.shape[2], problem.query_rope.shape[2], _value(problem)
    key = padded(width) + padded(rope)
    budget = Budget(key, key + padded(value["V"]) * bool(value["VALUE"]), padded(value["V"]))
    launch = _ByHeads(kernels.sparse_forward, problem, budget, D=width, R=rope, **value, AGAIN=bool(again))
    outputs = {"output": results.output, "row_maxes": results.row_max, "row_sums": results.row_sum}
    others = again or dict.fromkeys(["d_output", "probabilities", "deltas"])
    launch.over(slots, **_logit_inputs(problem), **outputs, **others, VP=padded(value["V"]))


def _query_gradient(
    problem: Problem, slots: Slots, results: Attended, d_output: Tensor, weights: Tensor, d_query: Tensor
) -> None:
    """Fill the output, `d_query`, and `weights` `[2, queries, N, width]`: the probabilities, then `d_logits`."""
    given = {"d_output": d_output, "probabilities": weights[0], "deltas": torch.empty_like(results.row_max)}
    _forward(problem, slots, results, **given)
    width, value = problem.query.shape[2], _value(problem)
    budget = Budget(padded(value["V"]), padded(width) + padded(value["V"]) * bool(value["VALUE"]), padded(width))
    launch = _ByHeads(kernels.sparse_query_gradient, problem, budget, D=width, **value)
    inputs = {"table": problem.table, "scale": problem.scale, "DP": padded(width), "VP": padded(value["V"])}
    launch.over(slots, **inputs, **given, d_logits=weights[1], d_query=d_query)


def _key_gradient(slots: Slots, d_table: Accumulator, start: int, *pairs: tuple[Tensor, Tensor]) -> None:
    """Add each pair's `weights^T @ vectors` to the table's gradient, from column `start` on."""
    (queries, heads, width), (keys, groups, row) = pairs[0][1].shape, d_table.sums.shape
    group = min(padded(heads // groups), 128)
    budget = Budget(len(pairs) * group, len(pairs) * group, 0, outer=(16, min(padded(width), 128)))
    launch = Launch(kernels.sparse_key_gradient, budget, slots.ranges.device, HEADS=group, W=width, BOTH=len(pairs) > 1)
    # Slots are in the keys' order. While all queries work on the same span of slots, their atomics meet in the cache.
    spans = max(1, min(keys * width * d_table.sums.itemsize // _CACHED_BYTES, slots.width // _LEAST_SPAN))
    span = blocks_of(slots.width, 128 * spans) * 128
    programs = queries * blocks_of(heads // groups, group) * blocks_of(width, launch.blocks.outer)
    launch(
        (programs, blocks_of(slots.width, span), groups),
        **dict(zip(["weights", "vectors", "other_weights", "other_vectors"], (*pairs[0], *pairs[-1]), strict=True)),
        **{**slots._asdict(), "span": span, "d_table": d_table.sums, "unit": d_table.unit},
        N=heads,
        G=groups,
        ROW=row,
        START=start,
        COLUMNS=launch.blocks.outer,
        KEYS=launch.blocks.inner,
    )


def _rope_gradients(
    problem: Problem, slots: Slots, d_logits: Tensor, d_query_rope: Tensor, d_table: Accumulator
) -> None:
    rope, size = problem.query_rope.shape[2], padded(problem.query_rope.shape[2])
    launch = _ByHeads(kernels.sparse_rope_gradients, problem, Budget(size, size, size, size), R=rope)
    inputs = {"query_rope": problem.query_rope, "table": problem.table, "D": problem.query.shape[2], "RP": padded(rope)}
    launch.over(slots, **inputs, d_logits=d_logits, d_query_rope=d_query_rope, d_table=d_table.sums, unit=d_table.unit)


def _target_parts(problem: LossProblem, slots: Slots) -> Tensor:
    """`[G, queries, parts, width]`: the shares of the target from each key head, and each block of its heads."""
    (queries, _, width), rope = problem.query.shape, problem.query_rope.shape[2]
    key = padded(width) + padded(rope)
    launch = _ByHeads(kernels.sparse_target, problem, Budget(key, key, 0), D=width, R=rope)
    sums = problem.row_max.new_empty(problem.table.shape[1], queries, launch.parts, slots.width)
    launch.over(slots, **_logit_inputs(problem), row_maxes=problem.row_max, row_sums=problem.row_sum, sums=sums)
    return sums


def _contiguous(problem: AnyProblem) -> AnyProblem:
    query, query_rope, table = (tensor.contiguous() for tensor in (problem.query, problem.query_rope, problem.table))
    return problem._replace(query=query, query_rope=query_rope, table=table)


def _logit_inputs(problem: Problem | LossProblem) -> dict[str, object]:
    widths = {"DP": padded(problem.query.shape[2]), "RP": padded(problem.query_rope.shape[2])}
    return {name: getattr(problem, name) for name in ("query", "query_rope", "table", "scale")} | widths


def _value(problem: Problem) -> dict[str, int]:
    return {"VALUE": problem.values.start, "V": problem.values.stop - problem.values.start}
