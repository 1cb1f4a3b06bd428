"""Turn key ranges into segments, in calls that stay within a library's limits.

A segment is a run of queries with a run of keys, which FlashAttention calls a sequence. The one mask that all libraries
take is causal from the lower right: in a segment of `S` queries and `T` keys, query `i` sees the first `T - S + i + 1`
keys. So a run of consecutive queries of one document is a segment, with the keys from the document's start to the run's
end. Any further key would shift the mask, and let queries see the future.

A sliding window, or a block of keys that all of its queries see, is such a segment plus a triangle. That triangle is a
segment too, once its queries and its keys are both reversed. Kernels that also run without a mask take a block whole.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..ranges import key_blocks, to_device

Rows = slice | Tensor
"""Rows of a tensor. A slice is used where possible, because it needs no gather."""


class Limits(NamedTuple):
    """The most that one call may hold."""

    segments: int
    queries: int
    keys: int
    only_causal: bool = True
    """Whether the kernels always apply the causal mask."""


class Call(NamedTuple):
    """The segments of one call, laid end to end. A query occurs once in a call, but a key may occur several times."""

    queries: Rows
    keys: Rows
    query_ends: list[int]
    key_ends: list[int]
    is_causal: bool = True
    key_span: range = range(0)
    """The keys from the call's lowest to its highest."""

    def to(self, device: torch.device) -> "Call":
        """Move the rows that are tensors to the device."""
        queries, keys = (rows if isinstance(rows, slice) else to_device(rows, device) for rows in self[:2])
        return self._replace(queries=queries, keys=keys)

    def ends_on(self, device: torch.device, *, from_zero: bool = False) -> tuple[Tensor, Tensor]:
        """Return the queries' and the keys' ends as int32 tensors. With `from_zero`, a 0 comes before them."""
        start = [0] if from_zero else []
        queries, keys = (
            to_device(torch.tensor(start + ends, dtype=torch.int32, device="cpu"), device) for ends in self[2:4]
        )
        return queries, keys


def add_rows(acc: Tensor, rows: Rows, part: Tensor, first: int = 0) -> None:
    """Add `part` to these rows, which may repeat. `acc` holds the rows from number `first` on."""
    if isinstance(rows, slice):
        acc[rows.start - first : rows.stop - first].add_(part)
    else:
        acc.index_add_(0, rows - first if first else rows, part.to(acc.dtype))


def causal_calls(ranges: Tensor, limits: Limits) -> list[Call]:
    """Plan calls in which each query meets all of its keys at once. Queries without keys are left out.

    A segment with too many keys gets a call of its own. `ranges` and the results are on the host.
    """
    return _planned(_runs(ranges, causal=True), limits)


def dense_calls(ranges: Tensor, limits: Limits) -> list[Call]:
    """Plan calls in which no query sees too many keys. A query's keys may be spread over several."""
    if (ranges.diff() <= limits.keys).all():
        return _planned(_runs(ranges, causal=False), limits)
    blocks = (ranges.clamp(block.keys.start, block.keys.stop) for block in key_blocks(ranges, limits.keys))
    return [call for block in blocks for call in dense_calls(block, limits)]


def copies_too_much(ranges: Tensor, *, causal: bool) -> bool:
    """Return whether the segments would hold over 32 copies of the keys.

    A context-parallel layout has a few runs for each document. Irregular ranges have one for each query, and each run
    needs its own copy of its keys.
    """
    copied = sum(run.end + run.end_step * (run.queries - 1) - run.start for run in _runs(ranges, causal=causal))
    return copied > 0 and copied > 32 * int(ranges.max())


class _Run(NamedTuple):
    """Consecutive queries. From each to the next, the start and the end of the keys grow by 0 or 1."""

    first: int
    queries: int
    start: int
    end: int
    start_step: int
    end_step: int


class _Segment(NamedTuple):
    queries: range
    keys: range
    is_causal: bool = True


def _runs(ranges: Tensor, *, causal: bool) -> tuple[_Run, ...]:
    """Find the runs of the queries that have keys. In a `causal` run, only the end of the range grows."""
    if not len(ranges):
        return ()
    steps, seeing, grows = ranges.diff(dim=0), ranges[:, 0] < ranges[:, 1], ranges.new_tensor([[0, 1]])
    regular = (steps == grows if causal else (steps == 0) | (steps == 1)).all(1) & (seeing[1:] == seeing[:-1])
    breaks = ~regular & (seeing[1:] | seeing[:-1])
    breaks[1:] |= regular[:-1] & seeing[2:] & (steps[1:] != steps[:-1]).any(1)
    edges = torch.cat([ranges.new_zeros(1), breaks.nonzero()[:, 0] + 1, ranges.new_tensor([len(ranges)])])
    firsts, sizes = edges[:-1], edges.diff()
    own_steps = torch.cat([steps, grows])[firsts].where(sizes[:, None] > 1, grows)
    fields = torch.cat([firsts[:, None], sizes[:, None], ranges[firsts], own_steps], 1)
    return tuple(map(_Run._make, fields[seeing[firsts]].tolist()))


def _segments(run: _Run, limits: Limits) -> Iterator[_Segment]:
    causal = run.start_step < run.end_step
    unmasked = not limits.only_causal and run.start_step == run.end_step == 0
    step = limits.queries if causal or unmasked else min(limits.queries, run.end - run.start)
    for done in range(0, run.queries, step):
        queries = range(run.first + done, run.first + min(done + step, run.queries))
        start, last_end = run.start + done * run.start_step, run.end + (done + len(queries) - 1) * run.end_step
        keys, extra = range(start, last_end), len(queries) - 1
        if causal or unmasked:
            yield _Segment(queries, keys, causal)
        elif run.start_step > run.end_step:
            yield _Segment(queries[::-1], keys[::-1])
        else:
            # In a window the triangle has the first keys, and in a block the last.
            yield _Segment(queries, keys[extra * run.start_step :])
            if extra:
                yield _Segment(queries[:-1][::-1], keys[:extra][::-1] if run.start_step else keys[::-1][:extra])


@lru_cache(maxsize=256)  # all layers make the same calls, so the loop over the documents runs only once
def _planned(runs: tuple[_Run, ...], limits: Limits) -> list[Call]:
    segments = [segment for run in runs for segment in _segments(run, limits)]
    calls = []
    # A call has one mask. The directions get separate calls too, so that no call has a query twice.
    for kind in ((1, True), (-1, True), (1, False)):
        taken, queries, keys = list[_Segment](), 0, 0
        for segment in (each for each in segments if (each.queries.step, each.is_causal) == kind):
            queries, keys = queries + len(segment.queries), keys + len(segment.keys)
            if taken and (len(taken) == limits.segments or queries > limits.queries or keys > limits.keys):
                calls.append(_call(taken))
                taken, queries, keys = [], len(segment.queries), len(segment.keys)
            taken.append(segment)
        calls += [_call(taken)] if taken else []
    return calls


def _call(segments: list[_Segment]) -> Call:
    queries, keys, _ = zip(*segments, strict=True)
    query_ends, key_ends = (list(accumulate(map(len, side))) for side in (queries, keys))
    edges = [edge for part in keys for edge in (part[0], part[-1])]
    span = range(min(edges), max(edges) + 1)
    return Call(_rows(queries), _rows(keys), query_ends, key_ends, segments[0].is_causal, span)


def _rows(parts: tuple[range, ...]) -> Rows:
    if parts[0].step == 1 and all(before.stop == after.start for before, after in pairwise(parts)):
        return slice(parts[0].start, parts[-1].stop)
    return torch.cat([torch.arange(part.start, part.stop, part.step, device="cpu") for part in parts])
