"""The six operators on torch_npu's kernels, in their TND form."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..arguments import require
from ..backend import Attention, AttentionOutputs, Expansions, Indexer, Stats, Teacher
from ..custom_ops.losses import LossProblem, Results, call_loss, register_loss
from . import segments
from .segments import VendorCall, vendor_calls

_LOWER_RIGHT = 3
"""The vendor's `sparse_mode` for its causal mask."""


def lightning_indexer(indexer: Indexer, ranges: Tensor, topk: int) -> Tensor:
    parts, device, beyond = [], indexer.key.device, segments.MAX_KEYS
    for call in vendor_calls(ranges):
        queries, keys = _ends(call, device)
        local, _ = torch.ops.npu.npu_lightning_indexer(
            *_index_side(indexer, call),
            actual_seq_lengths_query=queries,
            actual_seq_lengths_key=keys,
            layout_query="TND",
            layout_key="TND",
            sparse_count=topk,
            sparse_mode=_LOWER_RIGHT,
        )
        # The vendor orders them by score. fp32 holds them exactly, and an NPU sorts integers only on its slow cores.
        rows = local[:, 0].float().masked_fill(local[:, 0] < 0, beyond).sort(1).values.int()
        parts.append((rows + call.first_keys(device)).masked_fill(rows == beyond, -1))
    return torch.cat(parts)


def sparse_attention(
    attention: Attention, value: Tensor, indices: Tensor, ranges: Tensor | None, with_target: bool
) -> AttentionOutputs:
    assert ranges is not None
    results = []
    for call, key, key_rope in _with_keys(ranges, attention.key, attention.key_rope):
        queries, keys = _ends(call, key.device)
        output, row_max, row_sum = torch.ops.npu.npu_sparse_flash_attention(
            attention.query[call.rows].contiguous(),
            key,
            key,
            _local_indices(indices, ranges, call),
            attention.scale,
            actual_seq_lengths_query=queries,
            actual_seq_lengths_kv=keys,
            query_rope=attention.query_rope[call.rows].contiguous(),
            key_rope=key_rope,
            layout_query="TND",
            layout_kv="TND",
            sparse_mode=_LOWER_RIGHT,
            attention_mode=2,
            return_softmax_lse=True,
        )
        results.append((output, row_max[0], row_sum[0]))
    return _joined(results)


def dense_attention(attention: Attention, value: Tensor, ranges: Tensor) -> AttentionOutputs:
    query, key = (
        torch.cat([attention.query, attention.query_rope], 2),
        torch.cat([attention.key, attention.key_rope], 2),
    )
    heads, device, results = query.shape[1], query.device, []
    future = torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)  # the vendor's size, for any length
    for call, keys, values in _with_keys(ranges, key, value):
        output, row_max, row_sum, *_ = torch.ops.npu.npu_fusion_attention(
            query[call.rows],
            keys,
            values,
            heads,
            "TND",
            atten_mask=future,
            scale=attention.scale,
            actual_seq_qlen=call.query_ends,
            actual_seq_kvlen=call.key_ends,
            sparse_mode=_LOWER_RIGHT,
        )
        # Each segment's statistics are packed as [head, token, 8], with eight copies of each.
        first, size = call.own_segments(device).split(1, 1)
        places = (
            first * (heads - 1)
            + torch.arange(len(first), device=device)[:, None]
            + size * torch.arange(heads, device=device)
        )
        results.append((output, row_max.reshape(-1, 8)[places, 0], row_sum.reshape(-1, 8)[places, 0]))
    return _joined(results)


def indexer_softmax_stats(indexer: Indexer, ranges: Tensor) -> Stats:
    parts = [
        torch.ops.npu.npu_dense_lightning_indexer_softmax_lse(
            *_index_side(indexer, call),
            actual_seq_qlen=call.query_ends,
            actual_seq_klen=call.key_ends,
            layout="TND",
            sparse_mode=_LOWER_RIGHT,
        )
        for call in vendor_calls(ranges)
    ]
    return Stats(*(torch.cat(values, 1)[0] for values in zip(*parts, strict=True)))


def sparse_indexer_loss(
    attention: Attention, teacher: Teacher, indexer: Indexer, indices: Tensor, ranges: Tensor | None
) -> Tensor:
    return call_loss(_LOSS, attention, indexer, teacher, ranges, indices)


def dense_indexer_loss(
    attention: Attention, teacher: Teacher, indexer: Indexer, index_stats: Stats, ranges: Tensor
) -> Tensor:
    return call_loss(_LOSS, attention, indexer, teacher, ranges, None, index_stats)


def latent_attention(
    attention: Attention, expansions: Expansions, indices: Tensor | None, ranges: Tensor | None, with_target: bool
) -> AttentionOutputs:
    assert indices is not None, "the vendor's dense kernel takes no single key head"
    mixed, stats, _ = sparse_attention(_absorbed(attention, expansions), attention.key, indices, ranges, with_target)
    return AttentionOutputs(torch.einsum("snc,cnv->snv", mixed, expansions.value), stats)


def latent_indexer_loss(
    attention: Attention,
    expansions: Expansions,
    teacher: Teacher,
    indexer: Indexer,
    indices: Tensor | None,
    ranges: Tensor | None,
) -> Tensor:
    assert indices is not None
    return sparse_indexer_loss(_absorbed(attention, expansions), teacher, indexer, indices, ranges)


def _absorbed(attention: Attention, expansions: Expansions) -> Attention:
    return attention._replace(query=torch.einsum("snd,cnd->snc", attention.query, expansions.key))


def _loss(problem: LossProblem) -> Results:
    """The vendor's losses return their gradients, and have no autograd of their own."""
    loss, d_query, d_key, d_weights = problem.blank_results()
    ranges, indices, width = problem.ranges, problem.indices, problem.query.shape[2]
    assert ranges is not None
    for call in vendor_calls(ranges, None if indices is None else segments.MAX_LOSS_QUERIES):
        rows, key_rows = call.rows, call.key_rows(loss.device)
        stats = [
            t[rows].float().unflatten(1, (problem.table.shape[1], -1)).transpose(0, 1)
            for t in (problem.row_max, problem.row_sum)
        ]
        if indices is None:
            kernel = torch.ops.npu.npu_dense_lightning_indexer_grad_kl_loss
            others = [
                *stats,
                *(t[None, rows].float() for t in (problem.index_max, problem.index_sum) if t is not None),
            ]
        else:
            kernel = torch.ops.npu.npu_sparse_lightning_indexer_grad_kl_loss
            others = [_local_indices(indices, ranges, call), *stats]
        *gradients, part = kernel(
            problem.query[rows].contiguous(),
            problem.table[key_rows, :, :width].contiguous(),
            *_index_side(Indexer(*problem[:3]), call),
            *(tensor.contiguous() for tensor in others),
            problem.scale,
            query_rope=problem.query_rope[rows].contiguous(),
            key_rope=problem.table[key_rows, :, width:].contiguous(),
            actual_seq_qlen=call.query_ends,
            actual_seq_klen=call.key_ends,
            layout="TND",
            sparse_mode=_LOWER_RIGHT,
        )
        loss += part[0]
        if problem.with_gradients:
            d_query[rows], d_weights[rows] = gradients[0], gradients[2]
            d_key.index_add_(0, key_rows, gradients[1][:, 0].to(d_key.dtype))
    return loss, d_query, d_key, d_weights


_LOSS = register_loss("npu_indexer_loss", _loss)


def _ends(call: VendorCall, device: torch.device) -> tuple[Tensor, Tensor]:
    ends = torch.tensor([call.query_ends, call.key_ends], dtype=torch.int32, device="cpu")
    return ends[0].to(device, non_blocking=True), ends[1].to(device, non_blocking=True)


def _index_side(indexer: Indexer, call: VendorCall) -> tuple[Tensor, Tensor, Tensor]:
    query, key, weights = indexer
    keys = key.index_select(0, call.key_rows(key.device))[:, None]
    return query[call.rows].contiguous(), keys, weights[call.rows].to(query.dtype).contiguous()


def _with_keys(ranges: Tensor, first: Tensor, second: Tensor) -> Iterator[tuple[VendorCall, Tensor, Tensor]]:
    """Each call, with its copies of two key-side tensors."""
    # Through fp32, so that the gradients of a key's copies are added up in it. Expanded heads are too large for that.
    wide = (first.float(), second.float()) if first.shape[1] == 1 else (first, second)
    for call in vendor_calls(ranges):
        rows = call.key_rows(first.device)
        yield call, wide[0].index_select(0, rows).to(first.dtype), wide[1].index_select(0, rows).to(first.dtype)


def _local_indices(indices: Tensor, ranges: Tensor, call: VendorCall) -> Tensor:
    own, sizes = indices[call.rows].int(), ranges[call.rows].diff().to(indices.device, non_blocking=True)
    local = own - call.first_keys(own.device)
    # The vendor does not look for -1: it reads as many as the query has keys, and checks none.
    read = torch.arange(own.shape[1], device=own.device) < sizes
    require(torch.where(read, (local >= 0) & (local < sizes), own < 0), _NOT_FROM_RANGES)
    return local.masked_fill(~read, -1)[:, None]


_NOT_FROM_RANGES = "The npu backend needs topk_indices as lightning_indexer chose them from these key_ranges."


def _joined(results: list[tuple[Tensor, Tensor, Tensor]]) -> AttentionOutputs:
    output, row_max, row_sum = (torch.cat(parts) if parts[1:] else parts[0] for parts in zip(*results, strict=True))
    return AttentionOutputs(output, Stats(row_max.detach(), row_sum.detach()))
