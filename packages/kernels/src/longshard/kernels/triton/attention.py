"""Attention, forward and backward, and the heads' probabilities that the indexer imitates."""

import torch
from torch import Tensor

from ..custom_ops.attention import Problem, Triple
from ..custom_ops.losses import LossProblem
from . import attention_kernels as kernels
from .accumulator import Accumulator, norms
from .launching import Budget, Slots, launch, padded, plan


def forward(problem: Problem, *, sparse: bool) -> Triple:
    output, tops, totals = problem.blank_results()
    slots, (key, value, own_value) = _slots(problem, sparse), _widths(problem)
    chosen = plan(slots, *_heads(problem), Budget(key, key + own_value, value))
    results = {"output": output, "tops": tops, "totals": totals}
    launch(kernels.forward, chosen, slots, **_inputs(problem), **_value(problem), **results)
    return output, tops, totals


def backward(
    problem: Problem, d_output: Tensor, output: Tensor, tops: Tensor, totals: Tensor, *, sparse: bool
) -> Triple:
    query, query_rope, table, values, _, scale = problem
    d_query, d_query_rope = query.new_empty(query.shape), query_rope.new_empty(query_rope.shape)

    def bound() -> Tensor:
        # A row's probabilities add up to 1, and its logits' gradients to twice the largest |d_output . value| at most.
        # The output may have mixed longer values than this table's, if that is one block of the keys.
        longest = torch.cat([norms(table[..., values]).flatten(), norms(output).flatten(), tops.new_zeros(1)]).max()
        return (norms(d_output) * (1 + 2 * abs(scale) * longest * (norms(query) + norms(query_rope)))).sum()

    d_table, slots, (key, value, own_value) = Accumulator(table, bound), _slots(problem, sparse), _widths(problem)
    chosen = plan(slots, *_heads(problem), Budget(key + value, key + own_value, key, key + 2 * own_value))
    given = {"output": output, "tops": tops, "totals": totals, "d_output": d_output.contiguous()}
    results = {"d_query": d_query, "d_query_rope": d_query_rope, "d_table": d_table.sums, "unit": d_table.unit}
    launch(kernels.backward, chosen, slots, **_inputs(problem), **_value(problem), **given, **results)
    return d_query, d_query_rope, d_table.result().to(table.dtype)


def target(problem: LossProblem, slots: Slots, rows: slice, span: range, limit: int) -> Tensor:
    """`[queries, span]`: these queries' probabilities, averaged over heads, from partial sums of `limit` values."""
    part = problem._replace(query=problem.query[rows], query_rope=problem.query_rope[rows])
    key = padded(problem.query.shape[2]) + padded(problem.query_rope.shape[2])
    chosen, inputs = plan(slots, *_heads(problem), Budget(key, key, 0)), _inputs(part)
    inputs |= {"tops": problem.top[rows].float().contiguous(), "totals": problem.total[rows].float().contiguous()}
    step, pieces = max(chosen.blocks.keys, limit // (chosen.parts * len(part.query))), []
    for first in span[::step]:
        width = min(step, span.stop - first)
        sums = problem.top.new_zeros(chosen.parts, len(part.query), width, dtype=torch.float32)
        window = slots._replace(ranges=slots.ranges.clamp(first, first + width))
        launch(kernels.head_sums, chosen, window, **inputs, sums=sums, origin=first, span=width)
        pieces.append(sums.sum(0))
    return torch.cat(pieces, 1).div_(problem.query.shape[1])


def _slots(problem: Problem, sparse: bool) -> Slots:
    return Slots.of_indices(problem.keys) if sparse else Slots.of_ranges(problem.keys, problem.query.device)


def _heads(problem: Problem | LossProblem) -> tuple[int, int]:
    return problem.query.shape[1], problem.table.shape[1]


def _widths(problem: Problem) -> tuple[int, int, int]:
    """Padded: the key with its rope, the value, and the value if it is read on its own."""
    value = padded(problem.values.stop - problem.values.start)
    return (
        padded(problem.query.shape[2]) + padded(problem.query_rope.shape[2]),
        value,
        value * (problem.values.start > 0),
    )


def _inputs(problem: Problem | LossProblem) -> dict[str, Tensor | float]:
    # An absorbed query comes head by head, and a copy of it would be the layer's largest tensor.
    query = problem.query if problem.query.stride(2) == 1 else problem.query.contiguous()
    (_, groups, row), width, rope = problem.table.shape, query.shape[2], problem.query_rope.shape[2]
    widths = {
        "N": query.shape[1],
        "G": groups,
        "ROW": row,
        "D": width,
        "DP": padded(width),
        "R": rope,
        "RP": padded(rope),
    }
    return {
        "query": query,
        "token_stride": query.stride(0),
        "head_stride": query.stride(1),
        "query_rope": problem.query_rope.contiguous(),
        "table": problem.table.contiguous(),
        "scale": problem.scale,
        **widths,
    }


def _value(problem: Problem) -> dict[str, int]:
    width = problem.values.stop - problem.values.start
    return {"VALUE": problem.values.start, "V": width, "VP": padded(width)}
