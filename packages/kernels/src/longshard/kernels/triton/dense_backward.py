"""Launch dense attention's backward, for one chunk of queries and keys at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backend import DENSE_SCRATCH
from ..problems import AttentionGradients, ForwardResults, Problem
from ..ranges import TILE, tile_spans, whole_tiles
from . import dense_backward_kernels as kernels
from . import launching
from .dense_operands import Operands, mask_arguments, padded_heads, result_arguments, tiles
from .launching import Budget, Launch, blocks_of, padded, shrinking_blocks
from .slots import device_ranges

_DELTAS = 32
"""The number of queries that one program of `dense_deltas` takes."""


class _Chunk(NamedTuple):
    first_query: int
    last_query: int
    first_key: int
    last_key: int


def backward(problem: Problem, d_output: Tensor, d_lse: Tensor | None, results: ForwardResults) -> AttentionGradients:
    """Compute the gradients of the query, the rope query and `kv`."""
    return gradients(problem, d_output, d_lse, results, problem.indices_or_ranges, None)


@shrinking_blocks
def gradients(
    problem: Problem,
    d_output: Tensor,
    d_lse: Tensor | None,
    results: ForwardResults,
    ranges: Tensor,
    indices: Tensor | None,
) -> AttentionGradients:
    """Compute the gradients. If `indices` are given, the keys in range that they do not name are masked."""
    if not len(problem.query) or not len(problem.kv):
        d_query, d_query_rope, d_kv = (tensor.zero_() for tensor in problem.allocate_gradients())
        return d_query, d_query_rope, d_kv
    if not d_output.shape[2]:  # only the log-sum-exp has a gradient, but the kernels need values
        wider = problem._replace(
            kv=pad(problem.kv, (0, 1)),
            value_columns=slice(problem.value_columns.start, problem.value_columns.start + 1),
        )
        zeros = pad(d_output, (0, 1))
        d_query, d_query_rope, d_kv = gradients(wider, zeros, d_lse, results._replace(output=zeros), ranges, indices)
        return d_query, d_query_rope, d_kv[..., :-1].contiguous()
    operands, (queries, heads, value), (keys, groups, _) = Operands(problem), d_output.shape, problem.kv.shape
    (width, rope), device = operands.widths.values(), d_output.device
    overlaps, *spans = tile_spans(ranges, keys)
    query_spans, key_spans = device_ranges(torch.cat(spans), device).tensor_split([len(spans[0])])
    # No program writes the gradient of a tile that overlaps no other.
    new = d_output.new_empty if overlaps.any(0).all() and overlaps.any(1).all() else d_output.new_zeros
    d_query = new(queries, heads, width)
    d_query_rope = new(queries, heads, rope)
    d_kv = new(keys, groups, width + rope + value)

    rows, columns = _chunk_size(queries, keys, heads)
    d_logits = d_output.new_empty(heads * rows // TILE * columns, TILE)
    query_sums = _allocate_sums(whole_tiles(queries) * heads * (columns < keys), device, key=width, rope=rope)
    key_sums = _allocate_sums(columns * groups * (rows < queries), device, key=width, rope=rope)
    value_sums = _allocate_sums(columns * groups * (rows < queries), device, value=value)
    # The key's gradient shares the value's launch if both fit the registers. Hopper keeps no operands there.
    with_key = operands.padded_key + padded(value) <= (320 if launching.gpu_of(device)[0] == (9, 0) else 256)
    d_output = padded_heads(d_output)
    given = {"ranges": device_ranges(ranges, device), "spans": key_spans, "d_kv": d_kv, **key_sums, **value_sums}
    lses, deltas = lses_and_deltas(d_output, d_lse, results)
    given |= {"lses": lses, "deltas": deltas}
    arguments = {**given, "queries": queries, "stride": lses.shape[1], **mask_arguments(indices, keys, by_key=True)}
    steps = [
        _prepare_d_logits(
            operands, d_output, d_logits, arguments, V=value, WITH_KEY=with_key, MASKED=indices is not None
        )
    ]
    if not with_key:
        steps.append(_prepare_matmul(operands, d_logits, key_spans, d_kv, d_kv[..., width:], key_sums, of_key=True))
    steps.append(_prepare_matmul(operands, d_logits, query_spans, d_query, d_query_rope, query_sums, of_key=False))
    for first_key in range(0, keys, columns):
        last_key = min(first_key + columns, whole_tiles(keys))
        for first_query in range(0, queries, rows):
            last_query = min(first_query + rows, whole_tiles(queries))
            if overlaps[first_key // TILE : last_key // TILE, first_query // TILE : last_query // TILE].any():
                for step in steps:
                    step(_Chunk(first_query, last_query, first_key, last_key))

    if d_query.shape != problem.query.shape:
        d_query, d_query_rope = (part.clone() for part in d_query.tensor_split([problem.query.shape[2]], 2))
    if problem.value_columns.start == 0:
        d_kv[..., :value] += d_kv[..., width + rope :]
    return d_query, d_query_rope, d_kv[..., : problem.kv.shape[2]].contiguous()


def _chunk_size(queries: int, keys: int, heads: int) -> tuple[int, int]:
    """Return a chunk's numbers of queries and keys. The squarer it is, the fewer sums pass from chunk to chunk."""
    pairs = max(TILE**2, DENSE_SCRATCH // heads)
    max_rows = min(max(2 * math.isqrt(pairs), pairs // whole_tiles(keys)), pairs // TILE)
    rows = whole_tiles(blocks_of(queries, blocks_of(queries, max_rows)))
    return rows, min(whole_tiles(keys), max(1, pairs // rows // TILE) * TILE)


def _allocate_sums(rows: int, device: torch.device, **widths: int) -> dict[str, Tensor]:
    """Allocate the partial gradients that pass from one chunk to the next."""
    sizes = {name: max(1, rows * padded(width) * bool(width)) for name, width in widths.items()}
    return {f"{name}_sums": torch.empty(size, dtype=torch.float32, device=device) for name, size in sizes.items()}


def lses_and_deltas(d_output: Tensor, d_lse: Tensor | None, results: ForwardResults) -> tuple[Tensor, Tensor]:
    """Compute the log-sum-exp in base 2 and the delta, each as `[heads, queries in whole tiles]`."""
    queries, heads, value = results.output.shape
    lses, deltas = results.row_max.new_empty(2, heads, whole_tiles(queries))
    rows = {"queries": queries, "lses": lses, "deltas": deltas, "stride": lses.shape[1]}
    incoming = {"d_output": tiles(d_output, _DELTAS), "d_lse": None if d_lse is None else d_lse.contiguous()}
    arguments = {**result_arguments(results), **incoming, **rows, "heads": heads, "V": value, "QUERIES": _DELTAS}
    launching.run("dense_deltas", kernels.dense_deltas, (lses.shape[1] // _DELTAS, heads), arguments)
    return lses, deltas


def _prepare_d_logits(
    operands: Operands, d_output: Tensor, d_logits: Tensor, given: dict[str, object], **sizes: int
) -> Callable[[_Chunk], None]:
    """Prepare the launch that writes a chunk's `d_logits`."""
    (keys, groups, _), both = operands.kv.shape, operands.padded_key + d_output.shape[2]
    budget = Budget(both, both, (both if sizes["WITH_KEY"] else d_output.shape[2]) + 32)
    launch = Launch(kernels.dense_backward, budget, d_output.device, **operands.widths, **sizes)
    own, step = launch.blocks[:2]
    arguments = operands.arguments(step, own) | given | {"keys": keys}
    arguments |= {"d_output": tiles(d_output, step), "d_logits": _tiles_of(d_logits, own, step)}
    return lambda chunk: launch(((chunk.last_key - chunk.first_key) // own, groups), **arguments, **chunk._asdict())


def _prepare_matmul(
    operands: Operands,
    d_logits: Tensor,
    spans: Tensor,
    results: Tensor,
    results_rope: Tensor,
    sums: dict[str, Tensor],
    *,
    of_key: bool,
) -> Callable[[_Chunk], None]:
    """Prepare the launch that multiplies a chunk's `d_logits` into the keys' gradient, or into the queries'."""
    budget = Budget(0, operands.padded_key, operands.padded_key)
    launch = Launch(kernels.dense_matmul, budget, results.device, **operands.widths, OF_KEY=of_key)
    own, step = launch.blocks[:2]
    inputs, side = operands.arguments(step, step), "query" if of_key else "key"
    arguments = {"vectors": inputs[side], "vectors_rope": inputs[f"{side}_rope"], "scale": operands.scale}
    arguments |= {"d_logits": _tiles_of(d_logits, *((own, step) if of_key else (step, own))), "spans": spans}
    arguments |= {"results": results, "results_rope": results_rope, **sums, "tokens": len(results)}
    arguments |= {"ROW": results.stride(1), "ROPE_ROW": results_rope.stride(1)}
    arguments |= {"GROUP": operands.group, "STEP": 0 if of_key else inputs["STEP"], "OUTER": own, "INNER": step}
    arguments |= {f"{name}P": padded(width) for name, width in operands.widths.items()}

    def run(chunk: _Chunk) -> None:
        tokens = chunk.last_key - chunk.first_key if of_key else chunk.last_query - chunk.first_query
        launch((tokens // own, results.shape[1]), **arguments, **chunk._asdict())

    return run


def _tiles_of(d_logits: Tensor, keys: int, queries: int) -> object:
    return tiles(d_logits.view(len(d_logits), -1, queries), keys)
