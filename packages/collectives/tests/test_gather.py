import gc
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from longshard.collectives import start_gather
from longshard.dtensor import SequenceLayout, init_mesh
from tests.support.events import recorded_events
from tests.support.ranks import on_ranks


def small_layout():
    return SequenceLayout.balanced(11, init_mesh(cp=dist.get_world_size())["cp"], [7, 4])


def shard_of_ones(layout):
    return torch.ones(1, len(layout.positions), 3, requires_grad=True)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@on_ranks()
def test_gather_undoes_shard_and_sums_gradients(ranks):
    mesh, rng = init_mesh(cp=ranks)["cp"], random.Random(ranks)
    for _ in range(40):
        documents = [rng.randint(0, rng.choice([1, 12])) for _ in range(rng.randint(1, 4))]
        length, dim = sum(documents), rng.choice([0, 1, -1])
        layout = rng.choice([SequenceLayout.contiguous, SequenceLayout.balanced])(length, mesh, documents)
        dtypes = rng.sample([torch.float64, torch.float32, torch.bfloat16, torch.int32, torch.bool], rng.randint(1, 4))
        wholes = [torch.randint(9, (length, rng.randint(1, 3), 1)).movedim(0, dim).to(dtype) for dtype in dtypes]
        shards = [layout.shard(t, dim).requires_grad_(t.is_floating_point() and rng.random() < 0.8) for t in wholes]
        gathered = start_gather(shards, layout, dim).wait()
        torch.testing.assert_close(gathered, wholes, rtol=0, atol=0)
        assert [t.requires_grad for t in gathered] == [t.requires_grad for t in shards]
        if trained := [t for t in gathered if t.requires_grad]:
            torch.autograd.backward(trained, [t.detach() * (dist.get_rank() + 1) for t in trained])
        for shard in (shard for shard in shards if shard.requires_grad):
            assert torch.equal(shard.grad, shard * sum(range(ranks + 1)))


@on_ranks(3)
def test_half_precision_gradients_are_summed_in_fp32():
    layout = small_layout()
    shard = shard_of_ones(layout).detach().bfloat16().requires_grad_()
    (whole,) = start_gather([shard], layout).wait()
    whole.backward(torch.full_like(whole, [256, 1, 1][dist.get_rank()]))  # in bf16, 256 + 1 is 256
    assert (shard.grad == 258).all()


@on_ranks(2)
def test_one_collective_each_way_with_compute_between():
    layout = small_layout()
    key, rope, query = (shard_of_ones(layout) for _ in range(3))
    with recorded_events() as events:
        pending = start_gather([key, rope], layout)
        between = query.sin()
        first, again = pending.wait(), pending.wait()
        (first[0].sum() + again[0].sum() + again[1].sum() + between.sum()).backward()
    story = [
        name for name in events if name.startswith(("longshard::", "c10d::")) or name in ("aten::sin", "aten::cos")
    ]
    assert story == [
        *("longshard::gather.start", "c10d::_allgather_base_", "aten::sin", *["longshard::gather.wait"] * 2),
        *("longshard::gather.backward_start", "c10d::alltoall_base_", "aten::cos", "longshard::gather.backward_wait"),
    ]
    assert (key.grad == 4).all()
    assert (rope.grad == 2).all()


@on_ranks(2)
def test_calls_share_no_state():
    layout = small_layout()
    shards = [shard_of_ones(layout) for _ in range(4)]
    pending = [start_gather([shard * number], layout) for number, shard in enumerate(shards)]
    with torch.no_grad():
        assert not pending[1].wait()[0].requires_grad
    losses = {number: pending[number].wait()[0].square().sum() for number in (3, 1, 2)}
    losses[1].backward(retain_graph=True)
    (losses[1] + losses[3]).backward()
    assert [None if s.grad is None else s.grad.unique().tolist() for s in shards] == [None, [8], None, [36]]


@on_ranks(2)
def test_a_write_after_start_is_not_sent():
    layout = small_layout()
    shard = shard_of_ones(layout).detach()
    pending = start_gather([shard], layout)
    shard.zero_()
    assert (pending.wait()[0] == 1).all()


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_a_checkpointed_gather_sums_gradients(reentrant):
    layout = small_layout()
    shard = shard_of_ones(layout)
    checkpoint(lambda x: start_gather([x], layout).wait()[0].square(), shard, use_reentrant=reentrant).sum().backward()
    assert (shard.grad == 4).all()


@on_ranks(2)
def test_gathered_memory_is_freed_without_the_garbage_collector():
    gc.disable()
    layout = small_layout()
    (whole,) = start_gather([shard_of_ones(layout)], layout).wait()
    storage, loss = weakref.ref(whole.untyped_storage()), whole.square().sum()
    del whole
    assert storage() is not None
    loss.backward()
    assert storage() is None


@on_ranks(2)
def test_invalid_arguments_are_refused():
    layout = small_layout()
    with pytest.raises(ValueError, match=r"layout\.shard"):
        start_gather([torch.ones(1, 11, 3)], layout)
    with pytest.raises(ValueError, match="list of tensors"):
        start_gather(shard_of_ones(layout), layout)
    with pytest.raises(ValueError, match="has no dim=7"):
        start_gather([shard_of_ones(layout)], layout, 7)
    with pytest.raises(ValueError, match="must be a SequenceLayout"):
        start_gather([shard_of_ones(layout)], layout.mesh)
