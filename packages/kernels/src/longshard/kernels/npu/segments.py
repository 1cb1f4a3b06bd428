"""From key ranges to the vendor's segments, in calls that stay within its limits.

The vendor's only mask is causal from the lower right: in a segment of `S` queries and `T` keys, query `i` sees the
first `T - S + i + 1` keys. So a run of consecutive queries of one document is a segment, with the keys from the
document's start to the run's end. Any further key would shift the mask, and let queries see the future.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

MAX_SEGMENTS, MAX_KEYS, MAX_LOSS_QUERIES = 256, 128 * 1024, 8 * 1024


class Segment(NamedTuple):
    queries: range
    keys: range


class VendorCall(NamedTuple):
    """Segments whose queries follow each other. Their keys may overlap, so the call gets copies."""

    segments: list[Segment]

    @property
    def rows(self) -> slice:
        return slice(self.segments[0].queries.start, self.segments[-1].queries.stop)

    @property
    def query_ends(self) -> list[int]:
        return list(accumulate(len(segment.queries) for segment in self.segments))

    @property
    def key_ends(self) -> list[int]:
        return list(accumulate(len(segment.keys) for segment in self.segments))

    def key_rows(self, device: torch.device) -> Tensor:
        shifts = [segment.keys.stop - end for segment, end in zip(self.segments, self.key_ends, strict=True)]
        repeated = _repeat(shifts, [len(segment.keys) for segment in self.segments])
        return (repeated + torch.arange(len(repeated), device="cpu")).to(device, non_blocking=True)

    def per_query(self, values: list[int], device: torch.device) -> Tensor:
        """`[queries, 1]`, from a value for each segment."""
        return _repeat(values, [len(segment.queries) for segment in self.segments])[:, None].to(
            device, non_blocking=True
        )

    def first_keys(self, device: torch.device) -> Tensor:
        """The vendor's indices count from these."""
        return self.per_query([segment.keys.start for segment in self.segments], device)


def _repeat(values: list[int], counts: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu").repeat_interleave(torch.tensor(counts, device="cpu"))


def objection(ranges: Tensor) -> str | None:
    sizes = ranges.diff()[:, 0].cpu()
    if len(sizes) == 0 or sizes.min() < 1:
        return "every query must see a key"
    if sizes.max() > MAX_KEYS:
        return f"a query may see {MAX_KEYS:,} keys at most"
    # A balanced layout has a few runs a document. A sliding window would have one for each query.
    if sum(len(segment.keys) for segment in _runs(ranges)) > 32 * int(ranges.max()):
        return "the key ranges are not causal runs of documents"
    return None


def vendor_calls(ranges: Tensor, max_queries: int | None = None) -> Iterator[VendorCall]:
    limit = max_queries or len(ranges)
    segments, queries, keys = list[Segment](), 0, 0
    for run in _runs(ranges):
        for first in run.queries[::limit]:
            stop = min(first + limit, run.queries.stop)
            segment = Segment(range(first, stop), range(run.keys.start, run.keys.stop - (run.queries.stop - stop)))
            queries, keys = queries + len(segment.queries), keys + len(segment.keys)
            if segments and (len(segments) == MAX_SEGMENTS or queries > limit or keys > MAX_KEYS):
                yield VendorCall(segments)
                segments, queries, keys = [], len(segment.queries), len(segment.keys)
            segments.append(segment)
    yield VendorCall(segments)


def _runs(ranges: Tensor) -> Iterator[Segment]:
    ranges = ranges.cpu()
    breaks = (ranges.diff(dim=0) != ranges.new_tensor([0, 1])).any(1).nonzero()[:, 0] + 1
    stops = [*breaks.tolist(), len(ranges)]
    for first, stop, keys in zip([0, *stops], stops, ranges[ranges.new_tensor(stops) - 1].tolist(), strict=False):
        yield Segment(range(first, stop), range(*keys))
