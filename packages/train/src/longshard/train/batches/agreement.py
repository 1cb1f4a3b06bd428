"""Let the hosts compare a step's batches, and add up what all ranks must know of them."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from torch.distributed.device_mesh import DeviceMesh

from longshard.collectives import agree, gather_objects
from longshard.dtensor import UserError, join_dims

from .documents import IGNORED_LABEL, Documents

_FIRST = 48
"""The numbers about single micro-batches that the first exchange has room for. Most steps need no second."""


class Totals(NamedTuple):
    """Of one optimizer step: all data ranks and micro-batches."""

    tokens: int
    labels: int
    largest_id: int
    has_gaps: bool
    """Whether a mask hides a token in the middle of a document."""


class Extent(NamedTuple):
    """The largest in one micro-batch, on any data rank. What decides which modules run must be equal on all ranks."""

    longest_document: int
    tokens: int


class _Report(NamedTuple):
    """One rank's batches, as integers."""

    failed: int
    batches: int
    digest: int
    labelled: int
    """A digest of which batches have labels."""
    tokens: int
    labels: int
    largest_id: int
    has_gaps: int


def compare_batches(read: Sequence[Documents], error: str | None, mesh: DeviceMesh) -> tuple[Totals, list[Extent]]:
    """Compare the ranks' batches between their hosts, so that none waits for its device.

    Args:
        read: This rank's batches of one step.
        error: Why they could not be read, if so.
        mesh: The model's mesh. All its ranks make the call.

    Returns:
        The step's totals, and each micro-batch's extent.

    Raises:
        UserError: On every rank, if one has an error, or if the batches do not fit together.
    """
    group, facts, cp = join_dims(mesh).get_group(), {"the call": "shard_microbatches"}, mesh["cp"].size()
    extents = [number for each in read for number in (max(each.lengths, default=0), len(each.input_ids))]
    columns = agree(group, facts, [*(extents + [0] * _FIRST)[:_FIRST], *_report(read, error)])
    reports = [_Report(*numbers) for numbers in zip(*columns[_FIRST:], strict=True)]
    for rank, report in enumerate(reports):
        if report.failed:
            raise UserError(f"Rank {rank}'s batch: {gather_objects(group, error)[rank]}")
    _check(reports, cp)
    rest = agree(group, facts, extents[_FIRST:]) if extents[_FIRST:] else []
    largest = [max(column) for column in [*columns[:_FIRST], *rest][: len(extents)]]
    leaders = reports[::cp]
    totals = Totals(
        tokens=sum(r.tokens for r in leaders),
        labels=sum(r.labels for r in leaders),
        largest_id=max(r.largest_id for r in leaders),
        has_gaps=any(r.has_gaps for r in leaders),
    )
    return totals, list(map(Extent, largest[::2], largest[1::2]))


def _report(read: Sequence[Documents], error: str | None) -> _Report:
    targets = [each.targets for each in read if each.targets is not None]
    return _Report(
        failed=error is not None,
        batches=len(read),
        digest=_digest([each.digest() for each in read]),
        labelled=_digest([each.targets is not None for each in read]),
        tokens=sum(len(each.input_ids) for each in read),
        labels=sum(int((ids != IGNORED_LABEL).sum()) for ids in targets),
        largest_id=max((int(ids.max()) for ids in [each.input_ids for each in read] + targets if len(ids)), default=0),
        has_gaps=any(each.has_gaps for each in read),
    )


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])


def _check(reports: Sequence[_Report], cp: int) -> None:
    for rank, own in enumerate(reports):
        leader = rank - rank % cp
        if own.batches != reports[0].batches:
            raise UserError(
                f"Rank {rank} has {own.batches} micro-batches and rank 0 has {reports[0].batches}. "
                "Every rank must run the same number, or they wait for each other forever."
            )
        if own != reports[leader]:
            raise UserError(
                f"Ranks {leader} and {rank} share a CP group but got different batches. "
                "Split the data by data rank (global rank // cp), not by global rank."
            )
        if own.labelled != reports[0].labelled:
            raise UserError(f"Only one of ranks 0 and {rank} has labels. Give the other labels of {IGNORED_LABEL}.")
