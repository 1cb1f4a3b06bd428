"""Launch the kernel of the indexer's top-k and its softmax statistics."""

import torch
from torch import Tensor

from ..backend import IndexerInputs
from .compiling import TILE_ROWS
from .layout import whole_vectors
from .pointers import address, allocate
from .rows import rows_of
from .selection_kernel import PANEL, Scoring, Workspace, score
from .tasks import run_tasks, thread_count, visible_pairs

_TILE_HEADS, _TILE_QUERIES = 2048, 128
"""The most query heads, and the most queries, in a tile. A large tile repays the cost of transposing each panel."""


def select(indexer: IndexerInputs, ranges: Tensor, indices: Tensor) -> None:
    """Fill `indices` `[S, topk]` with each query's best keys."""
    unused = indices.new_empty(0, dtype=torch.float32)
    _score(indexer, ranges, indices, unused, unused)


def softmax_stats(indexer: IndexerInputs, ranges: Tensor, row_max: Tensor, row_sum: Tensor) -> None:
    """Fill `row_max` and `row_sum` `[S]`."""
    _score(indexer, ranges, row_max.new_empty(0, 0, dtype=torch.int32), row_max, row_sum)


def _score(indexer: IndexerInputs, ranges: Tensor, indices: Tensor, row_max: Tensor, row_sum: Tensor) -> None:
    (queries, heads, width), topk = indexer.query.shape, indices.shape[1]
    (ranges, pairs), weights = visible_pairs(ranges, len(indexer.key)), indexer.weights.float().contiguous()
    threads = thread_count(pairs * heads * width)
    tile = max(1, min(_TILE_QUERIES, _TILE_HEADS // max(1, heads), queries // (2 * threads)))
    steps = torch.arange(max(heads, width, TILE_ROWS), device="cpu")
    capacity = 3 * min(topk, len(indexer.key)) + 2 * PANEL
    inputs = rows_of(indexer.query), rows_of(indexer.key[:, None]), address(weights), address(ranges)
    tables = address(steps), address(steps * width), address(steps * PANEL)
    results = address(indices), address(row_max), address(row_sum)
    scoring = Scoring(*inputs, queries, heads, tile, *tables, topk, capacity, *results)

    def arguments() -> tuple[Scoring, Workspace]:
        return scoring, Workspace(
            heads=allocate(tile * heads * width),
            rows=allocate(whole_vectors(width) * PANEL),
            panel=allocate(whole_vectors(width) * PANEL),
            panel_keys=allocate(PANEL, torch.int32),
            dots=allocate(TILE_ROWS * PANEL),
            scores=allocate(PANEL),
            candidates=allocate(tile * capacity),
            candidate_keys=allocate(tile * capacity, torch.int32),
            counts=allocate(tile, torch.int64),
            thresholds=allocate(tile),
        )

    run_tasks(score, -(-queries // tile), threads, arguments)
