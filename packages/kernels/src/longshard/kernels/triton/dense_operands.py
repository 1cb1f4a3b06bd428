"""Dense attention's tensors, in the form that its kernels read."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton.language import constexpr
from triton.tools.tensor_descriptor import TensorDescriptor

from ..problems import ForwardResults, LossProblem, Problem
from ..ranges import whole_tiles
from . import launching
from .dense_kernels import mask_bits
from .launching import padded


class Operands:
    """A problem's tensors, with each width padded to a power of two, as tensor descriptors need."""

    def __init__(self, problem: Problem | LossProblem) -> None:
        query, query_rope, kv = problem.query, problem.query_rope, problem.kv
        # Widths such as 192 + 64 need less padding as one.
        if query_rope.shape[2] and padded(query.shape[2] + query_rope.shape[2]) == padded(query.shape[2]):
            query, query_rope = torch.cat([query, query_rope], 2), query_rope[..., :0]
        width, rope = query.shape[2], query_rope.shape[2]
        self.widths, self.scale = {"D": width, "R": rope}, problem.scale
        self.query, self.query_rope = padded_heads(query), padded_heads(query_rope)
        self.padded_key = self.query.shape[2] + self.query_rope.shape[2]
        self.columns = {"key": slice(0, width), "key_rope": slice(width, width + rope)}
        if isinstance(problem, Problem):
            self.columns["value"] = problem.value_columns
        parts = {name: kv[..., columns] for name, columns in self.columns.items()}
        if any(part.shape[2] not in (0, padded(part.shape[2])) for part in parts.values()):
            copies = [padded_heads(part) for part in parts.values()]
            kv, edges = torch.cat(copies, 2), pairwise(accumulate((copy.shape[2] for copy in copies), initial=0))
            self.columns = {name: slice(*edge) for name, edge in zip(parts, edges, strict=True)}
        self.kv, self.group = kv.contiguous(), query.shape[1] // kv.shape[1]

    def arguments(self, queries: int, keys: int) -> dict[str, object]:
        """Return the arguments of a kernel that reads tiles of so many queries and keys."""
        key_side = {name: tiles(self.kv, keys, columns) for name, columns in self.columns.items()}
        query_side = {"query": tiles(self.query, queries), "query_rope": tiles(self.query_rope, queries)}
        sizes = {"queries": len(self.query), "STEP": self.kv.shape[2], "QUERIES": queries, "KEYS": keys}
        return {**query_side, **key_side, **sizes, "GROUP": self.group, "scale": self.scale}


def padded_heads(tensor: Tensor) -> Tensor:
    """Pad `[tokens, heads, width]` to a power of two in width, and make each token's values contiguous and aligned."""
    if (width := tensor.shape[2]) not in (0, padded(width)):
        tensor = pad(tensor, (0, padded(width) - width))
    if tensor[0].is_contiguous() and tensor.stride(0) > 0 == tensor.stride(0) % 8 == tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def tiles(tensor: Tensor, tokens: int, columns: slice = slice(None)) -> object:
    """Return what a kernel needs to read these columns of one head, for `tokens` tokens at a time."""
    part = tensor[..., columns]
    if not (width := part.shape[2]):
        return None
    if launching.gpu_of(tensor.device)[0] < (9, 0):  # without TMA, a descriptor would read value by value
        return part, len(part), part.stride(0), constexpr(tokens), constexpr(width)
    row = (tensor.shape[1] - 1) * tensor.shape[2] + width
    return TensorDescriptor(part, [len(part), row], [part.stride(0), 1], [tokens, width])


def mask_arguments(indices: Tensor | None, keys: int, *, by_key: bool) -> dict[str, object]:
    """Build the bit mask of the selected keys, if there are indices. `by_key` is for a kernel that owns keys."""
    if indices is None:
        return {"mask": None, "mask_stride": 0}
    queries, keys = whole_tiles(len(indices)), whole_tiles(keys)
    mask = indices.new_zeros((queries // 32, keys) if by_key else (keys // 32, queries), dtype=torch.int32)
    arguments: dict[str, object] = {"mask": mask, "mask_stride": mask.shape[1]}
    inputs = {"indices": indices.contiguous(), "topk": indices.shape[1], "BY_KEY": by_key}
    launching.run(f"mask_bits BY_KEY={by_key:d}", mask_bits, [len(indices)], inputs | arguments)
    return arguments


def result_arguments(results: ForwardResults) -> dict[str, Tensor | None]:
    """Return forward's results under the kernels' names for them."""
    output, row_max, row_sum, residual = (tensor.contiguous() for tensor in results[:4])
    outputs = {"output": output, "residual": residual if residual.shape[2] else None}
    return outputs | {"row_maxes": row_max, "row_sums": row_sum}
