"""The expanded form of dense attention. Given the whole softmax's statistics, each block's part is independent."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..backend import exp_, wide_dtype
from ..custom_ops.attention import Attended, Problem
from ..custom_ops.losses import LossProblem, Results
from ..ranges import KeyBlock, key_blocks
from .problem import Gradients, Kernels, LatentProblem

_CPU_VALUES, _ACCELERATOR_VALUES = 2**22, 2**27
"""In one block of expanded keys."""


def forward(kernels: Kernels, problem: LatentProblem, output: Tensor, kept: Attended) -> None:
    # Finite, because -inf minus -inf is NaN for a query that has seen no key yet.
    lowest, acc = torch.finfo(kept.row_max.dtype).min, torch.zeros_like(output, dtype=kept.row_max.dtype)
    row_max, row_sum = kept.row_max.fill_(lowest), kept.row_sum.zero_()
    for block, piece in _pieces(problem):
        rows, part = block.rows, kernels.forward(piece)
        both = torch.maximum(row_max[rows], part.row_max.masked_fill_(part.row_sum == 0, lowest))
        rescale, weight = exp_(row_max[rows] - both), exp_(part.row_max.sub_(both)).mul_(part.row_sum)
        acc[rows].mul_(rescale[..., None]).addcmul_(part.exact(slice(None)), weight[..., None])
        row_max[rows], row_sum[rows] = both, weight.addcmul_(row_sum[rows], rescale)
    kept._replace(output=output).store(slice(None), acc.div_(row_sum.clamp_min(1)[..., None]))
    row_max.masked_fill_(row_sum == 0, 0)


def backward(
    kernels: Kernels, problem: LatentProblem, d_output: Tensor, d_lse: Tensor | None, kept: Attended
) -> Gradients:
    sums = [torch.zeros(t.shape, dtype=wide_dtype(t), device=t.device) for t in problem[:6]]
    d_query, d_query_rope, d_latent, d_key_rope, *d_expansions = sums
    for block, piece in _pieces(problem):
        rows = block.rows
        d_part_lse = None if d_lse is None else d_lse[rows]
        *d_queries, d_table = kernels.backward(piece, d_output[rows], d_part_lse, kept.of_queries(rows))
        d_query[rows] += d_queries[0]
        d_query_rope[rows] += d_queries[1]
        d_key, d_rope, d_value = d_table.tensor_split([problem.query.shape[2], piece.values.start], 2)
        d_key_rope[block.keys, 0] = d_rope.sum(1, dtype=d_key_rope.dtype)
        for expansion, d_expansion, d_heads in zip(problem[4:6], d_expansions, (d_key, d_value), strict=True):
            d_heads = d_heads.flatten(1)
            d_latent[block.keys, 0] += d_heads @ expansion.flatten(1).T
            d_expansion.flatten(1).add_(problem.latent[block.keys, 0].T @ d_heads)
    return problem.rounded(*sums)


def loss(kernels: Kernels, problem: LossProblem) -> Results:
    assert problem.expansion is not None and problem.ranges is not None  # noqa: PT018
    loss_sum, d_query, d_key, d_weights = problem.blank_results()
    latent, key_rope = problem.table.tensor_split([len(problem.expansion)], 2)
    for block, table in _tables(problem.ranges, latent, key_rope, problem.expansion, problem.expansion[..., :0]):
        piece = problem.of_queries(block.rows)._replace(
            table=table, index_key=problem.index_key[block.keys], ranges=block.ranges
        )
        part, d_part, d_key[block.keys], d_part_weights = kernels.loss(piece)
        loss_sum += part
        d_query[block.rows] += d_part
        d_weights[block.rows] += d_part_weights
    return loss_sum, d_query, d_key, d_weights


def _pieces(problem: LatentProblem) -> Iterator[tuple[KeyBlock, Problem]]:
    query, query_rope, latent, key_rope, key_expansion, value_expansion, ranges, scale, _ = problem
    for block, table in _tables(ranges, latent, key_rope, key_expansion, value_expansion):
        values = slice(query.shape[2] + query_rope.shape[2], table.shape[2])
        yield block, Problem(query[block.rows], query_rope[block.rows], table, values, block.ranges, scale)


def _tables(
    ranges: Tensor, latent: Tensor, key_rope: Tensor, key_expansion: Tensor, value_expansion: Tensor
) -> Iterator[tuple[KeyBlock, Tensor]]:
    """Each block that a query sees, as `[keys, N, D + R + V]`."""
    _, heads, key = key_expansion.shape
    width = key + key_rope.shape[2] + value_expansion.shape[2]
    matrix = torch.cat([key_expansion, value_expansion], 2)
    step = max(256, (_CPU_VALUES if latent.is_cpu else _ACCELERATOR_VALUES) // (heads * width) // 256 * 256)
    for block in key_blocks(ranges, step):
        keys, values = torch.tensordot(latent[block.keys, 0], matrix, 1).tensor_split([key], 2)
        yield block, torch.cat([keys, key_rope[block.keys].expand(-1, heads, -1), values], 2)
