"""Register the indexer's two operators that have no gradients: its top-k, and its softmax statistics."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..backend import IndexerInputs, accumulation_dtype
from .registration import register

Select = Callable[[IndexerInputs, Tensor, Tensor], None]
"""A function that takes the indexer's inputs and the ranges, and fills indices `[S, topk]` that start as -1."""
ComputeStats = Callable[[IndexerInputs, Tensor, Tensor, Tensor], None]
"""A function that takes the indexer's inputs and the ranges, and fills zeroed `row_max` and `row_sum` `[S]`."""

_INPUTS = "Tensor query, Tensor key, Tensor weights, Tensor ranges"


def register_selection(name: str, select: Select) -> Callable[..., Tensor]:
    """Make a custom operator that returns the indices `[S, topk]`."""

    def compute(query: Tensor, key: Tensor, weights: Tensor, ranges: Tensor, topk: int) -> Tensor:
        indices = _allocate_indices(query, key, weights, ranges, topk)
        select(IndexerInputs(query, key, weights), ranges, indices)
        return indices

    return register(name, f"({_INPUTS}, int topk) -> Tensor", compute, _allocate_indices)


def register_stats(name: str, softmax_stats: ComputeStats) -> Callable[..., tuple[Tensor, Tensor]]:
    """Make a custom operator that returns `row_max` and `row_sum` `[S]`."""

    def compute(query: Tensor, key: Tensor, weights: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
        stats = _allocate_stats(query, key, weights, ranges)
        softmax_stats(IndexerInputs(query, key, weights), ranges, *stats)
        return stats

    return register(name, f"({_INPUTS}) -> (Tensor, Tensor)", compute, _allocate_stats)


def _allocate_indices(query: Tensor, key: Tensor, weights: Tensor, ranges: Tensor, topk: int) -> Tensor:
    return query.new_full((query.shape[0], topk), -1, dtype=torch.int32)


def _allocate_stats(query: Tensor, key: Tensor, weights: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    row_max = query.new_zeros(query.shape[0], dtype=accumulation_dtype(query))
    return row_max, row_max.clone()
