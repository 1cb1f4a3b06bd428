"""The operators for multi-head latent attention, which take the compressed keys and the matrices that expand them.

They give the same results as the other operators on expanded keys or absorbed queries, but never hold all of either in
memory. The package's docstring explains the letters in the shapes.
"""

from typing import Literal

from torch import Tensor

from .arguments import CallContext
from .backend import AttentionInputs, CallKind, Expansions, IndexerInputs
from .choice import dispatch, is_preferred, returns_target
from .latent.problem import expansion_is_faster


def latent_attention(
    query: Tensor,
    latent: Tensor,
    key_expansion: Tensor,
    value_expansion: Tensor,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    *,
    scale: float,
    topk_indices: Tensor | None = None,
    key_ranges: Tensor | None = None,
    return_lse: bool = False,
    return_target: bool | Literal["auto"] = False,
    check_indices: bool = True,
    backend: str | None = None,
) -> tuple[Tensor, ...]:
    """Compute sparse or dense attention on a latent, without expanding all its keys and values.

    Head `n` has the keys `latent @ key_expansion[:, n]` and the values `latent @ value_expansion[:, n]`. The logits are
    `scale * (query . key + query_rope . key_rope)`.

    Args:
        query: `[B, S, N, D]`, attention's query.
        latent: `[B, T, 1, C]`, the compressed keys and values.
        key_expansion: `[C, N, D]`, the matrices that make each head's key from the latent.
        value_expansion: `[C, N, V]`, the matrices that make each head's value from the latent.
        query_rope: `[B, S, N, R]`, an optional second part of the query.
        key_rope: `[B, T, 1, R]`, given if `query_rope` is.
        scale: The factor of the logits.
        topk_indices: `[B, S, 1, topk]`: each query's distinct key rows, and -1 for an unused slot. Without it, the call
            is dense.
        key_ranges: `[S, 2]` or `[B, S, 2]`: the keys `[start, end)` that each query sees. `None` is causal. Beside
            `topk_indices`, the `npu` backend needs it, and `triton` is faster with it.
        return_lse: Also return the logits' log-sum-exp.
        return_target: Also return the indexer loss's target. Sparse only. `"auto"` does so unless that would rule out
            the device's own kernels, as on Ascend.
        check_indices: Whether to check the values of `topk_indices`, for which an NPU's host must wait. Turn it off
            only for what `lightning_indexer` returned for these `key_ranges`.
        backend: A backend's name. `None` picks the fastest one that supports the call.

    Returns:
        The output `[B, S, N, V]`, then `softmax_max` and `softmax_sum` `[B, 1, S, N]`, which carry no gradient. A query
        without keys gives zeros in all three. With `return_lse` there follows the log-sum-exp `[B, S, N]`, which is
        differentiable, and -inf for such a query. With `return_target` there follows `[B, S, 1, topk]`: each slot's
        probability, averaged over the heads, without a gradient.

    Raises:
        ValueError: If an argument has a wrong shape, dtype or value, or the named backend cannot run the call.
    """
    call = CallContext(query, latent)
    attention = call.attention(query, latent, query_rope, key_rope, scale, latent=True)
    indices, ranges = call.visible_keys(topk_indices, key_ranges, check_indices)
    expansions = _expansions(call, attention, key_expansion, value_expansion, indices)
    if return_target and indices is None:
        raise ValueError("Only sparse attention returns a target. Pass topk_indices too, or no return_target.")
    kind = _call_kind("attention", attention, expansions, None, indices)._replace(lse=return_lse)
    kind = kind._replace(target=returns_target(backend, kind, return_target))
    with dispatch(backend, kind, ranges, indices if check_indices else None) as kernels:
        outputs = kernels.latent_attention(attention, expansions, indices, ranges, kind.target)
        return call.attention_result(outputs, return_lse)


def latent_indexer_loss(
    query: Tensor,
    latent: Tensor,
    key_expansion: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    *,
    scale: float,
    topk_indices: Tensor | None = None,
    key_ranges: Tensor | None = None,
    head_weights: Tensor | None = None,
    target: Tensor | None = None,
    check_indices: bool = True,
    backend: str | None = None,
) -> Tensor:
    """Compute the sparse or the dense indexer loss for `latent_attention`.

    Args:
        query: `[B, S, N, D]`, attention's query.
        latent: `[B, T, 1, C]`, the compressed keys and values.
        key_expansion: `[C, N, D]`, the matrices that make each head's key from the latent.
        query_index: `[B, S, I, E]`, the indexer's query.
        key_index: `[B, T, 1, E]`, the indexer's key.
        weights: `[B, S, I]`, the weights of the indexer's heads.
        softmax_max: `[B, 1, S, N]`, from `latent_attention` on the same arguments.
        softmax_sum: `[B, 1, S, N]`, from the same call.
        query_rope: `[B, S, N, R]`, an optional second part of the query.
        key_rope: `[B, T, 1, R]`, given if `query_rope` is.
        scale: The factor of the logits.
        topk_indices: `[B, S, 1, topk]`: each query's distinct key rows, and -1 for an unused slot. Without it, the call
            is dense.
        key_ranges: `[S, 2]` or `[B, S, 2]`: the keys `[start, end)` that each query sees. `None` is causal. Beside
            `topk_indices`, only the `npu` backend needs it.
        head_weights: `[B, S, N]`: how much each head counts in the average, if not equally. Only a query's proportions
            matter, and they get no gradient.
        target: `[B, S, 1, topk]`, from attention with `return_target`. The logits are then not computed again. Sparse
            only.
        check_indices: Whether to check the values of `topk_indices` and `target`, for which an NPU's host must wait.
            Turn it off only for what `lightning_indexer` returned for these `key_ranges`.
        backend: A backend's name. `None` picks the fastest one that supports the call.

    Returns:
        The scalar loss, summed over the queries. Only `query_index`, `key_index` and `weights` get its gradient.

    Raises:
        ValueError: If an argument has a wrong shape, dtype or value, or the named backend cannot run the call.
    """
    call = CallContext(query, latent)
    attention = call.attention(query, latent, query_rope, key_rope, scale, latent=True).detach()
    indexer = call.indexer(query_index, key_index, weights)
    indices, ranges = call.visible_keys(topk_indices, key_ranges, check_indices)
    teacher = call.teacher(attention, (softmax_max, softmax_sum), head_weights, target, indices, check_indices)
    expansions = _expansions(call, attention, key_expansion.detach(), None, indices)
    if indices is None and ranges is not None and is_preferred("npu", backend, query.device):
        from .npu import all_keys  # imported late, because no other device needs that package

        # Ascend's dense loss takes only expanded keys. Where those are too wide, its sparse loss may take its place.
        expansions, check_indices = expansions._replace(should_expand=True), False
        absorbed = CallKind.of("sparse_indexer_loss", attention, indexer=indexer).with_teacher(teacher)
        indices = all_keys(absorbed, attention.query.shape[2], ranges)
    kind = _call_kind("indexer_loss", attention, expansions, indexer, indices).with_teacher(teacher)
    with dispatch(backend, kind, ranges, indices if check_indices else None) as kernels:
        return kernels.latent_indexer_loss(attention, expansions, teacher, indexer, indices, ranges)


def _expansions(
    call: CallContext, attention: AttentionInputs, key: Tensor, value: Tensor | None, indices: Tensor | None
) -> Expansions:
    (queries, _, width), rank, rope = attention.query.shape, attention.key.shape[2], attention.key_rope.shape[2]
    key = call.expansion("key_expansion", key, attention, width)
    value = key[..., :0] if value is None else call.expansion("value_expansion", value, attention, None)
    return Expansions(key, value, indices is None and expansion_is_faster(queries, rank, rope, width, value.shape[2]))


def _call_kind(
    operator: str,
    attention: AttentionInputs,
    expansions: Expansions,
    indexer: IndexerInputs | None,
    indices: Tensor | None,
) -> CallKind:
    """Describe the sparse or dense call that runs on each piece of a latent call."""
    prefix, topk = ("dense", 0) if indices is None else ("sparse", indices.shape[1])
    kind = CallKind.of(f"{prefix}_{operator}", attention, indexer=indexer, topk=topk)
    _, heads, width = expansions.key.shape
    if indices is not None and indexer is None:
        return kind._replace(head_width=width, head_value=expansions.value.shape[2])
    if indices is not None or not expansions.should_expand:
        return kind
    return kind._replace(key_heads=heads, width=width, value=expansions.value.shape[2] or None, in_blocks=True)
