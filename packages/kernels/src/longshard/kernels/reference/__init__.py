"""The `reference` backend: each operator's definition, with whole score matrices and masks.

Its memory is quadratic in the length, and autograd derives its gradients. `backend.Backend` describes the arguments.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backend import (
    AttentionInputs,
    AttentionOutputs,
    BlockBudget,
    BlockIndexerInputs,
    DeltaInputs,
    Expansions,
    IndexerInputs,
    PoolInputs,
    SoftmaxStats,
    Teacher,
    accumulation_dtype,
    state_shape,
)


def lightning_indexer(indexer: IndexerInputs, ranges: Tensor, topk: int) -> Tensor:
    """Sort all index scores, and keep each query's first `topk` keys."""
    return _best(_index_scores(indexer).masked_fill(~_in_range(ranges, indexer.key), -torch.inf), topk).int()


def sparse_attention(
    attention: AttentionInputs, value: Tensor, indices: Tensor, ranges: Tensor | None, with_target: bool
) -> AttentionOutputs:
    """Attend under the mask of the selected keys."""
    return _attend(attention, value, _selected(indices, attention.key), indices if with_target else None)


def sparse_indexer_loss(
    attention: AttentionInputs, teacher: Teacher, indexer: IndexerInputs, indices: Tensor, ranges: Tensor | None
) -> Tensor:
    """Compute the KL divergence under the mask of the selected keys."""
    return _divergence(attention, teacher, indexer, _selected(indices, attention.key), indices)


def dense_attention(attention: AttentionInputs, value: Tensor, ranges: Tensor) -> AttentionOutputs:
    """Attend under the mask of the key ranges."""
    return _attend(attention, value, _in_range(ranges, attention.key))


def indexer_softmax_stats(indexer: IndexerInputs, ranges: Tensor) -> SoftmaxStats:
    """Compute the statistics of the index scores' softmax under the mask of the key ranges."""
    return _softmax(_index_scores(indexer), _in_range(ranges, indexer.key))[1]


def dense_indexer_loss(
    attention: AttentionInputs, teacher: Teacher, indexer: IndexerInputs, index_stats: SoftmaxStats, ranges: Tensor
) -> Tensor:
    """Compute the KL divergence under the mask of the key ranges. The given statistics are not needed."""
    return _divergence(attention, teacher, indexer, _in_range(ranges, attention.key))


def pooled_indexer_loss(
    attention: AttentionInputs,
    expansions: Expansions | None,
    stats: SoftmaxStats,
    indexer: IndexerInputs,
    ranges: Tensor,
    pools: PoolInputs,
) -> Tensor:
    """Hand each key's probability to its pool, which keeps the largest. The given statistics are not needed."""
    attention = attention if expansions is None else expansions.expand_keys(attention)
    key, visible = attention.key, _in_range(pools.ranges, indexer.key)
    by_key = _target(attention, Teacher(stats), None, _in_range(ranges, key))
    start, first_pool = (each.to(key.device, torch.int64)[:, :1] for each in (ranges, pools.ranges))
    pool_of = (first_pool + (torch.arange(len(key), device=key.device) - start) // pools.size).clamp(0, len(key))
    peaks = by_key.new_zeros(len(by_key), len(key) + 1).scatter_reduce(1, pool_of, by_key, "amax")
    target = torch.nn.functional.normalize(peaks[:, : len(indexer.key)] * visible, p=1, eps=1e-37)
    return _summed_divergence(target, _index_scores(indexer), visible)


def delta_rule(
    inputs: DeltaInputs, initial: Tensor | None, lengths: Sequence[int], with_state: bool
) -> tuple[Tensor, Tensor | None]:
    """Update the state one token at a time."""
    tokens = zip(*(each.unbind() for each in inputs.by_value_head(accumulation_dtype(inputs.value))), strict=True)
    outputs, finals = [], []
    for number, length in enumerate(lengths):
        state = inputs.beta.new_zeros(state_shape(inputs)) if initial is None else initial[number]
        for _ in range(length):
            query, key, value, log_decay, beta = next(tokens)
            state = log_decay.exp()[:, :, None] * state
            written = beta[:, None] * (value - torch.einsum("nd,ndv->nv", key, state))
            state = state + key[:, :, None] * written[:, None]
            outputs.append(torch.einsum("nd,ndv->nv", query, state))
        finals.append(state)
    return torch.stack(outputs).to(inputs.value.dtype), torch.stack(finals) if with_state else None


def block_indexer(indexer: BlockIndexerInputs, ranges: Tensor, budget: BlockBudget) -> Tensor:
    """Pool all index scores by block, raise the latest blocks above the others, and sort."""
    (block_size, blocks, local_blocks), key = budget, indexer.key
    scores = _block_scores(indexer).masked_fill(~_in_range(ranges, key)[:, None], -torch.inf)
    start, end = ranges.to(key.device, torch.int64)[:, None].split(1, 2)
    block_of = (torch.arange(len(key), device=key.device) - start).clamp_min(0) // block_size
    pooled = torch.full_like(scores, -torch.inf).scatter_reduce(2, block_of.expand_as(scores), scores, "amax")
    from_last = (end - 1 - start) // block_size - torch.arange(len(key), device=key.device)
    best = _best(pooled.masked_fill((from_last >= 0) & (from_last < local_blocks), torch.inf), blocks)
    return torch.where(best < 0, -1, start + best * block_size).int()


def block_attention(
    attention: AttentionInputs, value: Tensor, indices: Tensor, ranges: Tensor, block_size: int
) -> AttentionOutputs:
    """Attend under each key head's mask of the selected blocks."""
    probabilities, stats = _block_softmax(attention, _in_blocks(indices, ranges, block_size, attention.key))
    return AttentionOutputs(_weighted_values(probabilities, value), stats)


def block_indexer_loss(
    attention: AttentionInputs,
    stats: SoftmaxStats,
    indexer: BlockIndexerInputs,
    indices: Tensor | None,
    ranges: Tensor,
    block_size: int,
) -> Tensor:
    """Compute the KL divergence under each key head's mask. The given statistics are not needed."""
    visible, key_heads = _in_blocks(indices, ranges, block_size, attention.key), attention.key.shape[1]
    target = _block_softmax(attention, visible)[0].unflatten(1, (key_heads, -1)).mean(2)
    return _summed_divergence(target, _block_scores(indexer), visible) / key_heads


def _best(scores: Tensor, count: int) -> Tensor:
    """Return the columns of the `count` highest scores above -inf, ascending, then -1. Ties go to the earlier one."""
    width = scores.shape[-1]
    scores = torch.nn.functional.pad(scores, (0, count), value=-torch.inf)
    best, columns = (t[..., :count] for t in scores.sort(dim=-1, descending=True, stable=True))
    columns = columns.masked_fill(best == -torch.inf, width).sort(-1).values
    return columns.masked_fill(columns == width, -1)


def _in_blocks(indices: Tensor | None, ranges: Tensor, block_size: int, key: Tensor) -> Tensor:
    """Return the mask `[S, G, T]` of the keys that are visible and, if there are indices, in a selected block."""
    visible = _in_range(ranges, key)[:, None].expand(-1, key.shape[1], -1)
    if indices is None:
        return visible
    rows, start = torch.arange(len(key), device=key.device), ranges.to(key.device)[:, None, :1]
    begins_block = _selected(indices.flatten(0, 1), key).view(visible.shape)
    first_of_own_block = (rows - (rows - start) % block_size).clamp_min(0)
    return visible & begins_block.gather(2, first_of_own_block.expand_as(visible))


def _block_scores(indexer: BlockIndexerInputs) -> Tensor:
    return (indexer.query.double() @ indexer.key.double().T).to(accumulation_dtype(indexer.query))


def _block_softmax(attention: AttentionInputs, visible: Tensor) -> tuple[Tensor, SoftmaxStats]:
    return _softmax(_logits(attention), visible.repeat_interleave(attention.query.shape[1] // visible.shape[1], 1))


def _weighted_values(probabilities: Tensor, value: Tensor) -> Tensor:
    return torch.einsum("snt,tnd->snd", probabilities, _for_each_head(value, probabilities.shape[1])).to(value.dtype)


def _in_range(ranges: Tensor, key: Tensor) -> Tensor:
    rows, ranges = torch.arange(len(key), device=key.device), ranges.to(key.device)
    return (ranges[:, :1] <= rows) & (rows < ranges[:, 1:])


def _selected(indices: Tensor, key: Tensor) -> Tensor:
    # Shifted by one, so that -1 marks a spare column and never the last key.
    visible = key.new_zeros(len(indices), len(key) + 1, dtype=torch.bool)
    return visible.scatter(1, indices.long() + 1, True)[:, 1:]


def _index_scores(indexer: IndexerInputs) -> Tensor:
    # The scores are rounded only at the end, so that equal keys tie wherever they lie in the matmul.
    query, key, weights = (t.double() for t in indexer)
    return (weights[..., None] * (query @ key.T).relu()).sum(1).to(accumulation_dtype(indexer.query))


def _for_each_head(key_side: Tensor, heads: int) -> Tensor:
    return key_side.to(accumulation_dtype(key_side)).repeat_interleave(heads // key_side.shape[1], 1)


def _logits(attention: AttentionInputs) -> Tensor:
    query = torch.cat([attention.query, attention.query_rope], 2)
    key = _for_each_head(torch.cat([attention.key, attention.key_rope], 2), query.shape[1])
    return attention.scale * torch.einsum("snd,tnd->snt", query.to(key.dtype), key)


def _softmax(logits: Tensor, visible: Tensor) -> tuple[Tensor, SoftmaxStats]:
    """Return the probabilities over the visible keys, and their statistics. All are 0 if no key is visible."""
    logits = logits.masked_fill(~visible, -torch.inf)
    row_max = torch.nn.functional.pad(logits.detach(), (0, 1), value=-torch.inf).amax(-1)
    row_max = row_max.masked_fill(~visible.any(-1), 0)
    exponentials = (logits - row_max[..., None]).exp()
    row_sum = exponentials.sum(-1)
    return exponentials / row_sum.masked_fill(row_sum == 0, 1)[..., None], SoftmaxStats(row_max, row_sum)


def _attend(
    attention: AttentionInputs, value: Tensor, visible: Tensor, slots: Tensor | None = None
) -> AttentionOutputs:
    probabilities, stats = _softmax(_logits(attention), visible[:, None])
    by_key = torch.nn.functional.pad(probabilities.detach().mean(1), (1, 0))
    return AttentionOutputs(
        _weighted_values(probabilities, value), stats, None if slots is None else by_key.gather(1, slots.long() + 1)
    )


def _target(attention: AttentionInputs, teacher: Teacher, indices: Tensor | None, visible: Tensor) -> Tensor:
    """Return the distribution `[S, T]` that the indexer should predict."""
    if teacher.target is not None:
        assert indices is not None
        by_key = teacher.target.new_zeros(len(visible), 1 + visible.shape[1])
        return by_key.scatter(1, indices.long() + 1, teacher.target)[:, 1:]
    probabilities = _softmax(_logits(attention), visible[:, None])[0]
    return (
        probabilities.mean(1)
        if teacher.head_weights is None
        else (teacher.head_weights[..., None] * probabilities).sum(1)
    )


def _divergence(
    attention: AttentionInputs, teacher: Teacher, indexer: IndexerInputs, visible: Tensor, indices: Tensor | None = None
) -> Tensor:
    return _summed_divergence(_target(attention, teacher, indices, visible), _index_scores(indexer), visible)


def _summed_divergence(target: Tensor, scores: Tensor, visible: Tensor) -> Tensor:
    log_predicted = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).log_softmax(-1)
    return (torch.xlogy(target, target) - target * log_predicted).sum()
