"""Dense attention, forward and backward, and the probabilities that the indexer imitates."""

import math
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton.language import constexpr
from triton.tools.tensor_descriptor import TensorDescriptor

from ..custom_ops.attention import Attended, Problem, Triple
from ..custom_ops.losses import LossProblem
from . import dense_kernels as kernels
from . import launching
from .launching import Budget, Launch, blocks_of, padded
from .slots import Slots, device_ranges

_ONE_PASS = 256
"""The most columns whose gradients fit a program's registers. Wider keys and values take a pass each."""
_SLACK = 256
"""Zeros behind a row of statistics, so that the last tile of queries is read without a mask."""


class _Operands:
    """A problem's tensors, with each width padded to a power of two, as tensor descriptors need."""

    def __init__(self, problem: Problem | LossProblem) -> None:
        query, query_rope, table = problem.query, problem.query_rope, problem.table
        # Widths such as 192 + 64 need less padding as one.
        if query_rope.shape[2] and padded(query.shape[2] + query_rope.shape[2]) == padded(query.shape[2]):
            query, query_rope = torch.cat([query, query_rope], 2), query_rope[..., :0]
        width, rope = query.shape[2], query_rope.shape[2]
        self.widths, self.scale = {"D": width, "R": rope}, problem.scale
        self.query, self.query_rope = _padded(query), _padded(query_rope)
        self.padded_key = self.query.shape[2] + self.query_rope.shape[2]
        self.columns = {"key": slice(0, width), "key_rope": slice(width, width + rope)}
        if isinstance(problem, Problem):
            self.columns["value"] = problem.values
        parts = {name: table[..., columns] for name, columns in self.columns.items()}
        if any(part.shape[2] not in (0, padded(part.shape[2])) for part in parts.values()):
            copies = [_padded(part) for part in parts.values()]
            table, edges = torch.cat(copies, 2), pairwise(accumulate((copy.shape[2] for copy in copies), initial=0))
            self.columns = {name: slice(*edge) for name, edge in zip(parts, edges, strict=True)}
        self.table = table.contiguous()

    def arguments(self, queries: int, keys: int) -> dict[str, object]:
        """For a kernel that reads tiles of so many queries and keys."""
        (tokens, heads, _), (_, groups, step) = self.query.shape, self.table.shape
        key_side = {name: _tiles(self.table, keys, columns) for name, columns in self.columns.items()}
        query_side = {"query": _tiles(self.query, queries), "query_rope": _tiles(self.query_rope, queries)}
        sizes = {"queries": tokens, "N": heads, "G": groups, "STEP": step, "QUERIES": queries, "KEYS": keys}
        return {**query_side, **key_side, **sizes, "scale": self.scale}


def forward(problem: Problem) -> Attended:
    results, device = problem.blank_results(sparse=False), problem.query.device
    if not len(problem.query) or not len(problem.table):
        return Attended(*(tensor.zero_() for tensor in results))
    operands = _Operands(problem)
    (queries, heads, value), key = results.output.shape, operands.padded_key
    budget = Budget(key, key + padded(value), padded(value))
    launch = Launch(kernels.dense_forward, budget, device, **operands.widths, V=value)
    inputs = operands.arguments(*launch.blocks[:2]) | {"ranges": device_ranges(problem.keys, device)}
    launch((blocks_of(queries, launch.blocks.outer), heads), **inputs, **_named(results), VP=padded(value))
    return results


def backward(problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: Attended) -> Triple:
    if d_lse is not None:
        raise NotImplementedError("The triton backend has no gradient of the log-sum-exp.")
    if not d_output.numel() or not len(problem.table):
        d_query, d_query_rope, d_table = (tensor.zero_() for tensor in problem.blank_gradients())
        return d_query, d_query_rope, d_table
    operands, device, (queries, heads, value) = _Operands(problem), d_output.device, d_output.shape
    lses, deltas = results.row_max.new_zeros(2, heads, _stride(queries))
    given = {"ranges": device_ranges(problem.keys, device), "lses": lses, "deltas": deltas, "stride": lses.shape[1]}

    both = operands.padded_key + padded(value)
    budget = Budget(both, both, operands.padded_key + 64)
    launch = Launch(kernels.dense_query_gradient, budget, device, **operands.widths, V=value)
    d_query, d_query_rope = (d_output.new_empty(queries, heads, width) for width in operands.widths.values())
    d_output = _padded(d_output)
    launch(
        (blocks_of(queries, launch.blocks.outer), heads),
        **(operands.arguments(*launch.blocks[:2]) | given | _named(results)),
        d_output=_tiles(d_output, launch.blocks.outer),
        d_query=d_query,
        d_query_rope=d_query_rope,
    )
    if d_query.shape != problem.query.shape:
        d_query, d_query_rope = (part.clone() for part in d_query.tensor_split([problem.query.shape[2]], 2))

    key = sum(operands.widths.values())
    d_table = problem.table.new_empty(*problem.table.shape[:2], key + value)
    for of_key, of_value in [(True, True)] if both <= _ONE_PASS else [(True, False), (False, True)]:
        _key_gradient(operands, d_output, d_table, given, V=value, OF_KEY=of_key, OF_VALUE=of_value)
    if problem.values.start == 0:
        d_table[..., :value] += d_table[..., key:]
    return d_query, d_query_rope, d_table[..., : problem.table.shape[2]].contiguous()


def target(problem: LossProblem, slots: Slots) -> Tensor:
    """`[queries, width]`: each slot's probability, averaged over the heads. Unused slots hold anything."""
    operands, queries = _Operands(problem), len(problem.query)
    result = problem.query.new_empty(queries, slots.width, dtype=torch.float32)
    lse = problem.row_sum.float().clamp_min(1).log2_().add_(problem.row_max, alpha=math.log2(math.e))
    # The queries are read anew in each step too, so they count once for every stage.
    budget = Budget(3 * operands.padded_key, operands.padded_key, 64)
    launch = Launch(kernels.dense_target, budget, result.device, **operands.widths)
    tiles = blocks_of(queries, launch.blocks.outer)
    launch(
        (min(tiles, 8), min(blocks_of(slots.width, launch.blocks.inner), 2**15), blocks_of(tiles, 8)),
        **operands.arguments(*launch.blocks[:2]),
        lses=pad(lse.T, (0, _stride(queries) - queries)).contiguous(),
        stride=_stride(queries),
        ranges=slots.ranges,
        target=result,
        width=slots.width,
    )
    return result


def _key_gradient(
    operands: _Operands, d_output: Tensor, d_table: Tensor, given: dict[str, object], **parts: int
) -> None:
    (keys, groups, row), key, value = d_table.shape, operands.padded_key, padded(d_output.shape[2])
    budget = Budget(key + value * parts["OF_KEY"], key + value, key * parts["OF_KEY"] + value * parts["OF_VALUE"] + 32)
    launch = Launch(kernels.dense_key_gradient, budget, d_table.device, **operands.widths, **parts)
    own, step = launch.blocks[:2]
    spans = d_table.new_empty(blocks_of(keys, own), 4, dtype=torch.int32)
    arguments = {"ranges": given["ranges"], "queries": len(d_output), "spans": spans, "KEYS": own}
    launching.run("viewers", kernels.viewers, [len(spans)], arguments)
    launch(
        (len(spans), groups),
        **(operands.arguments(step, own) | given),
        keys=keys,
        spans=spans,
        d_output=_tiles(d_output, step),
        d_table=d_table,
        ROW=row,
        VP=value,
    )


def _named(results: Attended) -> dict[str, Tensor | None]:
    residual = results.residual if results.residual.shape[2] else None
    return {"output": results.output, "residual": residual, "row_maxes": results.row_max, "row_sums": results.row_sum}


def _stride(queries: int) -> int:
    return blocks_of(queries, 16) * 16 + _SLACK


def _padded(tensor: Tensor) -> Tensor:
    """`[tokens, heads, width]` with a power of two as its width, and each token's values dense and aligned."""
    if (width := tensor.shape[2]) not in (0, padded(width)):
        tensor = pad(tensor, (0, padded(width) - width))
    if tensor[0].is_contiguous() and tensor.stride(0) > 0 == tensor.stride(0) % 8 == tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _tiles(tensor: Tensor, tokens: int, columns: slice = slice(None)) -> object:
    """What a kernel needs to read these columns of one head, for so many tokens at a time."""
    part = tensor[..., columns]
    if not (width := part.shape[2]):
        return None
    if launching.gpu_of(tensor.device)[0] < (9, 0):  # without a copy engine, a descriptor reads value by value
        return part, len(part), part.stride(0), constexpr(tokens), constexpr(width)
    row = (tensor.shape[1] - 1) * tensor.shape[2] + width
    return TensorDescriptor(part, [len(part), row], [part.stride(0), 1], [tokens, width])
