"""The queries of a layer that has a `KeyPattern`, together with the kernels that run them.

The fetched keys are one table `[B, T, 1, D]`, which is also the values: the entries, a row of zeros, and the window's
tokens. `key_ranges` has five columns, all rows of that table: a query's entries, its window, and the row of zeros.

As a rule one sparse kernel attends to all three, also where no indexer selects: it is the kernel that is fast for many
heads on one wide key, and it leaves one output. Only very many entries go to the dense kernel, which needs no indices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from longshard import kernels
from longshard.dtensor import to_device
from longshard.kernels.arguments import require
from longshard.kernels.backend import wide_dtype

from .merging import merge_attention
from .queries import IndexOperands, SoftmaxStats

ENTRIES, WINDOW, ZERO_ROW = slice(0, 2), slice(2, 4), slice(4, 5)
"""The columns of `key_ranges`."""
SINK_CHANNELS = 16
"""Two would do, but a GPU loads only rows that are so aligned at full speed."""
_QUERY_BYTES_AN_INDEX = 8
"""So that the indices of all visible entries take at most half as much memory as the queries."""


class WindowedQueries(NamedTuple):
    """Attention with one softmax over a window, entries and a sink. An indexer selects among the entries."""

    query: Tensor
    """`[B, S, N, D]`, after RoPE."""
    sinks: Tensor
    """`[N]`: each head's logit for a key without a value. It is not scaled."""
    scale: float

    def attend(
        self,
        keys: Sequence[Tensor],
        topk_indices: Tensor | None,
        key_ranges: Tensor,
        with_target: bool = False,
        *,
        check_indices: bool = True,
    ) -> tuple[Tensor, SoftmaxStats]:
        if topk_indices is not None and check_indices:
            start, end = to_device(key_ranges, topk_indices.device)[None, :, None, ENTRIES].chunk(2, -1)
            is_seen = (topk_indices >= start) & (topk_indices < end)
            require(is_seen | (topk_indices < 0), "topk_indices names an entry that its query does not see.")
        if (chosen := self._chosen(topk_indices, key_ranges)) is None:
            return self._attend_densely(keys[0], key_ranges)
        check_indices = check_indices and topk_indices is not None
        return self._attend_sparsely(keys[0], chosen, key_ranges, with_target, check_indices)

    def softmax_stats(
        self, keys: Sequence[Tensor], topk_indices: Tensor | None, key_ranges: Tensor, *, check_indices: bool = True
    ) -> SoftmaxStats:
        """Of the entries alone."""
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
        """The target sums the heads' probabilities, whose denominators hold the window and the sink."""
        tensors, ranges = (self.query, keys[0][:, : index.key.shape[1]], *index), key_ranges[:, ENTRIES]
        if (chosen := self._chosen(topk_indices, key_ranges)) is None:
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
            *tensors, chosen, *stats[:2], scale=self.scale, target=target, check_indices=False
        )

    def _chosen(self, topk_indices: Tensor | None, key_ranges: Tensor) -> Tensor | None:
        """The selection. Without one, all visible entries if they are few enough to list."""
        if topk_indices is not None:
            return topk_indices
        ranges, query_bytes = key_ranges[:, ENTRIES], self.query.shape[2:].numel() * self.query.itemsize
        return self._listed(ranges) if listed_entries(_longest(ranges), query_bytes) else None

    def _listed(self, ranges: Tensor) -> Tensor:
        """All rows of these ranges, as indices `[B, S, 1, slots]`."""
        start, end = to_device(ranges, self.query.device)[None, :, None].chunk(2, -1)
        rows = start + torch.arange(_slots(_longest(ranges)), dtype=start.dtype, device=start.device)
        return rows.masked_fill_(rows >= end, -1).expand(len(self.query), -1, -1, -1)

    def _attend_densely(self, table: Tensor, key_ranges: Tensor) -> tuple[Tensor, SoftmaxStats]:
        def attend(columns: slice) -> tuple[Tensor, ...]:
            ranges = key_ranges[:, columns]
            return kernels.dense_attention(
                self.query, table, table, scale=self.scale, key_ranges=ranges, return_lse=True
            )

        near, _, _, near_lse = attend(WINDOW)
        far, row_max, row_sum, far_lse = attend(ENTRIES)
        merged = merge_attention([near, far], [near_lse, far_lse], self.sinks)
        return merged.output, SoftmaxStats(row_max, row_sum, head_weights=merged.head_weights(far_lse))

    def _attend_sparsely(
        self, table: Tensor, chosen: Tensor, key_ranges: Tensor, with_target: bool, check_indices: bool
    ) -> tuple[Tensor, SoftmaxStats]:
        """One kernel sees all three, so that there is one output, and the target has the right denominators."""
        zero_row, recent = int(key_ranges[0, ZERO_ROW]) if len(key_ranges) else 0, self._listed(key_ranges[:, WINDOW])
        slots = torch.cat([torch.full_like(recent[..., :1], zero_row), recent, chosen], -1)
        output, row_max, row_sum, *target = kernels.sparse_attention(
            self.query,
            table,
            table,
            slots,
            *self._sink_channels(table, zero_row),
            scale=self.scale,
            return_target=with_target,
            check_indices=check_indices,
        )
        return output, SoftmaxStats(row_max, row_sum, target[0][..., 1 + recent.shape[-1] :] if target else None)

    def _sink_channels(self, table: Tensor, zero_row: int) -> tuple[Tensor, Tensor]:
        """More channels of the query and the key, which give the row of zeros the sink's logit, and no other any."""
        # Expanded before it is rounded, so that the tokens' gradients are summed in fp32.
        exact = (self.sinks.to(wide_dtype(table)) / self.scale).expand(self.query.shape[:3])
        rounded = exact.to(table.dtype)
        residual = (exact - rounded).detach().to(table.dtype)
        key = table.new_zeros(*table.shape[:3], SINK_CHANNELS)
        key[:, zero_row].fill_(1)
        return pad(torch.stack([rounded, residual], -1), (0, SINK_CHANNELS - 2)), key


def listed_entries(entries: int, query_bytes: int) -> int:
    """How many indices a query gets for so many visible entries, or 0 if they are too many to list."""
    return _slots(entries) if _slots(entries) * _QUERY_BYTES_AN_INDEX <= query_bytes else 0


def _longest(ranges: Tensor) -> int:
    return int(ranges.diff().max()) if len(ranges) else 0


def _slots(rows: int) -> int:
    """Enough for so many rows. Each number makes a kind of call that is checked once, so it is a power of two."""
    return 1 << max(0, rows - 1).bit_length()
