"""The six DSA operators. The package's docstring explains the letters in the shapes."""

from typing import Literal

import torch
from torch import Tensor

from .arguments import CallContext
from .backend import CallKind
from .choice import dispatch, returns_target


def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    topk: int,
    key_ranges: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Select each query's `topk` keys by the score `sum over heads of weight * relu(query . key)`.

    Args:
        query: `[B, S, I, E]`, the indexer's query.
        key: `[B, T, 1, E]`, the indexer's key.
        weights: `[B, S, I]`, the weights of the indexer's heads.
        topk: How many keys each query selects.
        key_ranges: `[S, 2]` or `[B, S, 2]`: the keys `[start, end)` that each query sees. `None` is causal.
        backend: A backend's name. `None` picks the fastest one that supports the call.

    Returns:
        int32 `[B, S, 1, topk]`: key rows, ascending, then -1 for each unused slot. Ties go to the earlier key.

    Raises:
        ValueError: If an argument has a wrong shape, dtype or value, or the named backend cannot run the call.
    """
    if isinstance(topk, float) or topk < 1:
        raise ValueError(f"topk must be an integer of at least 1, not {topk}.")
    call = CallContext(query, key)
    indexer, ranges = call.indexer(query, key, weights), call.ranges(key_ranges)
    kind = CallKind.of("lightning_indexer", indexer=indexer, topk=topk)
    with dispatch(backend, kind, ranges) as kernels, torch.no_grad():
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
    return_target: bool | Literal["auto"] = False,
    check_indices: bool = True,
    backend: str | None = None,
) -> tuple[Tensor, ...]:
    """Attend to each query's selected keys, with the logits `scale * (query . key + query_rope . key_rope)`.

    Args:
        query: `[B, S, N, D]`, attention's query.
        key: `[B, T, G, D]`, attention's key. `G` must divide `N`.
        value: `[B, T, G, V]`. If it is `key` itself, it is read once.
        topk_indices: `[B, S, 1, topk]`: each query's distinct key rows, and -1 for an unused slot.
        query_rope: `[B, S, N, R]`, an optional second part of the query.
        key_rope: `[B, T, G, R]`, given if `query_rope` is.
        scale: The factor of the logits.
        key_ranges: The ranges that `lightning_indexer` was given. The `npu` backend needs them, and `triton` is faster
            with them.
        return_lse: Also return the logits' log-sum-exp.
        return_target: Also return the indexer loss's target. `"auto"` does so unless that would rule out the device's
            own kernels, as on Ascend.
        check_indices: Whether to check the values of `topk_indices`, for which an NPU's host must wait. Turn it off
            only for what `lightning_indexer` returned for these `key_ranges`.
        backend: A backend's name. `None` picks the fastest one that supports the call.

    Returns:
        The output `[B, S, N, V]`, then `softmax_max` and `softmax_sum` `[B, G, S, N / G]`, which carry no gradient. A
        query without keys gives zeros in all three. With `return_lse` there follows the log-sum-exp `[B, S, N]`, which
        is differentiable, and -inf for such a query. With `return_target` there follows `[B, S, 1, topk]`: each slot's
        probability, averaged over the heads, without a gradient.

    Raises:
        ValueError: If an argument has a wrong shape, dtype or value, or the named backend cannot run the call.
    """
    call = CallContext(query, key)
    attention = call.attention(query, key, query_rope, key_rope, scale)
    value = call.value(value, key, attention)
    indices, ranges = call.selection(topk_indices, key_ranges, check_indices)
    kind = CallKind.of("sparse_attention", attention, value, topk=indices.shape[1])._replace(lse=return_lse)
    kind = kind._replace(target=returns_target(backend, kind, return_target))
    with dispatch(backend, kind, ranges, indices if check_indices else None) as kernels:
        return call.attention_result(
            kernels.sparse_attention(attention, value, indices, ranges, kind.target), return_lse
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
    check_indices: bool = True,
    backend: str | None = None,
) -> Tensor:
    """Compute `KL(attention averaged over heads || softmax(index scores))` over the selected keys.

    Args:
        query: `[B, S, N, D]`, attention's query.
        key: `[B, T, G, D]`, attention's key. `G` must divide `N`.
        query_index: `[B, S, I, E]`, the indexer's query.
        key_index: `[B, T, 1, E]`, the indexer's key.
        weights: `[B, S, I]`, the weights of the indexer's heads.
        topk_indices: `[B, S, 1, topk]`: each query's distinct key rows, and -1 for an unused slot.
        softmax_max: `[B, G, S, N / G]`, from attention on the same arguments.
        softmax_sum: `[B, G, S, N / G]`, from the same call.
        query_rope: `[B, S, N, R]`, an optional second part of the query.
        key_rope: `[B, T, G, R]`, given if `query_rope` is.
        scale: The factor of the logits.
        key_ranges: The ranges that `lightning_indexer` was given. Only the `npu` backend needs them.
        head_weights: `[B, S, N]`: how much each head counts in the average, if not equally. Only a query's proportions
            matter, and they get no gradient.
        target: `[B, S, 1, topk]`, from attention with `return_target`. The logits are then not computed again.
        check_indices: Whether to check the values of `topk_indices` and `target`, for which an NPU's host must wait.
            Turn it off only for what `lightning_indexer` returned for these `key_ranges`.
        backend: A backend's name. `None` picks the fastest one that supports the call.

    Returns:
        The scalar loss, summed over the queries. Only `query_index`, `key_index` and `weights` get its gradient.

    Raises:
        ValueError: If an argument has a wrong shape, dtype or value, or the named backend cannot run the call.
    """
    call = CallContext(query, key)
    attention = call.attention(query, key, query_rope, key_rope, scale).detach()
    indices, ranges = call.selection(topk_indices, key_ranges, check_indices)
    teacher = call.teacher(attention, (softmax_max, softmax_sum), head_weights, target, indices, check_indices)
    indexer = call.indexer(query_index, key_index, weights)
    kind = CallKind.of("sparse_indexer_loss", attention, indexer=indexer, topk=indices.shape[1]).with_teacher(teacher)
    with dispatch(backend, kind, ranges, indices if check_indices else None) as kernels:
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
    """Attend to each query's whole key range, with the logits `scale * (query . key + query_rope . key_rope)`.

    Args:
        query: `[B, S, N, D]`, attention's query.
        key: `[B, T, G, D]`, attention's key. `G` must divide `N`.
        value: `[B, T, G, V]`. If it is `key` itself, it is read once.
        query_rope: `[B, S, N, R]`, an optional second part of the query.
        key_rope: `[B, T, G, R]`, given if `query_rope` is.
        scale: The factor of the logits.
        key_ranges: `[S, 2]` or `[B, S, 2]`: the keys `[start, end)` that each query sees. `None` is causal.
        return_lse: Also return the logits' log-sum-exp.
        backend: A backend's name. `None` picks the fastest one that supports the call.

    Returns:
        The output `[B, S, N, V]`, then `softmax_max` and `softmax_sum` `[B, G, S, N / G]`, which carry no gradient. A
        query without keys gives zeros in all three. With `return_lse` there follows the log-sum-exp `[B, S, N]`, which
        is differentiable, and -inf for such a query.

    Raises:
        ValueError: If an argument has a wrong shape, dtype or value, or the named backend cannot run the call.
    """
    call = CallContext(query, key)
    attention = call.attention(query, key, query_rope, key_rope, scale)
    value, ranges = call.value(value, key, attention), call.ranges(key_ranges)
    kind = CallKind.of("dense_attention", attention, value)._replace(lse=return_lse)
    with dispatch(backend, kind, ranges) as kernels:
        return call.attention_result(kernels.dense_attention(attention, value, ranges), return_lse)


def indexer_softmax_stats(
    query: Tensor, key: Tensor, weights: Tensor, *, key_ranges: Tensor | None = None, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Compute the statistics of the index scores' softmax over each query's key range.

    Args:
        query: `[B, S, I, E]`, the indexer's query.
        key: `[B, T, 1, E]`, the indexer's key.
        weights: `[B, S, I]`, the weights of the indexer's heads.
        key_ranges: `[S, 2]` or `[B, S, 2]`: the keys `[start, end)` that each query sees. `None` is causal.
        backend: A backend's name. `None` picks the fastest one that supports the call.

    Returns:
        The maximum score and the sum of `exp(score - maximum)`, both `[B, 1, S]` and without a gradient.

    Raises:
        ValueError: If an argument has a wrong shape, dtype or value, or the named backend cannot run the call.
    """
    call = CallContext(query, key)
    indexer, ranges = call.indexer(query, key, weights), call.ranges(key_ranges)
    kind = CallKind.of("indexer_softmax_stats", indexer=indexer)
    with dispatch(backend, kind, ranges) as kernels, torch.no_grad():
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
    """Compute `KL(attention averaged over heads || softmax(index scores))` over each query's whole key range.

    Args:
        query: `[B, S, N, D]`, attention's query.
        key: `[B, T, G, D]`, attention's key. `G` must divide `N`.
        query_index: `[B, S, I, E]`, the indexer's query.
        key_index: `[B, T, 1, E]`, the indexer's key.
        weights: `[B, S, I]`, the weights of the indexer's heads.
        softmax_max: `[B, G, S, N / G]`, from attention on the same arguments.
        softmax_sum: `[B, G, S, N / G]`, from the same call.
        softmax_max_index: `[B, 1, S]`, from `indexer_softmax_stats` on the same arguments.
        softmax_sum_index: `[B, 1, S]`, from the same call.
        scale: The factor of the logits.
        query_rope: `[B, S, N, R]`, an optional second part of the query.
        key_rope: `[B, T, G, R]`, given if `query_rope` is.
        key_ranges: `[S, 2]` or `[B, S, 2]`: the keys `[start, end)` that each query sees. `None` is causal.
        head_weights: `[B, S, N]`: how much each head counts in the average, if not equally. Only a query's proportions
            matter, and they get no gradient.
        backend: A backend's name. `None` picks the fastest one that supports the call.

    Returns:
        The scalar loss, summed over the queries. Only `query_index`, `key_index` and `weights` get its gradient.

    Raises:
        ValueError: If an argument has a wrong shape, dtype or value, or the named backend cannot run the call.
    """
    call = CallContext(query, key)
    attention = call.attention(query, key, query_rope, key_rope, scale).detach()
    teacher = call.teacher(attention, (softmax_max, softmax_sum), head_weights)
    index_stats = call.index_stats(softmax_max_index, softmax_sum_index)
    indexer, ranges = call.indexer(query_index, key_index, weights), call.ranges(key_ranges)
    kind = CallKind.of("dense_indexer_loss", attention, indexer=indexer).with_teacher(teacher)
    with dispatch(backend, kind, ranges) as kernels:
        return kernels.dense_indexer_loss(attention, teacher, indexer, index_stats, ranges)
