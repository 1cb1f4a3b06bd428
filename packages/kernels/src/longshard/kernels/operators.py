"""The six operators.

Shapes are given with the batch dimension `B` (BSND); leave it out of every tensor for TND. `S` counts queries, `T`
keys, `N` heads, `G` key heads and `I` indexer heads.

`key_ranges` is `[S, 2]` or `[B, S, 2]`: the keys `[start, end)` that each query sees. `None` means causal, and needs
`S == T`. For the two operators that take top-k indices it is optional, and must be what `lightning_indexer` was given;
only the `npu` backend needs it.

`backend` is `"reference"`, `"torch"`, `"triton"` or `"npu"`; `None` picks the fastest that supports the call.
"""

import torch
from torch import Tensor

from .arguments import Call
from .backend import Shape
from .choice import running


def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    topk: int,
    key_ranges: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Each query's `topk` keys by the score `sum over heads of weight * relu(query . key)`. Ties go to the earlier key.

    query `[B, S, I, D]`, key `[B, T, 1, D]`, weights `[B, S, I]`. Returns int32 `[B, S, 1, topk]`: key rows, ascending,
    then -1 for each unused slot.
    """
    if isinstance(topk, float) or topk < 1:
        raise ValueError(f"topk must be an integer of at least 1, not {topk}.")
    call = Call(query, key)
    indexer, ranges = call.indexer(query, key, weights), call.ranges(key_ranges)
    shape = Shape.of("lightning_indexer", indexer=indexer, topk=topk)
    with running(backend, shape, ranges) as kernels, torch.no_grad():
        return call.indices_result(kernels.lightning_indexer(indexer, ranges, topk))


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    topk_indices: Tensor,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    *,
    scale: float,
    key_ranges: Tensor | None = None,
    return_lse: bool = False,
    return_target: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, ...]:
    """Attention over each query's selected keys, with the logits `scale * (query . key + query_rope . key_rope)`.

    query, query_rope `[B, S, N, _]`; key, value, key_rope `[B, T, G, _]`. A `value` that is `key` itself is read once.
    Returns the output `[B, S, N, _]`, and `softmax_max` and `softmax_sum` `[B, G, S, N / G]`, which carry no gradient.
    A query without keys gives zeros.
    """
    call = Call(query, key)
    attention = call.attention(query, key, query_rope, key_rope, scale)
    value, (indices, ranges) = call.value(value, key, attention), call.chosen(topk_indices, key_ranges)
    shape = Shape.of("sparse_attention", attention, value, topk=indices.shape[1])
    with running(backend, shape._replace(lse=return_lse, target=return_target), ranges) as kernels:
        return call.attention_result(
            kernels.sparse_attention(attention, value, indices, ranges, return_target), return_lse
        )


def sparse_indexer_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    topk_indices: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    *,
    scale: float,
    key_ranges: Tensor | None = None,
    head_weights: Tensor | None = None,
    target: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`KL(attention averaged over heads || softmax(index scores))` over the selected keys, summed over queries.

    The statistics are `sparse_attention`'s for the same arguments. Only `query_index`, `key_index` and `weights` get
    gradients.
    """
    call = Call(query, key)
    attention = call.attention(query, key, query_rope, key_rope, scale).detach()
    indices, ranges = call.chosen(topk_indices, key_ranges)
    teacher = call.teacher(attention, (softmax_max, softmax_sum), head_weights, target, indices)
    indexer = call.indexer(query_index, key_index, weights)
    shape = Shape.of("sparse_indexer_loss", attention, indexer=indexer, topk=indices.shape[1]).taught_by(teacher)
    with running(backend, shape, ranges) as kernels:
        return kernels.sparse_indexer_loss(attention, teacher, indexer, indices, ranges)


def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    *,
    scale: float,
    key_ranges: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, ...]:
    """As `sparse_attention`, over each query's whole key range.

    The key side may have any number of heads `G` that divides `N`. The statistics are `[B, G, S, N / G]`.
    """
    call = Call(query, key)
    attention = call.attention(query, key, query_rope, key_rope, scale)
    value, ranges = call.value(value, key, attention), call.ranges(key_ranges)
    shape = Shape.of("dense_attention", attention, value)._replace(lse=return_lse)
    with running(backend, shape, ranges) as kernels:
        return call.attention_result(kernels.dense_attention(attention, value, ranges), return_lse)


def indexer_softmax_stats(
    query: Tensor, key: Tensor, weights: Tensor, *, key_ranges: Tensor | None = None, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """The maximum index score of each query's key range, and the sum of `exp(score - maximum)`, both `[B, 1, S]`."""
    call = Call(query, key)
    indexer, ranges = call.indexer(query, key, weights), call.ranges(key_ranges)
    shape = Shape.of("indexer_softmax_stats", indexer=indexer)
    with running(backend, shape, ranges) as kernels, torch.no_grad():
        return call.index_stats_result(kernels.indexer_softmax_stats(indexer, ranges))


def dense_indexer_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    softmax_max_index: Tensor,
    softmax_sum_index: Tensor,
    scale: float,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    *,
    key_ranges: Tensor | None = None,
    head_weights: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """As `sparse_indexer_loss`, over each query's whole key range.

    The statistics are those of `dense_attention` and `indexer_softmax_stats` for the same arguments.
    """
    call = Call(query, key)
    attention = call.attention(query, key, query_rope, key_rope, scale).detach()
    teacher = call.teacher(attention, (softmax_max, softmax_sum), head_weights)
    index_stats = call.index_stats(softmax_max_index, softmax_sum_index)
    indexer, ranges = call.indexer(query_index, key_index, weights), call.ranges(key_ranges)
    shape = Shape.of("dense_indexer_loss", attention, indexer=indexer).taught_by(teacher)
    with running(backend, shape, ranges) as kernels:
        return kernels.dense_indexer_loss(attention, teacher, indexer, index_stats, ranges)
