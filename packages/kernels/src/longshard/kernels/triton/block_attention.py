"""Launch block attention's forward and backward, for one piece of the queries and key heads at a time."""

import torch
import triton
from torch import Tensor

from ..block_problems import BlockGradients, BlockProblem
from ..problems import ForwardResults
from . import block_kernels as kernels
from . import block_sums, launching
from .block_lists import BlockSelection, Piece
from .dense_backward import lses_and_deltas
from .dense_operands import padded_heads, result_arguments
from .launching import Budget, Launch, blocks_of, padded, shrinking_blocks
from .sparse import add_rows

_SUMMED_VALUES = 4096
"""The number of sums that one program of `block_sums.py` keeps."""


class BySegments(Launch):
    """The launch of a kernel whose programs each own one of a piece's segments. Its outer block is the tile."""

    def __init__(self, kernel: triton.JITFunction, piece: Piece, budget: Budget, **widths: int) -> None:
        budget = budget._replace(outer=(piece.tile, piece.tile))
        super().__init__(kernel, budget, piece.seen.device, KEYS=piece.tile, **widths)
        self._piece, self._padded = piece, {f"{name}P": padded(width) for name, width in widths.items()}

    def over(self, **arguments: object) -> None:
        """Launch it with the piece's lists, and these other arguments."""
        given = {**self._piece.lists(), **self._padded, "ROWS": self.blocks.inner}
        self([len(self._piece.tiles)], **given | arguments)


@shrinking_blocks
def forward(problem: BlockProblem) -> ForwardResults:
    """Compute `softmax(logits) @ value` and the softmax's statistics."""
    results, (query, key, value) = problem.allocate_results(), (tensor.contiguous() for tensor in problem[:3])
    if not len(key):
        return ForwardResults(*(tensor.zero_() for tensor in results))
    group = query.shape[1] // key.shape[1]
    for piece in _selection(problem).pieces(group, per_entry=group * value.shape[2]):
        attend(piece, query, key, value, problem.scale, results)
    return results


def attend(piece: Piece, query: Tensor, key: Tensor, value: Tensor, scale: float, results: ForwardResults) -> None:
    """Fill a piece's part of `results`, from contiguous tensors. If `key` has one head, all key heads share it."""
    shape, width, value_width = piece.shape_of(query), key.shape[2], value.shape[2]
    rows = piece.seen.numel() * shape["GROUP"]
    partial = {name: results.row_max.new_empty(rows) for name in ("maxes", "sums")}
    partial["outputs"], partial["units"] = _allocate_scaled(query, rows, value_width, torch.int16)
    budget = Budget(padded(width) + padded(value_width), padded(width), 0, padded(value_width))
    launch = BySegments(kernels.block_forward, piece, budget, D=width, V=value_width)
    inputs = piece.views(query=query) | piece.key_views(key=key, value=value)
    launch.over(**inputs, scale=scale, **partial, **shape, G=key.shape[1])
    outputs = piece.views(**result_arguments(results))
    _add_up(block_sums.merge_slots, piece, shape, value_width, **partial, **outputs)


@shrinking_blocks
def backward(problem: BlockProblem, d_output: Tensor, results: ForwardResults) -> BlockGradients:
    """Compute the gradients of the query, the key and the value. Every sum has a fixed order."""
    d_query, d_key, d_value = problem.allocate_gradients()
    if not len(d_key) or not d_output.numel():
        return d_query.zero_(), d_key.zero_(), d_value.zero_()
    query, key, value, d_output = (tensor.contiguous() for tensor in (*problem[:3], d_output))
    (keys, key_heads, width), value_width = key.shape, value.shape[2]
    group, both = query.shape[1] // key_heads, padded(width) + padded(value_width)
    lses, deltas = (each.T.contiguous() for each in lses_and_deltas(padded_heads(d_output), None, results))
    sums = lses.new_zeros(key_heads, keys, width + value_width)
    for piece in _selection(problem).pieces(group, per_entry=group * width, per_key=2 * sums.shape[2]):
        inputs = piece.views(query=query, d_output=d_output, lses=lses, deltas=deltas)
        inputs |= piece.key_views(key=key, value=value)
        d_queries, units = _allocate_scaled(query, piece.seen.numel() * group, width, torch.float16)
        d_keys = sums.new_empty(len(piece.tiles), piece.tile, sums.shape[2])
        budget, shape = Budget(both, both, both, padded(width)), piece.shape_of(query) | {"G": key_heads}
        launch = BySegments(kernels.block_backward, piece, budget, D=width, V=value_width)
        launch.over(**inputs, scale=problem.scale, d_queries=d_queries, units=units, d_keys=d_keys, **shape)
        sum_slots(piece, d_queries, d_query, units, problem.scale)
        add_rows(d_keys, piece.key_rows(by_head=True), sums[piece.key_heads].flatten(0, 1))
        del d_queries, units, d_keys  # before the next piece's are allocated
    sums = sums.transpose(0, 1)
    return d_query, d_key.copy_(sums[..., :width]), d_value.copy_(sums[..., width:])


def sum_slots(
    piece: Piece, d_queries: Tensor, d_query: Tensor, units: Tensor | None = None, scale: float = 1.0
) -> None:
    """Fill a piece's part of the contiguous `d_query` with the sums of its partial gradients."""
    tensors = {"d_queries": d_queries, "units": units, "scale": scale, **piece.views(d_query=d_query)}
    _add_up(block_sums.sum_slots, piece, piece.shape_of(d_query), d_query.shape[2], **tensors)


def _allocate_scaled(query: Tensor, rows: int, width: int, if_half: torch.dtype) -> tuple[Tensor, Tensor]:
    """Allocate partial results, in the dtype `if_half` for a query in half precision, and each row's unit."""
    values = query.new_empty(rows, width, dtype=if_half if query.itemsize == 2 else None)
    return values, query.new_empty(rows, dtype=torch.float32)


def _add_up(kernel: triton.JITFunction, piece: Piece, shape: dict[str, int], width: int, **tensors: object) -> None:
    (key_heads, queries, slots), rows = piece.seen.shape, _SUMMED_VALUES // padded(width)
    sizes = {"queries": queries, **shape, "SLOTS": slots, "W": width, "WP": padded(width), "ROWS": rows}
    grid = (blocks_of(queries * shape["GROUP"], rows), key_heads)
    launching.run(kernel.__name__, kernel, grid, {"seen": piece.seen, **tensors, **sizes})


def _selection(problem: BlockProblem) -> BlockSelection:
    width = padded(problem.key.shape[2]) + padded(problem.value.shape[2])
    return BlockSelection.of(problem.indices, problem.ranges, problem.block_size, len(problem.key), width=width)
