"""The indexer on the vendor's kernels: its top-k, its softmax statistics, and its side of both losses."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..backend import IndexerInputs
from ..latent.expanded import merge
from ..problems import ForwardResults, LossProblem, LossResults
from ..ranges import to_device
from ..segmented.calls import Call, add_rows
from ..segmented.dense import padded
from . import limits
from .limits import LOWER_RIGHT

HEADS, WIDTH = (8, 16, 32, 64), 128


def select(indexer: IndexerInputs, ranges: Tensor, indices: Tensor) -> None:
    """Fill `indices` `[S, topk]` with each query's best keys, in ascending order."""
    device, past_all_keys = indices.device, limits.MAX_INDEXER_KEYS
    starts = to_device(ranges[:, :1].int(), device)
    for planned in limits.causal_calls(ranges.cpu()):
        call, (query_ends, key_ends) = planned.to(device), planned.ends_on(device)
        local, _ = torch.ops.npu.npu_lightning_indexer(
            *_operands(indexer, call),
            actual_seq_lengths_query=query_ends,
            actual_seq_lengths_key=key_ends,
            layout_query="TND",
            layout_key="TND",
            sparse_count=indices.shape[1],
            sparse_mode=LOWER_RIGHT,
        )
        # The vendor orders them by score. fp32 holds them exactly, and an NPU sorts integers only on its slow cores.
        rows = local[:, 0].float().masked_fill(local[:, 0] < 0, past_all_keys).sort(1).values.int()
        indices[call.queries] = (rows + starts[call.queries]).masked_fill(rows == past_all_keys, -1)


def softmax_stats(indexer: IndexerInputs, ranges: Tensor, row_max: Tensor, row_sum: Tensor) -> None:
    """Fill `row_max` and `row_sum` `[S]`, merging the calls that a query's keys are spread over."""

    def as_attention(maxima: Tensor, sums: Tensor) -> ForwardResults:
        """Present the statistics as one head without values, which is the form that `merge` takes."""
        nothing = maxima.new_empty(len(maxima), 1, 0)
        return ForwardResults(nothing, maxima[:, None], sums[:, None], nothing, nothing[:, 0])

    def stats(call: Call) -> ForwardResults:
        maxima, sums = torch.ops.npu.npu_dense_lightning_indexer_softmax_lse(
            *_operands(indexer, call),
            actual_seq_qlen=call.query_ends,
            actual_seq_klen=call.key_ends,
            layout="TND",
            sparse_mode=LOWER_RIGHT,
        )
        return as_attention(maxima[0], sums[0])

    calls = (call.to(row_max.device) for call in limits.dense_calls(ranges.cpu(), limits.MAX_KEYS))
    merge(((call.queries, stats(call)) for call in calls), as_attention(row_max, row_sum))


def add_loss(
    kernel: Callable[..., LossResults],
    problem: LossProblem,
    call: Call,
    attention: Sequence[Tensor],
    others: Sequence[Tensor],
    results: LossResults,
) -> None:
    """Add one call's loss and gradients to `results`.

    `attention` is the call's query, key, rope query and rope key. `others` are the kernel's tensors after the weights.
    """
    query, key, query_rope, key_rope = (tensor.contiguous() for tensor in attention)
    *gradients, part = kernel(
        query,
        key,
        *_operands(IndexerInputs(*problem[:3]), call),
        *(tensor.contiguous() for tensor in others),
        problem.scale,
        query_rope=query_rope,
        key_rope=key_rope,
        actual_seq_qlen=call.query_ends,
        actual_seq_klen=call.key_ends,
        layout="TND",
        sparse_mode=LOWER_RIGHT,
    )
    loss, d_query, d_key, d_weights = results
    loss += part[0]
    if problem.with_gradients:
        heads, width = d_query.shape[1:]
        add_rows(d_query, call.queries, gradients[0][:, :heads, :width])
        add_rows(d_key, call.keys, gradients[1][:, 0, :width])
        add_rows(d_weights, call.queries, gradients[2][:, :heads])


def _operands(indexer: IndexerInputs, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """Pad a small indexer to a size that the vendor takes. Heads and channels of zeros change no score."""
    query, key, weights = indexer
    heads = next(count for count in HEADS if count >= query.shape[1])
    return (
        padded(query[call.queries], heads, WIDTH),
        padded(key[call.keys], WIDTH)[:, None],
        padded(weights[call.queries].to(query.dtype), heads),
    )
