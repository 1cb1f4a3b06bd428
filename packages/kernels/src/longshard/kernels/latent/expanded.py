"""The expanded form, for some of the heads and a block of the keys at a time.

Given the whole softmax's statistics, each block's part of a gradient or a loss is independent. Forward has to merge
the blocks, so an accelerator takes as few heads at a time as keep it busy, and as many keys as then fit.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..backend import exp_, wide_dtype
from ..cpu_products import matmul_dtype
from ..custom_ops.attention import Attended, Passes, Problem
from ..custom_ops.losses import LossProblem, Results, sum_over_blocks
from ..ranges import KeyBlock, key_blocks
from .problem import Gradients, Kernels, LatentProblem

_CPU_VALUES, _ACCELERATOR_VALUES = 2**22, 2**28
"""The most values in one piece of expanded keys."""
_BUSY_ROWS = 2**16
"""The queries times heads that fill an accelerator a few times over."""


def forward(
    kernels: Kernels | Passes, problem: LatentProblem, output: Tensor, kept: Attended, block: KeyBlock | None = None
) -> None:
    """With `block` the keys are not cut, and `kernels` get its `ranges` as their keys, which may be indices."""
    (groups, blocks), (inputs, matrix) = _cut(problem, block), _factors(problem)
    kept = kept._replace(output=output, target=kept.target.zero_())
    for heads in groups:
        own = _of_heads(kept, heads)
        parts = ((each.rows, kernels.forward(_piece(problem, inputs, matrix, heads, each))) for each in blocks)
        if len(blocks) > 1 or not blocks or blocks[0].rows != slice(0, len(output)):
            merge(parts, own)
            continue
        _, part = next(parts)
        for whole, tensor in zip(own[:4], part, strict=False):
            if whole.numel():
                whole.copy_(tensor)
        kept.target.add_(part.target, alpha=own.row_max.shape[1] / output.shape[1])
        del part, tensor  # before the next piece's are allocated


def backward(
    kernels: Kernels | Passes,
    problem: LatentProblem,
    d_output: Tensor,
    d_lse: Tensor | None,
    kept: Attended,
    block: KeyBlock | None = None,
) -> Gradients:
    (groups, blocks), (inputs, matrix), wide = _cut(problem, block), _factors(problem), wide_dtype(d_output)
    d_query, d_query_rope = (t.new_zeros(t.shape, dtype=wide if len(blocks) > 1 else None) for t in problem[:2])
    d_inputs, d_matrix = (tensor.new_zeros(tensor.shape, dtype=wide) for tensor in (inputs, matrix))
    for heads in groups:
        for each in blocks:
            piece, own = _piece(problem, inputs, matrix, heads, each), (each.rows, heads)
            incoming = d_output[own], None if d_lse is None else d_lse[own]
            *d_queries, d_table = kernels.backward(piece, *incoming, _of_heads(kept, heads).of_queries(each.rows))
            d_query[own].add_(d_queries[0])
            d_query_rope[own].add_(d_queries[1])
            d_table = d_table.flatten(1).to(matrix.dtype)
            d_inputs[each.keys].add_(d_table @ matrix[:, heads].flatten(1).T)
            d_matrix[:, heads].flatten(1).add_(inputs[each.keys].T @ d_table)
            del piece, d_queries, d_table  # before the next piece's are allocated
    rank, _, key = problem.key_expansion.shape
    d_keys = (part.clone() for part in d_inputs[:, None].tensor_split([rank], 2))
    d_key, _, d_value = d_matrix[:rank].tensor_split([key, key + problem.key_rope.shape[2]], 2)
    return problem.rounded(d_query, d_query_rope, *d_keys, d_key.clone(), d_value.clone())


def loss(kernels: Kernels, problem: LossProblem) -> Results:
    assert problem.expansion is not None and problem.ranges is not None  # noqa: PT018
    matrix = _matrix(problem.expansion, problem.query_rope.shape[2], problem.expansion[..., :0])

    def of_block(piece: LossProblem) -> Results:
        table = torch.tensordot(piece.table[:, 0].to(matrix.dtype), matrix, 1).to(piece.table.dtype)
        return kernels.loss(piece._replace(table=table))

    return sum_over_blocks(problem, _blocks(problem.ranges, matrix[0].numel(), on_cpu=matrix.is_cpu), of_block)


def heads_a_piece(heads: int, queries: int, keys: int, width: int, *, on_cpu: bool) -> int:
    """`width` counts the values of one head's key, rope key and value. With no `queries`, all keys must fit."""
    if on_cpu and queries:
        return heads
    fitting, busy = values_a_piece(on_cpu) // max(1, keys * width), -(-_BUSY_ROWS // queries) if queries else 1
    return min(heads, max(fitting, busy))


def values_a_piece(on_cpu: bool) -> int:
    """The most values in one piece of expanded keys."""
    return _CPU_VALUES if on_cpu else _ACCELERATOR_VALUES


def _cut(problem: LatentProblem, block: KeyBlock | None) -> tuple[list[slice], list[KeyBlock]]:
    """The groups of heads, and the blocks of keys."""
    (queries, heads, key), on_cpu = problem.query.shape, problem.query.is_cpu
    width = key + problem.key_rope.shape[2] + problem.value_expansion.shape[2]
    step = heads_a_piece(heads, 0 if block else queries, len(problem.latent), width, on_cpu=on_cpu)
    groups = [slice(first, first + step) for first in range(0, heads, step)]
    return groups, [block] if block else list(_blocks(problem.keys, step * width, on_cpu=on_cpu))


def _blocks(ranges: Tensor, values_a_key: int, *, on_cpu: bool) -> Iterator[KeyBlock]:
    return key_blocks(ranges, max(256, values_a_piece(on_cpu) // values_a_key // 256 * 256))


def _factors(problem: LatentProblem) -> tuple[Tensor, Tensor]:
    """The latent beside the rope key `[T, C + R]`, and the matrix that makes a table of them."""
    matrix = _matrix(problem.key_expansion, problem.key_rope.shape[2], problem.value_expansion)
    return torch.cat([problem.latent, problem.key_rope], 2)[:, 0].to(matrix.dtype), matrix


def _matrix(key_expansion: Tensor, rope: int, value_expansion: Tensor) -> Tensor:
    """`[C + R, N, D + R + V]`. It also hands the rope key to every head, which spares a copy of the table."""
    (rank, heads, key), dtype = key_expansion.shape, matmul_dtype(key_expansion)
    matrix = key_expansion.new_zeros(rank + rope, heads, key + rope + value_expansion.shape[2], dtype=dtype)
    matrix[:rank, :, :key], matrix[:rank, :, key + rope :] = key_expansion, value_expansion
    matrix[rank:, :, key : key + rope].diagonal(0, 0, 2).fill_(1)
    return matrix


def _piece(problem: LatentProblem, inputs: Tensor, matrix: Tensor, heads: slice, block: KeyBlock) -> Problem:
    query, query_rope, own = problem.query[block.rows, heads], problem.query_rope[block.rows, heads], matrix[:, heads]
    table = (inputs[block.keys] @ own.flatten(1)).to(query.dtype).unflatten(1, own.shape[1:])
    values = slice(query.shape[2] + query_rope.shape[2], table.shape[2])
    return Problem(query, query_rope, table, values, block.ranges, problem.scale, problem.with_target)


def _of_heads(results: Attended, heads: slice) -> Attended:
    output, row_max, row_sum, residual = (tensor[:, heads] for tensor in results[:4])
    return Attended(output, row_max, row_sum, residual, results.target)


def merge(parts: Iterable[tuple[slice | Tensor, Attended]], results: Attended) -> None:
    """Join the softmaxes over several blocks of keys, each for some of the queries."""
    # Finite, because -inf minus -inf is NaN for a query that has seen no key yet.
    lowest, acc = torch.finfo(results.row_max.dtype).min, torch.zeros_like(results.output, dtype=results.row_max.dtype)
    row_max, row_sum = results.row_max.fill_(lowest), results.row_sum.zero_()
    for rows, part in parts:
        both = torch.maximum(row_max[rows], part.row_max.masked_fill_(part.row_sum == 0, lowest))
        rescale, weight = exp_(row_max[rows] - both), exp_(part.row_max.sub_(both)).mul_(part.row_sum)
        acc[rows] = acc[rows].mul_(rescale[..., None]).addcmul_(part.exact(slice(None)), weight[..., None])
        row_max[rows], row_sum[rows] = both, weight.addcmul_(row_sum[rows], rescale)
    results.store(slice(None), acc.div_(row_sum.clamp_min(1)[..., None]))
    row_max.masked_fill_(row_sum == 0, 0)
