"""Turn a backend's plain functions into `torch.library` custom operators, with shapes and gradients."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backend import Attention, Indexer, Stats
from .attention import Triple
from .losses import Results


@dataclass(frozen=True)
class CustomOperators:
    """A `Backend`, from the operators that this package's `register_*` functions return."""

    select: Callable[..., Tensor]
    index_stats: Callable[..., tuple[Tensor, Tensor]]
    sparse: Callable[..., Triple]
    dense: Callable[..., Triple]
    sparse_loss: Callable[..., Results]
    dense_loss: Callable[..., Results]

    def lightning_indexer(self, indexer: Indexer, ranges: Tensor, topk: int) -> Tensor:
        return self.select(*indexer, ranges, topk)

    def sparse_attention(
        self, attention: Attention, value: Tensor, indices: Tensor, ranges: Tensor | None
    ) -> tuple[Tensor, Stats]:
        return _attend(self.sparse, attention, value, indices)

    def sparse_indexer_loss(
        self, attention: Attention, stats: Stats, indexer: Indexer, indices: Tensor, ranges: Tensor | None
    ) -> Tensor:
        return call_loss(self.sparse_loss, attention, indexer, None, indices, *stats, None, None)

    def dense_attention(self, attention: Attention, value: Tensor, ranges: Tensor) -> tuple[Tensor, Stats]:
        return _attend(self.dense, attention, value, ranges)

    def indexer_softmax_stats(self, indexer: Indexer, ranges: Tensor) -> Stats:
        return Stats(*self.index_stats(*indexer, ranges))

    def dense_indexer_loss(
        self, attention: Attention, stats: Stats, indexer: Indexer, index_stats: Stats, ranges: Tensor
    ) -> Tensor:
        return call_loss(self.dense_loss, attention, indexer, ranges, None, *stats, *index_stats)


def _attend(operator: Callable[..., Triple], attention: Attention, value: Tensor, keys: Tensor) -> tuple[Tensor, Stats]:
    query, key, query_rope, key_rope, scale = attention
    output, *stats = operator(query, query_rope, key, key_rope, None if value is key else value, keys, scale)
    return output, Stats(*stats)


def call_loss(operator: Callable[..., Results], attention: Attention, indexer: Indexer, *rest: Tensor | None) -> Tensor:
    """`rest` are the fields of a `LossProblem` from `ranges` on."""
    query, key, query_rope, key_rope, scale = attention
    with_gradients = torch.is_grad_enabled() and any(t.requires_grad for t in indexer)
    return operator(*indexer, with_gradients, query, query_rope, torch.cat([key, key_rope], 2), scale, *rest)[0]
