"""Let ranks compare notes before a collective. With sizes that differ, one would abort and another get garbage."""

import hashlib
import pickle
from array import array
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from longshard.dtensor import UserError

from . import hosts

Value = TypeVar("Value")

_NOTE = 64
"""int64 values in a rank's note. The size is fixed, so that ranks that are in different calls can still compare."""


def agree(
    group: dist.ProcessGroup,
    facts: Mapping[str, object],
    numbers: Sequence[int] = (),
    problem: str | None = None,
    channel: int = 0,
) -> list[tuple[int, ...]]:
    """Compare the ranks' facts and share their numbers, in one small exchange between the hosts.

    Args:
        group: The ranks, which all make this call.
        facts: What must be the same on all ranks, by names for the error message. They are compared by `str`.
        numbers: Integers to share. Every rank has as many.
        problem: What is wrong on this rank, if anything.
        channel: A thread that exchanges beside the main one needs a number of its own, the same on all ranks.

    Returns:
        For each of `numbers`, its value on every rank.

    Raises:
        UserError: On every rank, if one has a `problem`, or if the facts differ.
    """
    shown = {name: str(fact) for name, fact in facts.items()}
    digest = int.from_bytes(hashlib.sha256(repr(shown).encode()).digest()[:7])
    # A row for each rank can outgrow the note; the facts then vouch that every rank has as many.
    head, tail = numbers[: _NOTE - 1], numbers[_NOTE - 1 :]
    with record_function("longshard::agree"):
        notes = _exchange(group, [-1 if problem else digest, *head], _NOTE, channel)
        if problem or any(note[0] != digest for note in notes):
            raise UserError(_explain(group, shown, problem, channel))
        rests = _exchange(group, tail, len(tail), channel) if tail else []
    return [*list(zip(*notes, strict=True))[1 : 1 + len(head)], *zip(*rests, strict=True)]


def gather_objects(group: dist.ProcessGroup, value: Value, channel: int = 0) -> list[Value]:
    """`all_gather_object` between the hosts, which waits for no device.

    Args:
        group: The ranks, which all make this call.
        value: Anything that pickles, with its tensors on the host. Sizes may differ widely between ranks.
        channel: As for `agree`.

    Returns:
        Every rank's value, in rank order.
    """
    mine = pickle.dumps(value)
    sizes = [size for (size,) in _exchange(group, [len(mine)], 1, channel)]
    return [pickle.loads(data) for data in hosts.all_gather_bytes(group, mine, sizes, channel)]


def gather_on_first(group: dist.ProcessGroup, value: Value) -> list[Value]:
    """As `gather_objects`, for values that are too large to send to all. The other ranks get an empty list."""
    mine = pickle.dumps(value)
    return [pickle.loads(data) for data in hosts.gather_bytes(group, mine, gather_objects(group, len(mine)))]


def describe(name: str, tensor: Tensor, free_dim: int | None = None) -> dict[str, object]:
    """The facts on which the ranks' tensors must agree, if only the size of `free_dim` may differ."""
    shape = [str(size) for size in tensor.shape]
    if free_dim is not None and -len(shape) <= free_dim < len(shape):
        shape[free_dim] = "any"
    return {
        f"the shape of {name}": f"[{', '.join(shape)}]",
        f"the dtype of {name}": tensor.dtype,
        # A rank without backward would leave the others waiting in theirs.
        f"whether {name} needs a gradient": tensor.requires_grad and torch.is_grad_enabled(),
    }


def _exchange(group: dist.ProcessGroup, values: Sequence[int], size: int, channel: int) -> list[list[int]]:
    mine = array("q", values).tobytes().ljust(8 * size, b"\0")
    notes = hosts.all_gather_bytes(group, mine, [len(mine)] * group.size(), channel)
    return [array("q", note).tolist() for note in notes]


def _explain(group: dist.ProcessGroup, shown: dict[str, str], problem: str | None, channel: int) -> str:
    reports = gather_objects(group, (problem, shown), channel)
    ranks = dist.get_process_group_ranks(group)
    for rank, (theirs, _) in zip(ranks, reports, strict=True):
        if theirs:
            return f"On rank {rank}: {theirs}" if len(ranks) > 1 else str(theirs)
    first = reports[0][1]
    rank, other = next(
        (rank, facts) for rank, (_, facts) in zip(ranks, reports, strict=True) if str(facts) != str(first)
    )
    name = next((name for name in first | other if first.get(name) != other.get(name)), "the order of the arguments")
    return (
        f"The ranks disagree on {name}: {first.get(name, 'nothing')} on rank {ranks[0]}, but "
        f"{other.get(name, 'nothing')} on rank {rank}. "
        "Every rank of the group must make the same call with the same kind of arguments."
    )
