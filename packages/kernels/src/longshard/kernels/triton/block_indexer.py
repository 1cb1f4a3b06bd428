"""Launch the block indexer's selection, and its loss over the selected blocks."""

import math

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from ..backend import SCORE_SCRATCH, BlockBudget, BlockIndexerInputs
from ..block_problems import BlockLossProblem, BlockLossResults
from ..problems import allocate_forward_results
from ..ranges import longest_range, whole_tiles
from . import block_kernels as kernels
from .block_attention import BySegments, attend, sum_slots
from .block_lists import BlockSelection, Piece, within_keys
from .block_score_kernel import block_scores
from .indexer import PROGRAMS, TopK
from .launching import Budget, Launch, blocks_of, padded, shrinking_blocks
from .slots import Slots, device_ranges, query_chunks
from .sparse import add_rows

_KEYS_PER_PROGRAM = 2**14
"""A program that scores blocks needs so many keys to make up for loading its queries."""


@shrinking_blocks
def select(indexer: BlockIndexerInputs, ranges: Tensor, budget: BlockBudget, indices: Tensor) -> None:
    """Fill `indices` `[S, G, K]` with the first keys of the best blocks."""
    (query, key), (queries, key_heads, _) = (tensor.contiguous() for tensor in indexer), indices.shape
    size = within_keys(budget.block_size, len(key))
    width, top_k = whole_tiles(max(1, blocks_of(longest_range(ranges), size))), TopK(budget.blocks, indices.device)
    ranges = device_ranges(ranges, indices.device)
    counts = (ranges.diff() + (size - 1)) // size
    # A query with no more blocks than its budget takes them all, whatever their scores.
    scored = ranges * (counts > budget.blocks)
    for rows in query_chunks(queries, key_heads * (width + top_k.lanes), SCORE_SCRATCH):
        scores = _scores(query[rows], key, scored[rows], budget._replace(block_size=size), width)
        blocks = pad(counts[rows, None].expand(-1, key_heads, 1), (1, 0)).flatten(0, 1).contiguous()
        top_k.over(scores, Slots(blocks, None, width), indices[rows].flatten(0, 1))
        del scores  # before the next chunk's are allocated
    unused = indices < 0
    indices.mul_(size).add_(ranges[:, :1, None]).masked_fill_(unused, -1)


def _scores(query: Tensor, key: Tensor, ranges: Tensor, budget: BlockBudget, width: int) -> Tensor:
    """Return the blocks' scores `[queries * G, width]`. Those that a query does not have hold anything."""
    (queries, key_heads, depth), size = query.shape, budget.block_size
    scores = key.new_empty(queries * key_heads, width, dtype=torch.float32)
    launch = Launch(block_scores, Budget(padded(depth), padded(depth), 0, outer=(16, 256)), key.device, D=depth)
    (rows, keys), programs = launch.blocks[:2], blocks_of(len(scores), launch.blocks.outer)
    splits = max(1, min(PROGRAMS // max(1, programs), width * size // _KEYS_PER_PROGRAM))
    tensors = {"query": query, "key": key, "ranges": ranges, "scores": scores, "rows": len(scores), "width": width}
    sizes = {"G": key_heads, "DP": padded(depth), "BLOCK": size, "PART": min(triton.next_power_of_2(size), keys)}
    launch((programs, splits), **tensors, local_blocks=budget.local_blocks, **sizes, ROWS=rows, KEYS=keys)
    return scores


@shrinking_blocks
def loss(problem: BlockLossProblem) -> BlockLossResults:
    """Compute the KL divergence over the selected blocks' keys, and its gradients. Every sum has a fixed order."""
    total, d_query, d_key = problem.allocate_results()
    if not len(problem.key):
        return total, d_query, d_key
    index_query, index_key = problem.index_query.contiguous(), problem.index_key.contiguous()[:, None]
    problem = problem._replace(query=problem.query.contiguous(), key=problem.key.contiguous())
    (keys, key_heads, width), depth = problem.key.shape, index_key.shape[2]
    assert problem.indices is not None
    selection = BlockSelection.of(problem.indices, problem.ranges, problem.block_size, keys, width=max(width, depth))
    stats, lses = allocate_forward_results(index_query, 0, sparse=True), _lses(problem.row_max, problem.row_sum)
    # The target and the partial gradients are in fp32.
    scratch = {"per_entry": 2 * (selection.tile + depth), "per_key": 2 * depth}
    for piece in selection.pieces(problem.query.shape[1] // key_heads, **scratch):
        # The indexer's softmax is that of an attention without values.
        attend(piece, index_query, index_key, index_key[..., :0], 1.0, stats)
        inputs = piece.views(query=index_query, lses=_lses(stats.row_max, stats.row_sum))
        losses, d_queries, d_keys = total.new_zeros(len(piece.tiles)), None, None
        if problem.with_gradients:
            d_queries = total.new_empty(piece.seen.numel(), depth)
            d_keys = total.new_empty(len(piece.tiles), piece.tile, depth)
        budget = Budget(padded(depth), padded(depth) + piece.tile, padded(depth), padded(depth) + piece.tile)
        outputs = {"losses": losses, "d_queries": d_queries, "d_keys": d_keys}
        launch = BySegments(kernels.block_divergence, piece, budget, D=depth)
        launch.over(**inputs, key=index_key, target=_target(problem, piece, lses), **outputs, N=key_heads)
        total += losses.sum()
        if d_queries is not None and d_keys is not None:
            sum_slots(piece, d_queries, d_query)
            add_rows(d_keys, piece.key_rows(by_head=False), d_key)
        del outputs
    return total, d_query, d_key


def _target(problem: BlockLossProblem, piece: Piece, lses: Tensor) -> Tensor:
    """Return `[entries, tile]`, in the order of the lists: attention's probabilities, averaged over the heads."""
    target, shape = lses.new_empty(piece.seen.numel(), piece.tile), piece.shape_of(problem.query)
    heads, (_, key_heads, width) = triton.next_power_of_2(shape["GROUP"]), problem.key.shape
    launch = BySegments(kernels.block_target, piece, Budget(padded(width), padded(width), 0), D=width)
    inputs = piece.views(query=problem.query, lses=lses) | piece.key_views(key=problem.key)
    sizes = {**shape, "G": key_heads, "HEADS": heads, "ROWS": max(heads, launch.blocks.inner)}
    launch.over(**inputs, scale=problem.scale, target=target, **sizes)
    return target


def _lses(row_max: Tensor, row_sum: Tensor) -> Tensor:
    """Return the log-sum-exp in base 2."""
    return torch.add(row_sum.float().clamp_min(1).log2_(), row_max.float(), alpha=math.log2(math.e)).contiguous()
