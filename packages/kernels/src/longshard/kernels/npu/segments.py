"""From key ranges to the vendor's segments, in calls that stay within its limits.

The vendor's only mask is causal from the lower right: in a segment of `S` queries and `T` keys, query `i` sees the
first `T - S + i + 1` keys. So a run of consecutive queries of one document is a segment, with the keys from the
document's start to the run's end. Any further key would shift the mask, and let queries see the future.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

MAX_SEGMENTS, MAX_KEYS, MAX_LOSS_QUERIES = 256, 128 * 1024, 8 * 1024


class Segment(NamedTuple):
    queries: range
    keys: range


@dataclass(frozen=True)
class VendorCall:
    """Segments whose queries follow each other. Their keys may overlap, so the call gets copies."""

    segments: list[Segment]

    @property
    def rows(self) -> slice:
        return slice(self.segments[0].queries.start, self.segments[-1].queries.stop)

    @cached_property
    def query_ends(self) -> list[int]:
        return list(accumulate(len(segment.queries) for segment in self.segments))

    @cached_property
    def key_ends(self) -> list[int]:
        return list(accumulate(len(segment.keys) for segment in self.segments))

    def key_rows(self, device: torch.device) -> Tensor:
        return self._key_rows.to(device, non_blocking=True)

    def first_keys(self, device: torch.device) -> Tensor:
        """`[queries, 1]`. The vendor's indices count from these."""
        return self._per_query[:, :1].to(device, non_blocking=True)

    def own_segments(self, device: torch.device) -> Tensor:
        """`[queries, 2]`: the first query of each one's segment within the call, and that segment's size."""
        return self._per_query[:, 1:].to(device, torch.int64, non_blocking=True)

    @cached_property
    def _key_rows(self) -> Tensor:
        shifts = [segment.keys.stop - end for segment, end in zip(self.segments, self.key_ends, strict=True)]
        repeated = _repeat(shifts, [len(segment.keys) for segment in self.segments])
        return repeated.add_(torch.arange(len(repeated), device="cpu"))

    @cached_property
    def _per_query(self) -> Tensor:
        facts = [(keys.start, queries.start - self.rows.start, len(queries)) for queries, keys in self.segments]
        return _repeat(facts, [size for *_, size in facts])


def _repeat(values: Sequence[object], counts: list[int]) -> Tensor:
    # Not inference tensors, even if the first caller wants those: later calls share them.
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.int32, device="cpu").repeat_interleave(
            torch.tensor(counts, device="cpu"), 0
        )


def objection(ranges: Tensor) -> str | None:
    sizes = ranges.diff()[:, 0].cpu()
    if len(sizes) == 0 or sizes.min() < 1:
        return "every query must see a key"
    if sizes.max() > MAX_KEYS:
        return f"a query may see {MAX_KEYS:,} keys at most"
    # A balanced layout has a few runs a document. A sliding window would have one for each query.
    if int(ranges.cpu()[_run_stops(ranges) - 1].diff().sum()) > 32 * int(ranges.max()):
        return "the key ranges are not causal runs of documents"
    return None


def vendor_calls(ranges: Tensor, max_queries: int | None = None) -> list[VendorCall]:
    stops = _run_stops(ranges)
    runs = torch.cat([stops[:, None], ranges.cpu()[stops - 1]], 1)
    return _planned(tuple(runs.flatten().tolist()), max_queries or len(ranges), MAX_SEGMENTS, MAX_KEYS)


@lru_cache(maxsize=8)  # so that the loop over documents runs once for all layers
def _planned(runs: tuple[int, ...], limit: int, max_segments: int, max_keys: int) -> list[VendorCall]:
    """`runs` has three numbers for each: where its queries stop, and its keys' start and stop."""
    calls, segments, queries, keys = [], list[Segment](), 0, 0
    stops = runs[::3]
    for run in map(Segment, map(range, (0, *stops), stops), map(range, runs[1::3], runs[2::3])):
        for first in run.queries[::limit]:
            stop = min(first + limit, run.queries.stop)
            segment = Segment(range(first, stop), range(run.keys.start, run.keys.stop - (run.queries.stop - stop)))
            queries, keys = queries + len(segment.queries), keys + len(segment.keys)
            if segments and (len(segments) == max_segments or queries > limit or keys > max_keys):
                calls.append(VendorCall(segments))
                segments, queries, keys = [], len(segment.queries), len(segment.keys)
            segments.append(segment)
    return [*calls, VendorCall(segments)]


def _run_stops(ranges: Tensor) -> Tensor:
    """Behind the last query of each run, in which every query sees one key more than the one before."""
    host = ranges.cpu()
    breaks = (host.diff(dim=0) != host.new_tensor([0, 1])).any(1).nonzero()[:, 0] + 1
    return torch.cat([breaks, breaks.new_tensor([len(host)])])
