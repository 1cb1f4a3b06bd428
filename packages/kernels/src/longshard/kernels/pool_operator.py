"""The warm-up loss of an indexer that selects pools of tokens, as in Qwen's and GLM's hybrids.

Selection, attention and the sparse loss need no operators of their own: they take a pool's key, or its tokens' rows.
"""

from torch import Tensor

from .arguments import CallContext, require_count
from .backend import CallKind, Expansions, PoolInputs
from .choice import dispatch
from .pooled_loss import pool_ranges


def pooled_indexer_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    *,
    pool_size: int,
    scale: float,
    key_ranges: Tensor,
    key_expansion: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Compute `KL(target || softmax(index scores))` over the complete pools in each query's key range.

    Pools count from the start of a range. A pool's target is the largest of its tokens' probabilities, after those
    were averaged over the heads, and a query's targets are then normalized. A query without a complete pool adds 0.

    Args:
        query: `[B, S, N, D]`, attention's query.
        key: `[B, T, G, D]`, attention's key. With `key_expansion`, it is the latent `[B, T, 1, C]`.
        query_index: `[B, S, I, E]`, the indexer's query.
        key_index: `[B, T // pool_size, 1, E]`, the pools' keys. The pool that begins at key `t` has the row
            `t // pool_size`, which no other document's pool can have.
        weights: `[B, S, I]`, the weights of the indexer's heads.
        softmax_max: `[B, G, S, N / G]`, from dense attention on the same arguments.
        softmax_sum: `[B, G, S, N / G]`, from the same call.
        query_rope: `[B, S, N, R]`, an optional second part of the query.
        key_rope: `[B, T, G, R]`, given if `query_rope` is.
        pool_size: The number of tokens in a pool.
        scale: The factor of the logits.
        key_ranges: `[S, 2]` or `[B, S, 2]`: the keys `[start, end)` that each query sees.
        key_expansion: In latent attention, `[C, N, D]`: the matrices that make each head's key from the latent.
        backend: A backend's name. `None` picks the fastest one that supports the call.

    Returns:
        The scalar loss, summed over the queries. Only `query_index`, `key_index` and `weights` get its gradient.

    Raises:
        ValueError: If an argument has a wrong shape, dtype or value, or the named backend cannot run the call.
    """
    require_count("pool_size", pool_size, 1)
    call, pooled = CallContext(query, key), CallContext(query_index, key_index)
    attention = call.attention(query, key, query_rope, key_rope, scale, latent=key_expansion is not None).detach()
    teacher, ranges = call.teacher(attention, (softmax_max, softmax_sum), None), call.ranges(key_ranges)
    if query_index.shape[:-2] != query.shape[:-2] or key_index.shape[-3] != key.shape[-3] // pool_size:
        raise ValueError(
            f"The indexer needs attention's queries, and {key.shape[-3] // pool_size} keys for its pools, but its "
            f"query is {list(query_index.shape)} and its key {list(key_index.shape)}."
        )
    indexer = pooled.indexer(query_index, key_index, weights)
    pools, expansions = PoolInputs(pool_size, pooled.ranges(pool_ranges(key_ranges, pool_size))), None
    if key_expansion is not None:
        matrices = call.expansion("key_expansion", key_expansion.detach(), attention, query.shape[-1])
        expansions = Expansions(matrices, matrices[..., :0], should_expand=False)
    kind = CallKind.of("pooled_indexer_loss", attention, indexer=indexer)._replace(pool_size=pool_size)
    with dispatch(backend, kind, ranges) as kernels:
        return kernels.pooled_indexer_loss(attention, expansions, teacher.stats, indexer, ranges, pools)
