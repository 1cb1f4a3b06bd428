from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from longshard.fully_shard import (
    apply_to_tensors,
    cast_fp_tensor,
    grad_ready_stream,
    set_grad_reduce_handle,
    wait_grad_handle,
)


def handle(events, name):
    return SimpleNamespace(wait=lambda: events.append(name))


def test_callbacks_run_once_on_the_side_stream():
    streams = []
    with grad_ready_stream():
        side = torch.cpu.current_stream()
    set_grad_reduce_handle(None, lambda: streams.append(torch.cpu.current_stream()))
    assert streams == []
    wait_grad_handle()
    wait_grad_handle()
    assert streams == [side]
    assert torch.cpu.current_stream() is not side


def test_a_callback_that_sets_another_handle():
    events = []
    set_grad_reduce_handle(handle(events, "a"), partial(set_grad_reduce_handle, handle(events, "inner")))
    set_grad_reduce_handle(handle(events, "b"))
    assert events == ["a", "inner"]
    wait_grad_handle()
    assert events == ["a", "inner", "b"]


def test_a_callback_that_raises_loses_no_other():
    events = []
    set_grad_reduce_handle(handle(events, "a"), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        set_grad_reduce_handle(handle(events, "b"), lambda: events.append("after b"))
    wait_grad_handle()
    assert events == ["a", "b", "after b"]


@dataclass(frozen=True)
class Record:
    value: object
    later: int = field(init=False, default=7)


def test_apply_to_tensors_keeps_types():
    real, whole, Pair = torch.ones(2), torch.ones(2, dtype=torch.int64), namedtuple("Pair", "a b")
    given = Record(OrderedDict(x=[Pair(real, "text"), (whole, {real})], y=defaultdict(list, z=pack_sequence([real]))))
    found = apply_to_tensors(partial(cast_fp_tensor, torch.float16), given)
    pair, (integers, members) = found.value["x"]
    assert (type(found.value), found.later, found.value["y"].default_factory) == (OrderedDict, 7, list)
    assert (pair.a.dtype, pair.b, members.pop().dtype) == (torch.float16, "text", torch.float16)
    assert integers is whole
    assert (found.value["y"]["z"].data.dtype, found.value["y"]["z"].batch_sizes.tolist()) == (torch.float16, [1, 1])
    assert given.value["x"][0].a is real
