"""The three operators that select whole blocks of keys, for each key head.

Blocks count from the start of a query's key range. A block is named by its first key row, and covers the rows
`[first, min(first + block_size, end of the range))`. The package's docstring explains the letters in the shapes.
"""

import torch
from torch import Tensor

from .arguments import CallContext, require_count
from .backend import BlockBudget, CallKind
from .choice import dispatch


def block_indexer(
    query: Tensor,
    key: Tensor,
    *,
    block_size: int,
    blocks: int,
    local_blocks: int = 1,
    key_ranges: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Select blocks for each query and key head. A block's score is the largest `query . key` of its visible keys.

    Args:
        query: `[B, S, G, E]`, the indexer's query, with one head for each of attention's key heads.
        key: `[B, T, 1, E]`, the indexer's key.
        block_size: The number of keys in a block.
        blocks: How many blocks each query selects for each key head.
        local_blocks: How many of these are the query's latest blocks, whatever their scores.
        key_ranges: `[S, 2]` or `[B, S, 2]`: the keys `[start, end)` that each query sees. `None` is causal.
        backend: A backend's name. `None` picks the fastest one that supports the call.

    Returns:
        int32 `[B, S, G, blocks]`: the first key row of each block, ascending, then -1 for each unused slot. Ties go to
        the earlier block.

    Raises:
        ValueError: If an argument has a wrong shape, dtype or value, or the named backend cannot run the call.
    """
    require_count("block_size", block_size, 1)
    require_count("blocks", blocks, 1)
    require_count("local_blocks", local_blocks, 0)
    if local_blocks > blocks:
        raise ValueError(f"The {local_blocks} local_blocks count among the blocks, of which there are only {blocks}.")
    call = CallContext(query, key)
    indexer, ranges = call.block_indexer(query, key), call.ranges(key_ranges)
    kind = CallKind.of("block_indexer", indexer=indexer)
    kind = kind._replace(block_size=block_size, blocks=blocks, local_blocks=local_blocks)
    with dispatch(backend, kind, ranges) as kernels, torch.no_grad():
        return call.blocks_result(kernels.block_indexer(indexer, ranges, BlockBudget(block_size, blocks, local_blocks)))


def block_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_indices: Tensor,
    *,
    block_size: int,
    scale: float,
    key_ranges: Tensor | None = None,
    check_indices: bool = True,
    backend: str | None = None,
) -> tuple[Tensor, ...]:
    """Attend to the visible keys of the selected blocks, with the logits `scale * query . key`.

    Args:
        query: `[B, S, N, D]`, attention's query.
        key: `[B, T, G, D]`, attention's key. `G` must divide `N`.
        value: `[B, T, G, V]`, attention's value.
        block_indices: `[B, S, G, blocks]`: the first key row of each block, ascending, then -1 for each unused slot.
        block_size: The number of keys in a block.
        scale: The factor of the logits.
        key_ranges: The ranges that `block_indexer` was given. `None` is causal.
        check_indices: Whether to check the values of `block_indices`, for which an NPU's host must wait. Turn it off
            only for what `block_indexer` returned for these `key_ranges`.
        backend: A backend's name. `None` picks the fastest one that supports the call.

    Returns:
        The output `[B, S, N, V]`, then `softmax_max` and `softmax_sum` `[B, G, S, N / G]`, which carry no gradient. A
        query without keys gives zeros in all three.

    Raises:
        ValueError: If an argument has a wrong shape, dtype or value, or the named backend cannot run the call.
    """
    require_count("block_size", block_size, 1)
    call = CallContext(query, key)
    attention = call.attention(query, key, None, None, scale)
    value, ranges = call.value(value, key, attention), call.ranges(key_ranges)
    indices = call.blocks(block_indices, ranges, block_size, check_indices)
    kind = CallKind.of("block_attention", attention, value)._replace(block_size=block_size, blocks=indices.shape[2])
    with dispatch(backend, kind, ranges) as kernels:
        outputs = kernels.block_attention(attention, value, indices, ranges, block_size)
        return call.attention_result(outputs, with_lse=False)


def block_indexer_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    block_indices: Tensor | None,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    *,
    block_size: int,
    scale: float,
    key_ranges: Tensor | None = None,
    check_indices: bool = True,
    backend: str | None = None,
) -> Tensor:
    """Compute `KL(attention averaged over a key head's query heads || softmax(query_index . key_index))`.

    Both distributions are over the single keys of the selected blocks.

    Args:
        query: `[B, S, N, D]`, attention's query.
        key: `[B, T, G, D]`, attention's key. `G` must divide `N`.
        query_index: `[B, S, G, E]`, the indexer's query, already multiplied by any scale.
        key_index: `[B, T, 1, E]`, the indexer's key.
        block_indices: `[B, S, G, blocks]`, as for `block_attention`. `None` means all visible keys, as in the warm-up.
        softmax_max: `[B, G, S, N / G]`, from `block_attention` on the same arguments, or else from `dense_attention`.
        softmax_sum: `[B, G, S, N / G]`, from the same call.
        block_size: The number of keys in a block.
        scale: The factor of attention's logits.
        key_ranges: The ranges that attention was given. `None` is causal.
        check_indices: Whether to check the values of `block_indices`, for which an NPU's host must wait. Turn it off
            only for what `block_indexer` returned for these `key_ranges`.
        backend: A backend's name. `None` picks the fastest one that supports the call.

    Returns:
        The scalar loss, averaged over the key heads and summed over the queries. Only `query_index` and `key_index`
        get its gradient.

    Raises:
        ValueError: If an argument has a wrong shape, dtype or value, or the named backend cannot run the call.
    """
    require_count("block_size", block_size, 1)
    call = CallContext(query, key)
    attention, ranges = call.attention(query, key, None, None, scale).detach(), call.ranges(key_ranges)
    indices = None if block_indices is None else call.blocks(block_indices, ranges, block_size, check_indices)
    stats = call.teacher(attention, (softmax_max, softmax_sum), head_weights=None).stats
    indexer = call.block_indexer(query_index, key_index, heads=attention.key.shape[1])
    kind = CallKind.of("block_indexer_loss", attention, indexer=indexer)
    kind = kind._replace(block_size=block_size, blocks=0 if indices is None else indices.shape[2])
    with dispatch(backend, kind, ranges) as kernels:
        return kernels.block_indexer_loss(attention, stats, indexer, indices, ranges, block_size)
