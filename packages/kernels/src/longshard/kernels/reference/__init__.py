"""The definition of each operator, with whole score matrices and masks. Memory is quadratic; autograd does the rest."""

import torch
from torch import Tensor

from ..backend import Attention, AttentionOutputs, Expansions, Indexer, Stats, Teacher, wide_dtype


def lightning_indexer(indexer: Indexer, ranges: Tensor, topk: int) -> Tensor:
    keys = len(indexer.key)
    scores = _index_scores(indexer).masked_fill(~_in_range(ranges, indexer.key), -torch.inf)
    scores = torch.nn.functional.pad(scores, (0, topk), value=-torch.inf)
    best, rows = (t[:, :topk] for t in scores.sort(dim=1, descending=True, stable=True))
    rows = rows.masked_fill(best == -torch.inf, keys).sort(1).values
    return rows.masked_fill(rows == keys, -1).int()


def sparse_attention(
    attention: Attention, value: Tensor, indices: Tensor, ranges: Tensor | None, with_target: bool
) -> AttentionOutputs:
    return _attend(attention, value, _selected(indices, attention.key), indices if with_target else None)


def sparse_indexer_loss(
    attention: Attention, teacher: Teacher, indexer: Indexer, indices: Tensor, ranges: Tensor | None
) -> Tensor:
    return _divergence(attention, teacher, indexer, indices, ranges)


def dense_attention(attention: Attention, value: Tensor, ranges: Tensor) -> AttentionOutputs:
    return _attend(attention, value, _in_range(ranges, attention.key))


def indexer_softmax_stats(indexer: Indexer, ranges: Tensor) -> Stats:
    return _softmax(_index_scores(indexer), _in_range(ranges, indexer.key))[1]


def dense_indexer_loss(
    attention: Attention, teacher: Teacher, indexer: Indexer, index_stats: Stats, ranges: Tensor
) -> Tensor:
    return _divergence(attention, teacher, indexer, None, ranges)


def latent_attention(
    attention: Attention, expansions: Expansions, indices: Tensor | None, ranges: Tensor | None, with_target: bool
) -> AttentionOutputs:
    value = torch.tensordot(attention.key[:, 0], expansions.value, 1)
    visible = _visible(indices, ranges, value)
    return _attend(_expanded(attention, expansions), value, visible, indices if with_target else None)


def latent_indexer_loss(
    attention: Attention,
    expansions: Expansions,
    teacher: Teacher,
    indexer: Indexer,
    indices: Tensor | None,
    ranges: Tensor | None,
) -> Tensor:
    return _divergence(_expanded(attention, expansions), teacher, indexer, indices, ranges)


def _expanded(attention: Attention, expansions: Expansions) -> Attention:
    key = torch.tensordot(attention.key[:, 0], expansions.key, 1)
    return attention._replace(key=key, key_rope=attention.key_rope.expand(-1, key.shape[1], -1))


def _visible(indices: Tensor | None, ranges: Tensor | None, key: Tensor) -> Tensor:
    if indices is not None:
        return _selected(indices, key)
    assert ranges is not None
    return _in_range(ranges, key)


def _in_range(ranges: Tensor, key: Tensor) -> Tensor:
    rows, ranges = torch.arange(len(key), device=key.device), ranges.to(key.device)
    return (ranges[:, :1] <= rows) & (rows < ranges[:, 1:])


def _selected(indices: Tensor, key: Tensor) -> Tensor:
    # Shifted by one, so that -1 marks a spare column and never the last key.
    visible = key.new_zeros(len(indices), len(key) + 1, dtype=torch.bool)
    return visible.scatter(1, indices.long() + 1, True)[:, 1:]


def _index_scores(indexer: Indexer) -> Tensor:
    # Rounded once, at the end, so that equal keys tie wherever they lie in the product.
    query, key, weights = (t.double() for t in indexer)
    return (weights[..., None] * (query @ key.T).relu()).sum(1).to(wide_dtype(indexer.query))


def _for_each_head(key_side: Tensor, heads: int) -> Tensor:
    return key_side.to(wide_dtype(key_side)).repeat_interleave(heads // key_side.shape[1], 1)


def _logits(attention: Attention) -> Tensor:
    query = torch.cat([attention.query, attention.query_rope], 2)
    key = _for_each_head(torch.cat([attention.key, attention.key_rope], 2), query.shape[1])
    return attention.scale * torch.einsum("snd,tnd->snt", query.to(key.dtype), key)


def _softmax(logits: Tensor, visible: Tensor) -> tuple[Tensor, Stats]:
    """Probabilities over the visible keys, and their statistics; all zero where none is visible."""
    logits = logits.masked_fill(~visible, -torch.inf)
    row_max = torch.nn.functional.pad(logits.detach(), (0, 1), value=-torch.inf).amax(-1)
    row_max = row_max.masked_fill(~visible.any(-1), 0)
    weights = (logits - row_max[..., None]).exp()
    row_sum = weights.sum(-1)
    return weights / row_sum.masked_fill(row_sum == 0, 1)[..., None], Stats(row_max, row_sum)


def _attend(attention: Attention, value: Tensor, visible: Tensor, slots: Tensor | None = None) -> AttentionOutputs:
    probabilities, stats = _softmax(_logits(attention), visible[:, None])
    output = torch.einsum("snt,tnd->snd", probabilities, _for_each_head(value, attention.query.shape[1]))
    by_key = torch.nn.functional.pad(probabilities.detach().mean(1), (1, 0))
    return AttentionOutputs(
        output.to(value.dtype), stats, None if slots is None else by_key.gather(1, slots.long() + 1)
    )


def _target(attention: Attention, teacher: Teacher, indices: Tensor | None, visible: Tensor) -> Tensor:
    """`[S, T]`."""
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
    attention: Attention, teacher: Teacher, indexer: Indexer, indices: Tensor | None, ranges: Tensor | None
) -> Tensor:
    visible = _visible(indices, ranges, attention.key)
    target = _target(attention, teacher, indices, visible)
    scores = _index_scores(indexer)
    log_predicted = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).log_softmax(1)
    return (torch.xlogy(target, target) - target * log_predicted).sum()
