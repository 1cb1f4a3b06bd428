"""What a backend is given, and what it must provide.

Backends see one checked form only: no batch dimension (rows are laid end to end), and no missing rope (it has width
0). `S` counts queries, `T` keys, `N` heads, `G` key heads and `I` indexer heads.

    ranges    int `[S, 2]`: the keys `[start, end)` of each query, on the host or the device
    indices   int `[S, topk]`: key rows, negative for an unused slot
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Attention(NamedTuple):
    """The inputs of the logits `scale * (query . key + query_rope . key_rope)`."""

    query: Tensor  # [S, N, D]
    key: Tensor  # [T, G, D]
    query_rope: Tensor  # [S, N, R]
    key_rope: Tensor  # [T, G, R]
    scale: float

    def detach(self) -> "Attention":
        return Attention(
            self.query.detach(), self.key.detach(), self.query_rope.detach(), self.key_rope.detach(), self.scale
        )


class Indexer(NamedTuple):
    """The inputs of the scores `sum over heads of weight * relu(query . key)`."""

    query: Tensor  # [S, I, D]
    key: Tensor  # [T, D]
    weights: Tensor  # [S, I]


class Stats(NamedTuple):
    """A softmax's statistics: `[S, N]` for attention, `[S]` for the indexer. Zero for a query without keys."""

    max: Tensor
    sum: Tensor


class Backend(Protocol):
    """The six operators, differentiable. `value` is `attention.key` itself where the caller passed one tensor."""

    def lightning_indexer(self, indexer: Indexer, ranges: Tensor, topk: int) -> Tensor: ...

    def sparse_attention(self, attention: Attention, value: Tensor, indices: Tensor) -> tuple[Tensor, Stats]: ...

    def sparse_indexer_loss(self, attention: Attention, stats: Stats, indexer: Indexer, indices: Tensor) -> Tensor: ...

    def dense_attention(self, attention: Attention, value: Tensor, ranges: Tensor) -> tuple[Tensor, Stats]: ...

    def indexer_softmax_stats(self, indexer: Indexer, ranges: Tensor) -> Stats: ...

    def dense_indexer_loss(
        self, attention: Attention, stats: Stats, indexer: Indexer, index_stats: Stats, ranges: Tensor
    ) -> Tensor: ...


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of statistics, losses and sums: fp32, or fp64 for fp64 inputs."""
    return torch.promote_types(tensor.dtype, torch.float32)
