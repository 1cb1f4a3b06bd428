"""Launch dense attention's forward, and the kernels that compute the indexer's target."""

import torch
from torch import Tensor

from ..backend import SCORE_SCRATCH
from ..problems import ForwardResults, LossProblem, Problem
from ..ranges import TILE
from . import dense_kernels as kernels
from . import launching
from .dense_operands import Operands, mask_arguments, result_arguments
from .launching import Budget, Launch, blocks_of, padded, shrinking_blocks
from .slots import Slots, device_ranges


def forward(problem: Problem) -> ForwardResults:
    """Compute `softmax(logits) @ value` and the softmax's statistics."""
    return attend(problem, problem.allocate_results(sparse=False), problem.indices_or_ranges, None)


@shrinking_blocks
def attend(problem: Problem, results: ForwardResults, ranges: Tensor, indices: Tensor | None) -> ForwardResults:
    """Fill `results`. If `indices` are given, the keys in range that they do not name are masked."""
    if not len(problem.query) or not len(problem.kv):
        return ForwardResults(*(tensor.zero_() for tensor in results))
    operands, device = Operands(problem), problem.query.device
    (queries, heads, value), key = results.output.shape, operands.padded_key
    budget = Budget(key, key + padded(value), padded(value))
    launch = Launch(kernels.dense_forward, budget, device, **operands.widths, V=value, MASKED=indices is not None)
    launch(
        (blocks_of(queries, launch.blocks.outer), heads),
        **operands.arguments(*launch.blocks[:2]),
        **mask_arguments(indices, len(problem.kv), by_key=False),
        **result_arguments(results),
        ranges=device_ranges(ranges, device),
        heads=heads,
        VP=padded(value),
    )
    if problem.with_target:
        _fill_target(problem, Slots.of_ranges(ranges, device), results)
    return results


def target(problem: LossProblem, slots: Slots) -> Tensor:
    """Return `[queries, width]`: each slot's probability, averaged over the heads. Unused slots hold anything."""
    return _target(Operands(problem), slots, problem.row_max, problem.row_sum, problem.head_weights)


def _fill_target(problem: Problem, all_slots: Slots, results: ForwardResults) -> None:
    """Compute the target of all keys in range, which needs no mask, and gather that of the selected keys."""
    for rows, slots in all_slots.chunks(all_slots.width, SCORE_SCRATCH):
        operands = Operands(problem._replace(query=problem.query[rows], query_rope=problem.query_rope[rows]))
        in_range = _target(operands, slots, results.row_max[rows], results.row_sum[rows])
        columns = (problem.indices_or_ranges[rows] - slots.ranges[:, :1]).clamp_min_(0).long()
        torch.gather(in_range, 1, columns, out=results.target[rows])
    results.target.masked_fill_(problem.indices_or_ranges < 0, 0)


def _target(
    operands: Operands, slots: Slots, row_max: Tensor, row_sum: Tensor, head_weights: Tensor | None = None
) -> Tensor:
    (queries, heads), result = row_max.shape, row_max.new_empty(len(row_max), slots.width, dtype=torch.float32)
    # The queries are read again in each step too, so they count once for every stage.
    budget = Budget(3 * operands.padded_key, operands.padded_key, 64)
    launch = Launch(kernels.dense_target, budget, result.device, **operands.widths)
    tiles = blocks_of(queries, launch.blocks.outer)
    grid = (min(tiles, 8), min(blocks_of(slots.width, launch.blocks.inner), 2**15), blocks_of(tiles, 8))
    shifts = result.new_empty(heads, grid[0] * grid[2] * TILE)
    given = {"queries": queries, "heads": heads, "shifts": shifts, "stride": shifts.shape[1]}
    stats = {"row_maxes": row_max, "row_sums": row_sum, "head_weights": head_weights}
    inputs = {name: None if tensor is None else tensor.float().contiguous() for name, tensor in stats.items()}
    launching.run(
        "target_shifts", kernels.target_shifts, (blocks_of(queries, TILE), heads), {**inputs, **given, "QUERIES": TILE}
    )
    given |= {name: each for name, each in operands.arguments(*launch.blocks[:2]).items() if name != "value"}
    launch(grid, **given, ranges=slots.ranges, target=result, width=slots.width)
    return result
