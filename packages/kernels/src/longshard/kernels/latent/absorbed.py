"""The absorbed form: `output = attention(query @ key_expansion.T, latent, latent) @ value_expansion` for each head.

Absorbed queries are four times as wide as the model's, so backward recomputes them.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..backend import accumulation_dtype
from ..cpu_matmuls import matmul_dtype
from ..problems import ForwardResults, LossProblem, LossResults, Passes, Problem
from .problem import LatentGradients, LatentProblem

# The values in a piece. It should fit a CPU's cache, and be large enough to keep an accelerator busy.
_CPU_VALUES, _ACCELERATOR_VALUES = 2**20, 2**28


def forward(kernels: Passes, problem: LatentProblem, output: Tensor, saved: ForwardResults) -> None:
    """Fill `output` `[S, N, V]`, and those tensors of `saved` that are not empty."""
    to_value = _matrices(problem.value_expansion.transpose(0, 1))
    for rows, piece in _pieces(problem):
        part = kernels.forward(piece)
        _by_head(part.output, to_value, output[rows])
        for whole, tensor in zip(saved, part, strict=True):
            if whole.numel():
                whole[rows] = tensor


def backward(
    kernels: Passes,
    problem: LatentProblem,
    d_output: Tensor,
    d_lse: Tensor | None,
    saved: ForwardResults,
    out: tuple[Tensor, Tensor] | None = None,
) -> LatentGradients:
    """Return the gradients. If `out` is given, those of the query and the rope query are written into it."""
    query, query_rope, latent, key_rope, key_expansion, value_expansion, *_ = problem
    d_query, d_query_rope = out or (query.new_empty(query.shape), query_rope.new_empty(query_rope.shape))
    acc_dtype = accumulation_dtype(query)
    to_key, to_value = (_matrices(expansion.transpose(0, 1)) for expansion in (key_expansion, value_expansion))
    d_to_key, d_to_value = torch.zeros_like(to_key, dtype=acc_dtype), torch.zeros_like(to_value, dtype=acc_dtype)
    rank, from_value = latent.shape[2], to_value.mT.contiguous()
    d_kv = latent.new_zeros(len(latent), 1, rank + key_rope.shape[2], dtype=acc_dtype)
    for rows, piece in _pieces(problem):
        d_out = _heads_first(d_output[rows])
        d_latent_out, part = _by_head(d_out.transpose(0, 1), from_value).to(query.dtype), saved.of_queries(rows)
        if not part.output.shape[2]:  # a sparse kernel computes it again
            part = part._replace(output=d_latent_out.new_empty(d_latent_out.shape))
        d_part_lse = None if d_lse is None else d_lse[rows]
        d_absorbed, d_query_rope[rows], d_piece = kernels.backward(piece, d_latent_out, d_part_lse, part)
        d_kv += d_piece
        d_to_value += torch.bmm(_heads_first(part.output).mT, d_out)
        d_absorbed = _heads_first(d_absorbed)
        d_to_key += torch.bmm(d_absorbed.mT, _heads_first(query[rows]))
        _by_head(d_absorbed.transpose(0, 1), to_key, d_query[rows])
    d_keys = (part.clone() for part in d_kv.tensor_split([rank], 2))
    return problem.downcast(d_query, d_query_rope, *d_keys, d_to_key.transpose(0, 1), d_to_value.transpose(0, 1))


def loss(kernel: Callable[[LossProblem], LossResults], problem: LossProblem) -> LossResults:
    """Compute the indexer loss and its gradients, one piece of the absorbed queries at a time."""
    assert problem.expansion is not None
    loss_sum, d_query, d_key, d_weights = problem.allocate_results()
    for rows, query in _absorbed(problem.query, problem.expansion, len(problem.kv)):
        part, d_query[rows], d_part, d_weights[rows] = kernel(problem.of_queries(rows)._replace(query=query))
        loss_sum += part
        d_key += d_part
    return loss_sum, d_query, d_key, d_weights


def queries_per_piece(width: int, keys: int, *, on_cpu: bool) -> int:
    """Return the number of queries in a piece. `width` counts the values of one absorbed query over all heads."""
    # Each piece also goes once through all keys, which must stay a small part of its work.
    step = max((_CPU_VALUES if on_cpu else _ACCELERATOR_VALUES) // max(1, width), keys // 32, 1)
    return step + -step % 16  # keeps every piece's pointers aligned alike


def _pieces(problem: LatentProblem) -> Iterator[tuple[slice, Problem]]:
    kv, values = torch.cat([problem.latent, problem.key_rope], 2), slice(0, problem.latent.shape[2])
    for rows, query in _absorbed(problem.query, problem.key_expansion, len(kv)):
        rope, keys = problem.query_rope[rows], problem.indices_or_ranges[rows]
        ranges = None if problem.ranges is None else problem.ranges[rows]
        yield rows, Problem(query, rope, kv, values, keys, problem.scale, problem.with_target, ranges)


def _absorbed(query: Tensor, expansion: Tensor, keys: int) -> Iterator[tuple[slice, Tensor]]:
    rank, heads, _ = expansion.shape
    step = queries_per_piece(rank * heads, keys, on_cpu=query.is_cpu)
    from_key = _matrices(expansion.permute(1, 2, 0))
    for first in range(0, len(query), step):
        rows = slice(first, first + step)
        yield rows, _by_head(query[rows], from_key).to(query.dtype)


def _by_head(tensor: Tensor, matrices: Tensor, out: Tensor | None = None) -> Tensor:
    """Multiply each head of `[queries, N, in]` by its own matrix of `[N, in, out]`."""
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
    """Return the tensor contiguous, and in the dtype that its device runs matmuls in."""
    return tensor.to(matmul_dtype(tensor), memory_format=torch.contiguous_format).contiguous()
