"""The queries of a layer that has a `KeyPattern`, together with the kernels that run them.

The fetched keys are one table `[B, T, 1, D]`, which is also the values: the entries, a row of zeros, and the window's
tokens. `key_ranges` has five columns, all rows of that table: a query's entries, its window, and the row of zeros.

Normally one sparse kernel attends to all three, even if no indexer selects. That kernel is fast for many heads on one
wide key, and saves only one output. The dense kernel is used only if the entries are too many to list as indices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from longshard import kernels
from longshard.dtensor import to_device
from longshard.kernels.backend import accumulation_dtype
from longshard.kernels.internal import require

from .merging import merge_attention
from .queries import IndexOperands, SoftmaxStats

ENTRIES, WINDOW, ZERO_ROW = slice(0, 2), slice(2, 4), slice(4, 5)
"""The columns of `key_ranges`."""
SINK_CHANNELS = 16
"""The channels that are appended for the sink. Two would be enough, but a GPU loads aligned rows faster."""
_QUERY_BYTES_AN_INDEX = 8
"""Entries are listed only if a query has this many bytes for each int32 index: twice the indices' memory."""


class WindowedQueries(NamedTuple):
    """The `Queries` of a layer with a `KeyPattern`: one softmax over a window, compressed entries and a sink.

    An indexer selects among the entries. The methods take `keys` and `key_ranges` as `visible_keys(layout, pattern)`
    provides them: one table `[B, T, 1, D]` that is both key and value, and ranges `[S, 5]`.
    """

    query: Tensor
    """The query, `[B, S, N, D]`, after RoPE."""
    sinks: Tensor
    """`[N]`: each head's logit for a key without a value. It is not scaled."""
    scale: float
    """The factor on the logits."""

    def attend(
        self,
        keys: Sequence[Tensor],
        topk_indices: Tensor | None,
        key_ranges: Tensor,
        with_target: bool = False,
        *,
        check_indices: bool = True,
    ) -> tuple[Tensor, SoftmaxStats]:
        """Attend to the window, the sink, and the selected or else all visible entries."""
        if topk_indices is not None and check_indices:
            start, end = to_device(key_ranges, topk_indices.device)[None, :, None, ENTRIES].chunk(2, -1)
            is_seen = (topk_indices >= start) & (topk_indices < end)
            require(is_seen | (topk_indices < 0), "topk_indices names an entry that its query does not see.")
        if (entry_indices := self._entry_indices(topk_indices, key_ranges)) is None:
            return self._attend_densely(keys[0], key_ranges)
        check_indices = check_indices and topk_indices is not None
        return self._attend_sparsely(keys[0], entry_indices, key_ranges, with_target, check_indices)

    def softmax_stats(
        self, keys: Sequence[Tensor], topk_indices: Tensor | None, key_ranges: Tensor, *, check_indices: bool = True
    ) -> SoftmaxStats:
        """Compute the statistics of the entries alone."""
        tensors, ranges = (self.query, keys[0], keys[0]), key_ranges[:, ENTRIES]
        if topk_indices is None:
            return SoftmaxStats(*kernels.dense_attention(*tensors, scale=self.scale, key_ranges=ranges)[1:])
        results = kernels.sparse_attention(
            *tensors, topk_indices, scale=self.scale, key_ranges=ranges, check_indices=check_indices
        )
        return SoftmaxStats(*results[1:])

    def indexer_loss(
        self,
        keys: Sequence[Tensor],
        topk_indices: Tensor | None,
        key_ranges: Tensor,
        stats: SoftmaxStats,
        index: IndexOperands,
        *,
        check_indices: bool = True,
    ) -> Tensor:
        """Compute the loss over the entries.

        The target sums the heads' probabilities, whose denominators include the window and the sink.
        """
        tensors, ranges = (self.query, keys[0][:, : index.key.shape[1]], *index), key_ranges[:, ENTRIES]
        if (entry_indices := self._entry_indices(topk_indices, key_ranges)) is None:
            index_stats = kernels.indexer_softmax_stats(*index, key_ranges=ranges)
            return kernels.dense_indexer_loss(
                *tensors, *stats[:2], *index_stats, self.scale, key_ranges=ranges, head_weights=stats.head_weights
            )
        if (target := stats.target) is None:
            with torch.no_grad():
                target = self.attend(keys, topk_indices, key_ranges, True, check_indices=check_indices)[1].target
            assert target is not None
        total = target.sum(-1, keepdim=True)
        target = target / total.masked_fill_(total == 0, 1)  # a query without entries adds nothing
        return kernels.sparse_indexer_loss(
            *tensors, entry_indices, *stats[:2], scale=self.scale, target=target, check_indices=False
        )

    def _entry_indices(self, topk_indices: Tensor | None, key_ranges: Tensor) -> Tensor | None:
        """Return the selection. Without one, list all visible entries, or return `None` if they are too many."""
        if topk_indices is not None:
            return topk_indices
        ranges, query_bytes = key_ranges[:, ENTRIES], self.query.shape[2:].numel() * self.query.itemsize
        return self._list_rows(ranges) if listed_entries(_longest(ranges), query_bytes) else None

    def _list_rows(self, ranges: Tensor) -> Tensor:
        """Return all rows of these ranges as indices `[B, S, 1, count]`."""
        start, end = to_device(ranges, self.query.device)[None, :, None].chunk(2, -1)
        rows = start + torch.arange(_padded_count(_longest(ranges)), dtype=start.dtype, device=start.device)
        return rows.masked_fill_(rows >= end, -1).expand(len(self.query), -1, -1, -1)

    def _attend_densely(self, table: Tensor, key_ranges: Tensor) -> tuple[Tensor, SoftmaxStats]:
        def attend(columns: slice) -> tuple[Tensor, ...]:
            ranges = key_ranges[:, columns]
            return kernels.dense_attention(
                self.query, table, table, scale=self.scale, key_ranges=ranges, return_lse=True
            )

        window_output, _, _, window_lse = attend(WINDOW)
        entry_output, row_max, row_sum, entry_lse = attend(ENTRIES)
        merged = merge_attention([window_output, entry_output], [window_lse, entry_lse], self.sinks)
        return merged.output, SoftmaxStats(row_max, row_sum, head_weights=merged.head_weights(entry_lse))

    def _attend_sparsely(
        self, table: Tensor, entry_indices: Tensor, key_ranges: Tensor, with_target: bool, check_indices: bool
    ) -> tuple[Tensor, SoftmaxStats]:
        """Attend to sink, window and entries in one kernel, so that the target has the right denominators."""
        zero_row, window_indices = (
            int(key_ranges[0, ZERO_ROW]) if len(key_ranges) else 0,
            self._list_rows(key_ranges[:, WINDOW]),
        )
        indices = torch.cat([torch.full_like(window_indices[..., :1], zero_row), window_indices, entry_indices], -1)
        output, row_max, row_sum, *target = kernels.sparse_attention(
            self.query,
            table,
            table,
            indices,
            *self._sink_channels(table, zero_row),
            scale=self.scale,
            return_target=with_target,
            check_indices=check_indices,
        )
        return output, SoftmaxStats(
            row_max, row_sum, target[0][..., 1 + window_indices.shape[-1] :] if target else None
        )

    def _sink_channels(self, table: Tensor, zero_row: int) -> tuple[Tensor, Tensor]:
        """Return extra query and key channels that give the row of zeros the sink's logit, and other rows 0."""
        # Expand before the downcast, so that the tokens' gradients are summed in fp32.
        exact = (self.sinks.to(accumulation_dtype(table)) / self.scale).expand(self.query.shape[:3])
        rounded = exact.to(table.dtype)
        residual = (exact - rounded).detach().to(table.dtype)
        key = table.new_zeros(*table.shape[:3], SINK_CHANNELS)
        key[:, zero_row].fill_(1)
        return pad(torch.stack([rounded, residual], -1), (0, SINK_CHANNELS - 2)), key


def listed_entries(entries: int, query_bytes: int) -> int:
    """Return how many indices a query gets for this many visible entries, or 0 if they are too many to list."""
    return _padded_count(entries) if _padded_count(entries) * _QUERY_BYTES_AN_INDEX <= query_bytes else 0


def _longest(ranges: Tensor) -> int:
    return int(ranges.diff().max()) if len(ranges) else 0


def _padded_count(rows: int) -> int:
    """Round `rows` up to a power of two, because the kernels check each new number of indices once."""
    return 1 << max(0, rows - 1).bit_length()
