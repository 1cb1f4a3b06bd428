"""Let the ranks compare their arguments before a collective.

If their sizes differed, the collective would abort on one rank and return garbage on another.
"""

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

_MESSAGE_SIZE = 64
"""The int64 values in a rank's message. It is fixed, so that ranks that are in different calls can still compare."""


def agree(
    group: dist.ProcessGroup,
    facts: Mapping[str, object],
    numbers: Sequence[int] = (),
    problem: str | None = None,
    channel: int = 0,
) -> list[tuple[int, ...]]:
    """Check that the ranks agree on some facts, and share a few integers, in one small exchange between the hosts.

    The exchange runs on gloo, so it never waits for a device.

    Args:
        group: The process group. Every rank in it must make this call.
        facts: The values that must be equal on all ranks, under the names that the error message uses. They are
            compared as strings.
        numbers: Integers to share. Every rank must pass equally many.
        problem: An error message, if something is wrong on this rank.
        channel: A tag that keeps threads apart. A thread that communicates beside the main one needs its own number,
            which must be the same on all ranks.

    Returns:
        For each of `numbers`, a tuple with its value on every rank.

    Raises:
        UserError: On every rank, if any rank has a `problem`, or if the facts differ.
    """
    as_text = {name: str(fact) for name, fact in facts.items()}
    digest = int.from_bytes(hashlib.sha256(repr(as_text).encode()).digest()[:7])
    # A number for each rank may not fit in the message. The rest follows once the facts show that the counts agree.
    head, tail = numbers[: _MESSAGE_SIZE - 1], numbers[_MESSAGE_SIZE - 1 :]
    with record_function("longshard::agree"):
        messages = _exchange(group, [-1 if problem else digest, *head], _MESSAGE_SIZE, channel)
        if problem or any(message[0] != digest for message in messages):
            raise UserError(_explain(group, as_text, problem, channel))
        tails = _exchange(group, tail, len(tail), channel) if tail else []
    return [*list(zip(*messages, strict=True))[1 : 1 + len(head)], *zip(*tails, strict=True)]


def gather_objects(group: dist.ProcessGroup, value: Value, channel: int = 0) -> list[Value]:
    """Gather a Python object from every rank, as `all_gather_object` does, without waiting for a device.

    Args:
        group: The process group. Every rank in it must make this call.
        value: Anything that can be pickled, with its tensors on the host. Its size may differ widely between ranks.
        channel: A tag that keeps threads apart. A thread that communicates beside the main one needs its own number,
            which must be the same on all ranks.

    Returns:
        Every rank's value, in rank order.
    """
    payload = pickle.dumps(value)
    sizes = [size for (size,) in _exchange(group, [len(payload)], 1, channel)]
    return [pickle.loads(data) for data in hosts.all_gather_bytes(group, payload, sizes, channel)]


def gather_on_first(group: dist.ProcessGroup, value: Value) -> list[Value]:
    """Like `gather_objects`, but only the first rank receives the values. The others get an empty list."""
    payload = pickle.dumps(value)
    return [pickle.loads(data) for data in hosts.gather_bytes(group, payload, gather_objects(group, len(payload)))]


def describe(name: str, tensor: Tensor, free_dim: int | None = None) -> dict[str, object]:
    """List the properties of a tensor that must be equal on all ranks.

    Args:
        name: What an error message calls the tensor.
        tensor: This rank's tensor.
        free_dim: A dimension whose size may differ between ranks.

    Returns:
        Facts for `agree`: the shape, the dtype, and whether the tensor needs a gradient.
    """
    shape = [str(size) for size in tensor.shape]
    if free_dim is not None and -len(shape) <= free_dim < len(shape):
        shape[free_dim] = "any"
    return {
        f"the shape of {name}": f"[{', '.join(shape)}]",
        f"the dtype of {name}": tensor.dtype,
        # A rank that ran no backward would leave the others waiting in theirs.
        f"whether {name} needs a gradient": tensor.requires_grad and torch.is_grad_enabled(),
    }


def _exchange(group: dist.ProcessGroup, values: Sequence[int], size: int, channel: int) -> list[list[int]]:
    payload = array("q", values).tobytes().ljust(8 * size, b"\0")
    messages = hosts.all_gather_bytes(group, payload, [len(payload)] * group.size(), channel)
    return [array("q", message).tolist() for message in messages]


def _explain(group: dist.ProcessGroup, as_text: dict[str, str], problem: str | None, channel: int) -> str:
    reports = gather_objects(group, (problem, as_text), channel)
    ranks = dist.get_process_group_ranks(group)
    for rank, (remote_problem, _) in zip(ranks, reports, strict=True):
        if remote_problem:
            return f"On rank {rank}: {remote_problem}" if len(ranks) > 1 else str(remote_problem)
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
