"""The expanded form, which makes the keys and values of some heads for one block of the latent at a time.

Given the whole softmax's statistics, each block's part of a gradient or a loss is independent. Forward has to merge the
blocks, so an accelerator takes the fewest heads that keep it busy, and as many keys as then fit.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..backend import accumulation_dtype, exp_
from ..cpu_matmuls import matmul_dtype
from ..problems import ForwardResults, Kernels, LossProblem, LossResults, Passes, Problem, sum_over_blocks
from ..ranges import KeyBlock, key_blocks
from .problem import LatentGradients, LatentProblem

_CPU_VALUES, _ACCELERATOR_VALUES = 2**22, 2**28
"""The most values in one piece of expanded keys."""
_BUSY_ROWS = 2**16
"""The number of queries times heads that fills an accelerator a few times over."""


def forward(
    kernels: Passes,
    problem: LatentProblem,
    output: Tensor,
    saved: ForwardResults,
    block: KeyBlock | None = None,
) -> None:
    """Fill `output` `[S, N, V]` and `saved`.

    With `block`, the keys are not cut, and the kernels get the block's `ranges`, which may then be indices.
    """
    (groups, blocks), (inputs, matrix) = _cut(problem, block), _factors(problem)
    saved = saved._replace(output=output, target=saved.target.zero_())
    for heads in groups:
        own = _of_heads(saved, heads)
        parts = ((each.rows, kernels.forward(_piece(problem, inputs, matrix, heads, each))) for each in blocks)
        if len(blocks) > 1 or not blocks or blocks[0].rows != slice(0, len(output)):
            merge(parts, own)
            continue
        _, part = next(parts)
        for whole, tensor in zip(own[:4], part, strict=False):
            if whole.numel():
                whole.copy_(tensor)
        saved.target.add_(part.target, alpha=own.row_max.shape[1] / output.shape[1])
        del part, tensor  # before the next piece's are allocated


def backward(
    kernels: Passes,
    problem: LatentProblem,
    d_output: Tensor,
    d_lse: Tensor | None,
    saved: ForwardResults,
    block: KeyBlock | None = None,
) -> LatentGradients:
    """Return the gradients, expanding each piece again. `block` is as in `forward`."""
    (groups, blocks), (inputs, matrix), acc_dtype = (
        _cut(problem, block),
        _factors(problem),
        accumulation_dtype(d_output),
    )
    d_query, d_query_rope = (t.new_zeros(t.shape, dtype=acc_dtype if len(blocks) > 1 else None) for t in problem[:2])
    d_inputs, d_matrix = (tensor.new_zeros(tensor.shape, dtype=acc_dtype) for tensor in (inputs, matrix))
    for heads in groups:
        for each in blocks:
            piece, own = _piece(problem, inputs, matrix, heads, each), (each.rows, heads)
            piece = piece._replace(is_block=len(blocks) > 1)
            incoming = d_output[own], None if d_lse is None else d_lse[own]
            *d_queries, d_kv = kernels.backward(piece, *incoming, _of_heads(saved, heads).of_queries(each.rows))
            d_query[own].add_(d_queries[0])
            d_query_rope[own].add_(d_queries[1])
            d_kv = d_kv.flatten(1).to(matrix.dtype)
            d_inputs[each.keys].add_(d_kv @ matrix[:, heads].flatten(1).T)
            d_matrix[:, heads].flatten(1).add_(inputs[each.keys].T @ d_kv)
            del piece, d_queries, d_kv  # before the next piece's are allocated
    rank, _, key = problem.key_expansion.shape
    d_keys = (part.clone() for part in d_inputs[:, None].tensor_split([rank], 2))
    d_key, _, d_value = d_matrix[:rank].tensor_split([key, key + problem.key_rope.shape[2]], 2)
    return problem.downcast(d_query, d_query_rope, *d_keys, d_key.clone(), d_value.clone())


def loss(kernels: Kernels, problem: LossProblem) -> LossResults:
    """Compute the dense indexer loss and its gradients, one block of expanded keys at a time."""
    assert problem.expansion is not None and problem.ranges is not None  # noqa: PT018
    matrix = _matrix(problem.expansion, problem.query_rope.shape[2], problem.expansion[..., :0])

    def of_block(piece: LossProblem) -> LossResults:
        kv = torch.tensordot(piece.kv[:, 0].to(matrix.dtype), matrix, 1).to(piece.kv.dtype)
        return kernels.loss(piece._replace(kv=kv))

    return sum_over_blocks(problem, _blocks(problem.ranges, matrix[0].numel(), on_cpu=matrix.is_cpu), of_block)


def heads_per_piece(heads: int, queries: int, keys: int, width: int, *, on_cpu: bool) -> int:
    """Return the number of heads in a piece.

    `width` counts the values of one head's key, rope key and value. If `queries` is 0, all keys must fit in one piece.
    """
    if on_cpu and queries:
        return heads
    fitting, busy = values_per_piece(on_cpu) // max(1, keys * width), -(-_BUSY_ROWS // queries) if queries else 1
    return min(heads, max(fitting, busy))


def values_per_piece(on_cpu: bool) -> int:
    """Return the largest number of values in one piece of expanded keys."""
    return _CPU_VALUES if on_cpu else _ACCELERATOR_VALUES


def _cut(problem: LatentProblem, block: KeyBlock | None) -> tuple[list[slice], list[KeyBlock]]:
    """Return the groups of heads, and the blocks of keys."""
    (queries, heads, key), on_cpu = problem.query.shape, problem.query.is_cpu
    width = key + problem.key_rope.shape[2] + problem.value_expansion.shape[2]
    step = heads_per_piece(heads, 0 if block else queries, len(problem.latent), width, on_cpu=on_cpu)
    groups = [slice(first, first + step) for first in range(0, heads, step)]
    return groups, [block] if block else list(_blocks(problem.indices_or_ranges, step * width, on_cpu=on_cpu))


def _blocks(ranges: Tensor, values_per_key: int, *, on_cpu: bool) -> Iterator[KeyBlock]:
    return key_blocks(ranges, max(256, values_per_piece(on_cpu) // values_per_key // 256 * 256))


def _factors(problem: LatentProblem) -> tuple[Tensor, Tensor]:
    """Return the latent beside the rope key, `[T, C + R]`, and the matrix that turns them into `kv`."""
    matrix = _matrix(problem.key_expansion, problem.key_rope.shape[2], problem.value_expansion)
    return torch.cat([problem.latent, problem.key_rope], 2)[:, 0].to(matrix.dtype), matrix


def _matrix(key_expansion: Tensor, rope: int, value_expansion: Tensor) -> Tensor:
    """Return `[C + R, N, D + R + V]`. An identity block hands the rope key to every head, which saves copying `kv`."""
    (rank, heads, key), dtype = key_expansion.shape, matmul_dtype(key_expansion)
    matrix = key_expansion.new_zeros(rank + rope, heads, key + rope + value_expansion.shape[2], dtype=dtype)
    matrix[:rank, :, :key], matrix[:rank, :, key + rope :] = key_expansion, value_expansion
    matrix[rank:, :, key : key + rope].diagonal(0, 0, 2).fill_(1)
    return matrix


def _piece(problem: LatentProblem, inputs: Tensor, matrix: Tensor, heads: slice, block: KeyBlock) -> Problem:
    query, query_rope, own = problem.query[block.rows, heads], problem.query_rope[block.rows, heads], matrix[:, heads]
    kv = (inputs[block.keys] @ own.flatten(1)).to(query.dtype).unflatten(1, own.shape[1:])
    value_columns = slice(query.shape[2] + query_rope.shape[2], kv.shape[2])
    return Problem(query, query_rope, kv, value_columns, block.ranges, problem.scale, problem.with_target)


def _of_heads(results: ForwardResults, heads: slice) -> ForwardResults:
    output, row_max, row_sum, residual = (tensor[:, heads] for tensor in results[:4])
    return ForwardResults(output, row_max, row_sum, residual, results.target)


def merge(parts: Iterable[tuple[slice | Tensor, ForwardResults]], results: ForwardResults) -> None:
    """Merge the results of several blocks of keys into `results` with an online softmax.

    Each part comes with the queries that it covers.
    """
    # The maximum starts finite, because -inf minus -inf is NaN for a query that has seen no key yet.
    lowest, acc = torch.finfo(results.row_max.dtype).min, torch.zeros_like(results.output, dtype=results.row_max.dtype)
    row_max, row_sum = results.row_max.fill_(lowest), results.row_sum.zero_()
    for rows, part in parts:
        new_max = torch.maximum(row_max[rows], part.row_max.masked_fill_(part.row_sum == 0, lowest))
        rescale, part_sum = exp_(row_max[rows] - new_max), exp_(part.row_max.sub_(new_max)).mul_(part.row_sum)
        acc[rows] = acc[rows].mul_(rescale[..., None]).addcmul_(part.exact(slice(None)), part_sum[..., None])
        row_max[rows], row_sum[rows] = new_max, part_sum.addcmul_(row_sum[rows], rescale)
    results.store(slice(None), acc.div_(row_sum.clamp_min(1)[..., None]))
    row_max.masked_fill_(row_sum == 0, 0)
