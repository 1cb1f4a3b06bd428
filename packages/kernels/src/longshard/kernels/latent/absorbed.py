"""The absorbed form. Its queries are four times as wide as the model's, so backward makes them again."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..backend import wide_dtype
from ..cpu_products import matmul_dtype
from ..custom_ops.attention import Attended, Problem
from ..custom_ops.losses import LossProblem, Results
from .problem import Gradients, Kernels, LatentProblem

# A CPU wants a piece in its cache, and an accelerator enough of one to fill it.
_CPU_VALUES, _ACCELERATOR_VALUES = 2**20, 2**28


def forward(kernels: Kernels, problem: LatentProblem, output: Tensor, kept: Attended) -> None:
    to_value = _matrices(problem.value_expansion.transpose(0, 1))
    for rows, piece in _pieces(problem):
        part = kernels.forward(piece)
        _by_head(part.output, to_value, output[rows])
        for whole, tensor in zip(kept, part, strict=True):
            if whole.numel():
                whole[rows] = tensor


def backward(
    kernels: Kernels,
    problem: LatentProblem,
    d_output: Tensor,
    d_lse: Tensor | None,
    kept: Attended,
    out: tuple[Tensor, Tensor] | None = None,
) -> Gradients:
    """`out` takes the gradients of the query and its rope part."""
    query, query_rope, latent, key_rope, key_expansion, value_expansion, *_ = problem
    d_query, d_query_rope = out or (query.new_empty(query.shape), query_rope.new_empty(query_rope.shape))
    wide = wide_dtype(query)
    to_key, to_value = (_matrices(expansion.transpose(0, 1)) for expansion in (key_expansion, value_expansion))
    d_to_key, d_to_value = torch.zeros_like(to_key, dtype=wide), torch.zeros_like(to_value, dtype=wide)
    rank, from_value = latent.shape[2], to_value.mT.contiguous()
    d_table = latent.new_zeros(len(latent), 1, rank + key_rope.shape[2], dtype=wide)
    for rows, piece in _pieces(problem):
        d_heads = _heads_first(d_output[rows])
        d_mixed, part = _by_head(d_heads.transpose(0, 1), from_value).to(query.dtype), kept.of_queries(rows)
        if not part.output.shape[2]:  # a sparse kernel computes it again
            part = part._replace(output=d_mixed.new_empty(d_mixed.shape))
        d_part_lse = None if d_lse is None else d_lse[rows]
        d_absorbed, d_query_rope[rows], d_piece = kernels.backward(piece, d_mixed, d_part_lse, part)
        d_table += d_piece
        d_to_value += torch.bmm(_heads_first(part.output).mT, d_heads)
        d_absorbed = _heads_first(d_absorbed)
        d_to_key += torch.bmm(d_absorbed.mT, _heads_first(query[rows]))
        _by_head(d_absorbed.transpose(0, 1), to_key, d_query[rows])
    d_keys = (part.clone() for part in d_table.tensor_split([rank], 2))
    return problem.rounded(d_query, d_query_rope, *d_keys, d_to_key.transpose(0, 1), d_to_value.transpose(0, 1))


def loss(kernels: Kernels, problem: LossProblem) -> Results:
    assert problem.expansion is not None
    loss_sum, d_query, d_key, d_weights = problem.blank_results()
    for rows, query in _absorbed(problem.query, problem.expansion, len(problem.table)):
        part, d_query[rows], d_part, d_weights[rows] = kernels.loss(problem.of_queries(rows)._replace(query=query))
        loss_sum += part
        d_key += d_part
    return loss_sum, d_query, d_key, d_weights


def queries_a_piece(width: int, keys: int, *, on_cpu: bool) -> int:
    """`width` counts the values of one absorbed query."""
    # Each piece also goes once through all keys, which must stay a small part of its work.
    step = max((_CPU_VALUES if on_cpu else _ACCELERATOR_VALUES) // max(1, width), keys // 32, 1)
    return step + -step % 16  # keeps every piece's pointers aligned alike


def _pieces(problem: LatentProblem) -> Iterator[tuple[slice, Problem]]:
    table, values = torch.cat([problem.latent, problem.key_rope], 2), slice(0, problem.latent.shape[2])
    for rows, query in _absorbed(problem.query, problem.key_expansion, len(table)):
        rope, keys = problem.query_rope[rows], problem.keys[rows]
        ranges = None if problem.ranges is None else problem.ranges[rows]
        yield rows, Problem(query, rope, table, values, keys, problem.scale, problem.with_target, ranges)


def _absorbed(query: Tensor, expansion: Tensor, keys: int) -> Iterator[tuple[slice, Tensor]]:
    rank, heads, _ = expansion.shape
    step = queries_a_piece(rank * heads, keys, on_cpu=query.is_cpu)
    from_key = _matrices(expansion.permute(1, 2, 0))
    for first in range(0, len(query), step):
        rows = slice(first, first + step)
        yield rows, _by_head(query[rows], from_key).to(query.dtype)


def _by_head(tensor: Tensor, matrices: Tensor, out: Tensor | None = None) -> Tensor:
    """`[queries, N, _]` through one matrix a head."""
    if not tensor.is_cuda:
        result = torch.bmm(_heads_first(tensor), matrices).transpose(0, 1)
        return result if out is None else out.copy_(result)
    # cuBLAS writes with any strides, so that neither a kernel nor the caller needs a transposed copy.
    out = tensor.new_empty(*tensor.shape[:2], matrices.shape[2]) if out is None else out
    torch.bmm(tensor.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out


def _heads_first(tensor: Tensor) -> Tensor:
    # A CPU's matmul would copy it all the same, but more slowly.
    return _matrices(tensor.transpose(0, 1)) if tensor.is_cpu else tensor.transpose(0, 1)


def _matrices(tensor: Tensor) -> Tensor:
    """Contiguous, and in the dtype that its device multiplies in."""
    return tensor.to(matmul_dtype(tensor), memory_format=torch.contiguous_format).contiguous()
