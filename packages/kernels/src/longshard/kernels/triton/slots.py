"""The keys that each query sees, in the form that the kernels walk over.

A query has the slots `[start, end)`. In a dense call a slot is a key. In a sparse call it is a column of the indices,
`start` is 0, and every slot before `end` is in use. Only a `Selection` has gaps.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ..ranges import longest_range, to_device, whole_tiles
from . import launching


class Slots(NamedTuple):
    """Each query's slots, without gaps."""

    ranges: Tensor
    """int32 `[S, 2]`, on the device."""
    indices: Tensor | None
    """int32 `[S, width]`, which is -1 from `end` on."""
    width: int
    """No query has more slots."""

    @classmethod
    def of_ranges(cls, ranges: Tensor, device: torch.device) -> "Slots":
        """Return the slots of a dense call."""
        return cls(device_ranges(ranges, device), None, _row_width(longest_range(ranges)))

    @classmethod
    def of_indices(cls, indices: Tensor) -> "Slots":
        """Return the slots of a sparse call, with the used ones moved to the front of each row."""
        keys, ranges = packed(indices, indices, padding=-1)
        return cls(ranges, keys.int(), keys.shape[1])

    def chunks(self, values_per_query: int, limit: int) -> Iterator[tuple[slice, "Slots"]]:
        """Yield the rows and the slots of each of `query_chunks`."""
        for rows in query_chunks(len(self.ranges), values_per_query, limit):
            yield rows, Slots(self.ranges[rows], None if self.indices is None else self.indices[rows], self.width)


class Selection(NamedTuple):
    """Indices with their gaps left in place, as sparse attention takes them."""

    extents: Tensor
    """int32 `[S, 2]`: each query's first unused slot, and the end of its last used slot."""
    indices: Tensor
    """int32 `[S, width]`."""
    width: int

    @classmethod
    def of(cls, indices: Tensor) -> "Selection":
        """Pad the indices' rows, and find their extents."""
        (queries, topk), width = indices.shape, _row_width(indices.shape[1])
        if indices.dtype != torch.int32 or topk != width:
            indices = pad(indices.int(), (0, width - topk), value=-1)
        selection = cls(indices.new_empty(queries, 2), indices.contiguous(), width)
        launching.run("find_extents", find_extents, [queries], selection._asdict())
        return selection

    def of_queries(self, rows: slice) -> "Selection":
        """Return the selection of these queries."""
        return Selection(self.extents[rows], self.indices[rows], self.width)


def query_chunks(queries: int, values_per_query: int, limit: int) -> Iterator[slice]:
    """Cut the queries into chunks whose buffers hold about `limit` values."""
    # A multiple of 16 keeps every chunk's pointers aligned alike, and so one compiled kernel serves them all.
    step = max(1, limit // max(1, values_per_query) // 16) * 16
    return (slice(first, first + step) for first in range(0, queries, step))


def packed(indices: Tensor, values: Tensor, *, padding: int) -> tuple[Tensor, Tensor]:
    """Move the values `[S, topk]` of each query's used slots to the front of a padded row. Also return the ranges."""
    (queries, topk), width = indices.shape, _row_width(indices.shape[1])
    result, ranges = values.new_empty(queries, width), indices.new_empty(queries, 2, dtype=torch.int32)
    inputs = {"indices": indices.contiguous(), "values": values.contiguous(), "topk": topk, "PADDING": padding}
    launching.run("pack", pack, [queries], inputs | {"packed": result, "width": width, "ranges": ranges})
    return result, ranges


def device_ranges(ranges: Tensor, device: torch.device) -> Tensor:
    """Return the ranges as contiguous int32 on the device, without making the host wait."""
    return to_device(ranges.int(), device).contiguous()


def _row_width(slots: int) -> int:
    """Return the padded width of a row of slots, which keeps every kernel's last tile inside the row."""
    return whole_tiles(max(1, slots))


@triton.jit(do_not_specialize=["topk"])
def pack(
    indices: tl.tensor,
    values: tl.tensor,
    topk: tl.tensor,
    packed: tl.tensor,
    width: tl.tensor,
    ranges: tl.tensor,
    PADDING: tl.constexpr,
) -> None:
    """Move the values of one query's used slots to the front, in their order, and count them."""
    query, lane, count = tl.program_id(0).to(tl.int64), tl.arange(0, 512), 0
    for first in range(0, topk, 512):
        places = query * topk + first + lane
        used = tl.load(indices + places, first + lane < topk, -1) >= 0
        tl.store(
            packed + query * width + count + tl.cumsum(used.to(tl.int32)) - 1, tl.load(values + places, used), used
        )
        count += tl.sum(used.to(tl.int32))
    for first in range(count, width, 512):
        tl.store(packed + query * width + first + lane, PADDING, first + lane < width)
    tl.store(ranges + 2 * query + tl.arange(0, 2), tl.arange(0, 2) * count)


@triton.jit
def find_extents(extents: tl.tensor, indices: tl.tensor, width: tl.tensor) -> None:
    """Write one query's row of `Selection.extents`."""
    query, lane = tl.program_id(0).to(tl.int64), tl.arange(0, 1024)
    first_gap, end = tl.full([1024], width, tl.int32), tl.zeros([1024], tl.int32)
    for first in range(0, width, 1024):
        slots = first + lane
        used = tl.load(indices + query * width + slots, slots < width, -1) >= 0
        first_gap, end = tl.where(used, first_gap, tl.minimum(first_gap, slots)), tl.where(used, slots + 1, end)
    tl.store(extents + 2 * query, tl.min(first_gap))
    tl.store(extents + 2 * query + 1, tl.max(end))
