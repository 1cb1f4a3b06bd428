"""The `torch` backend: plain torch calls on one tile at a time, on any device, tuned for a CPU.

Half-precision inputs are widened a tile at a time, so every product and sum is in fp32 or wider.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..backend import Attention, Indexer, Stats
from . import dense, losses, selection, sparse
from .attention_ops import Triple


def lightning_indexer(indexer: Indexer, ranges: Tensor, topk: int) -> Tensor:
    indices: Tensor = selection.select(*indexer, ranges, topk)
    return indices


def sparse_attention(attention: Attention, value: Tensor, indices: Tensor) -> tuple[Tensor, Stats]:
    return _attend(sparse.attend, attention, value, indices)


def sparse_indexer_loss(attention: Attention, stats: Stats, indexer: Indexer, indices: Tensor) -> Tensor:
    # A tile holds whole rows, and their fused softmax is faster than one rebuilt from `stats`.
    return _loss(losses.sparse_loss, attention, indexer, indices)


def dense_attention(attention: Attention, value: Tensor, ranges: Tensor) -> tuple[Tensor, Stats]:
    return _attend(dense.attend, attention, value, ranges)


def indexer_softmax_stats(indexer: Indexer, ranges: Tensor) -> Stats:
    return Stats(*selection.softmax_stats(*indexer, ranges))


def dense_indexer_loss(
    attention: Attention, stats: Stats, indexer: Indexer, index_stats: Stats, ranges: Tensor
) -> Tensor:
    return _loss(losses.dense_loss, attention, indexer, ranges, *stats, *index_stats)


def _attend(operator: Callable[..., Triple], attention: Attention, value: Tensor, keys: Tensor) -> tuple[Tensor, Stats]:
    query, key, query_rope, key_rope, scale = attention
    output, *stats = operator(query, query_rope, key, key_rope, None if value is key else value, keys, scale)
    return output, Stats(*stats)


def _loss(
    operator: Callable[..., losses.Results], attention: Attention, indexer: Indexer, keys: Tensor, *stats: Tensor
) -> Tensor:
    query, key, query_rope, key_rope, scale = attention
    with_gradients = torch.is_grad_enabled() and any(t.requires_grad for t in indexer)
    return operator(*indexer, with_gradients, query, query_rope, torch.cat([key, key_rope], 2), keys, scale, *stats)[0]
