"""The pretend accelerator must catch the faults that it is there to catch."""

import pytest
import torch
import torch.distributed as dist

from longshard.collectives.agreement import agree
from tests.support import pretend


@pretend.on_ranks(1)
def test_it_refuses_host_tensors():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(4, device="pretend") + torch.ones(4)
    with pytest.raises(RuntimeError, match=r"on the host|device type cpu"):
        dist.all_reduce(torch.ones(4))


@pretend.on_ranks(1)
def test_it_refuses_freed_memory():
    values = torch.ones(4, device="pretend")
    values.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        values.sum()


@pretend.on_ranks(1)
def test_it_counts_memory_and_host_waits():
    with pretend.recording() as log:
        values = torch.arange(1000.0, device="pretend")
        assert (values * 2)[3].item() == 6
        assert len(values[:10][values[:10] > 6]) == 3
        assert values[:2].tolist() == [0, 1]
    assert log.peak == 8000
    assert [wait.kind for wait in log.waits] == ["_local_scalar_dense", "index", "copy to the host"]


@pretend.on_ranks(1)
def test_a_non_blocking_copy_needs_pinned_memory_and_a_wait():
    with pretend.recording() as log:
        values, host = torch.ones(4).to("pretend", non_blocking=True), torch.empty(4, pin_memory=True)
        host.copy_(values, non_blocking=True)
        assert host.isnan().all()
        torch.Event().synchronize()
        assert host.tolist() == [1] * 4
    assert ([each.kind for each in log.pageable], len(log.waits), log.pinned_peak) == (["copy to the device"], 1, 16)


@pretend.on_ranks(2)
def test_it_logs_collectives_and_finds_another_order():
    group, values = dist.new_group(), [torch.ones(4, device="pretend", dtype=d) for d in (torch.float32, torch.int64)]
    with pretend.recording() as log:
        agree(group, {})
        calls = list(zip(values, (group, None), strict=True))[:: 1 if dist.get_rank() else -1]
        for work in [dist.all_reduce(tensor, group=each, async_op=True) for tensor, each in calls]:
            work.wait()
    assert [each.tolist() for each in values] == [[2] * 4] * 2
    on_host = [each.kind for each in log.collectives if each.on_host]
    assert (set(on_host), len(log.collectives) - len(on_host)) == ({"send", "recv"}, 2)
    with pytest.raises(AssertionError, match="Collective 0 is"):
        pretend.assert_same_collectives(log)
