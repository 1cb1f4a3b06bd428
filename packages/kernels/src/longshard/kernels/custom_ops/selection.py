"""Register the indexer's two operators that have no gradients: its top-k, and its softmax statistics."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..backend import IndexerInputs, SoftmaxStats, accumulation_dtype
from .registration import register

Select = Callable[[IndexerInputs, Tensor, Tensor], None]
"""A function that takes the indexer's inputs and the ranges, and fills indices `[S, topk]` that start as -1."""
ComputeStats = Callable[[IndexerInputs, Tensor, Tensor, Tensor], None]
"""A function that takes the indexer's inputs and the ranges, and fills zeroed `row_max` and `row_sum` `[S]`."""


def register_selection(name: str, select: Select) -> Callable[[IndexerInputs, Tensor, int], Tensor]:
    """Make a custom operator that returns the indices `[S, topk]`."""

    def allocate(indexer: IndexerInputs, ranges: Tensor, topk: int) -> Tensor:
        return indexer.query.new_full((indexer.query.shape[0], topk), -1, dtype=torch.int32)

    def compute(indexer: IndexerInputs, ranges: Tensor, topk: int) -> Tensor:
        indices = allocate(indexer, ranges, topk)
        select(indexer, ranges, indices)
        return indices

    operator = register(name, compute, allocate)
    return lambda indexer, ranges, topk: operator(*indexer, ranges, topk)


def register_stats(name: str, softmax_stats: ComputeStats) -> Callable[[IndexerInputs, Tensor], SoftmaxStats]:
    """Make a custom operator that returns the statistics `[S]`."""

    def allocate(indexer: IndexerInputs, ranges: Tensor) -> SoftmaxStats:
        row_max = indexer.query.new_zeros(indexer.query.shape[0], dtype=accumulation_dtype(indexer.query))
        return SoftmaxStats(row_max, row_max.clone())

    def compute(indexer: IndexerInputs, ranges: Tensor) -> SoftmaxStats:
        stats = allocate(indexer, ranges)
        softmax_stats(indexer, ranges, stats.max, stats.sum)
        return stats

    operator = register(name, compute, allocate)
    return lambda indexer, ranges: SoftmaxStats(*operator(*(tensor.detach() for tensor in indexer), ranges))
