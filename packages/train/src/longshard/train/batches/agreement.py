"""Check that the ranks' batches for a step fit together, and compute their totals. Only the hosts communicate."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from torch.distributed.device_mesh import DeviceMesh

from longshard.collectives import agree, gather_objects
from longshard.dtensor import UserError, join_dims

from .documents import IGNORED_LABEL, Documents

_FIRST_EXCHANGE = 48
"""How many per-micro-batch numbers fit in the first exchange. Most steps need no second one."""


class StepTotals(NamedTuple):
    """The totals of one optimizer step, over all data ranks and micro-batches."""

    tokens: int
    labels: int
    second_labels: int
    """The labels that the token two before them can predict."""
    largest_id: int
    largest_position: int
    has_gaps: bool
    """Whether a mask hides a token in the middle of a document."""


class MicroBatchSize(NamedTuple):
    """The maxima of one micro-batch over the data ranks. They decide which code runs, so all ranks need the same."""

    longest_document: int
    tokens: int
    total_tokens: int
    """This one is the sum over the data ranks."""


class _Summary(NamedTuple):
    """A summary of one rank's batches, as integers."""

    failed: int
    batches: int
    digest: int
    labelled: int
    """A digest of which batches have labels."""
    further_keys: int
    """A digest of the batches' other optional keys, and of the sizes of their choices."""
    tokens: int
    labels: int
    second_labels: int
    largest_id: int
    largest_position: int
    has_gaps: int


def compare_batches(
    batches: Sequence[Documents], error: str | None, mesh: DeviceMesh
) -> tuple[StepTotals, list[MicroBatchSize]]:
    """Compare the ranks' batches. The hosts exchange the numbers, so no rank waits for its device.

    Args:
        batches: This rank's batches of one step.
        error: The reason why they could not be read, or `None`.
        mesh: The model's mesh. All its ranks make the call.

    Returns:
        The step's totals, and each micro-batch's size.

    Raises:
        UserError: On every rank, if one has an error, or if the batches do not fit together.
    """
    group, facts, cp = join_dims(mesh).get_group(), {"the call": "shard_microbatches"}, mesh["cp"].size()
    sizes = [number for each in batches for number in (max(each.lengths, default=0), len(each.input_ids))]
    columns = agree(group, facts, [*(sizes + [0] * _FIRST_EXCHANGE)[:_FIRST_EXCHANGE], *_summarize(batches, error)])
    summaries = [_Summary(*numbers) for numbers in zip(*columns[_FIRST_EXCHANGE:], strict=True)]
    for rank, summary in enumerate(summaries):
        if summary.failed:
            raise UserError(f"Rank {rank}'s batch: {gather_objects(group, error)[rank]}")
    _check(summaries, cp)
    rest = agree(group, facts, sizes[_FIRST_EXCHANGE:]) if sizes[_FIRST_EXCHANGE:] else []
    by_rank = [*columns[:_FIRST_EXCHANGE], *rest][: len(sizes)]
    leaders = summaries[::cp]
    totals = StepTotals(
        tokens=sum(r.tokens for r in leaders),
        labels=sum(r.labels for r in leaders),
        second_labels=sum(r.second_labels for r in leaders),
        largest_id=max(r.largest_id for r in leaders),
        largest_position=max(r.largest_position for r in leaders),
        has_gaps=any(r.has_gaps for r in leaders),
    )
    pairs = zip(by_rank[::2], by_rank[1::2], strict=True)
    return totals, [MicroBatchSize(max(longest), max(tokens), sum(tokens[::cp])) for longest, tokens in pairs]


def _summarize(batches: Sequence[Documents], error: str | None) -> _Summary:
    targets = [each.targets for each in batches if each.targets is not None]
    second_targets = [each.one_further(each.targets, IGNORED_LABEL) for each in batches if each.targets is not None]
    all_ids = [each.input_ids for each in batches] + targets
    all_ids += [ids for each in batches for name, ids in each.for_the_head.items() if name != "temperature"]
    return _Summary(
        failed=error is not None,
        batches=len(batches),
        digest=_digest([each.digest() for each in batches]),
        labelled=_digest([each.targets is not None for each in batches]),
        further_keys=_digest(
            [[*each.for_the_head, *((name, one.shape[1:]) for name, one in each.choices.items())] for each in batches]
        ),
        tokens=sum(len(each.input_ids) for each in batches),
        labels=sum(int((ids != IGNORED_LABEL).sum()) for ids in targets),
        second_labels=sum(int((ids != IGNORED_LABEL).sum()) for ids in second_targets),
        largest_id=max((int(ids.max()) for ids in all_ids if ids.numel()), default=0),
        largest_position=max((int(each.position_ids.max()) for each in batches if each.lengths), default=0),
        has_gaps=any(each.has_gaps for each in batches),
    )


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])


def _check(summaries: Sequence[_Summary], cp: int) -> None:
    for rank, summary in enumerate(summaries):
        leader = rank - rank % cp
        if summary.batches != summaries[0].batches:
            raise UserError(
                f"Rank {rank} has {summary.batches} micro-batches and rank 0 has {summaries[0].batches}. "
                "Every rank must run the same number, or they wait for each other forever."
            )
        if summary != summaries[leader]:
            raise UserError(
                f"Ranks {leader} and {rank} share a CP group but got different batches. "
                "Split the data by data rank (global rank // cp), not by global rank."
            )
        if summary.labelled != summaries[0].labelled:
            raise UserError(f"Only one of ranks 0 and {rank} has labels. Give the other labels of {IGNORED_LABEL}.")
        if summary.further_keys != summaries[0].further_keys:
            raise UserError(
                f"The batches of ranks 0 and {rank} differ in their keys, or in the sizes of their choices. "
                "Give both the same, with -1 where a rank has no ids or choices."
            )
