"""The blocking collectives, the all-to-all and the exchange of rows, against one process."""

import pytest
import torch
import torch.distributed as dist

from longshard import collectives
from longshard.dtensor import SequenceLayout, init_mesh
from tests.support.ranks import on_ranks

RANKS = pytest.mark.parametrize("ranks", [1, 2, 3, 4])


def check(collective, everyones_outputs, shapes):
    """`everyones_outputs` does in one process what `collective` does on this rank's tensor."""
    rank, tensors = dist.get_rank(), [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    mine = tensors[rank].detach().requires_grad_()
    found, expected = collective(mine), everyones_outputs(tensors)
    torch.testing.assert_close(found, expected[rank])
    (found * (rank + 1)).sin().sum().backward()
    sum((output * (other + 1)).sin().sum() for other, output in enumerate(expected)).backward()
    torch.testing.assert_close(mine.grad, tensors[rank].grad)


@RANKS
@on_ranks()
def test_each_differentiable_collective_equals_one_process(ranks):
    rank, world = dist.get_rank(), dist.group.WORLD
    check(
        lambda t: collectives.differentiable_all_gather_concat(t, world, dim=1),
        lambda ts: [torch.cat(ts, 1)] * ranks,
        [(2, (3 * r + 1) % 4, 3) for r in range(ranks)],
    )
    check(
        lambda t: collectives.differentiable_reduce_scatter(t, world, dim=-1),
        lambda ts: [*sum(ts).chunk(ranks, -1), sum(ts)[:, :0]][:ranks],
        [(2, 5)] * ranks,
    )
    splits = [[(source + 2 * target + 1) % 3 for target in range(ranks)] for source in range(ranks)]
    check(
        lambda t: collectives.differentiable_all_to_all_single(t, splits[rank], [row[rank] for row in splits], world),
        lambda ts: [torch.cat([t.split(row)[to] for t, row in zip(ts, splits, strict=True)]) for to in range(ranks)],
        [(sum(row), 2) for row in splits],
    )
    check(
        lambda t: collectives.p2p_exchange(t.T, ranks - 1 - rank), lambda ts: [t.T for t in ts[::-1]], [(2, 3)] * ranks
    )


@RANKS
@on_ranks()
def test_all_to_all_there_and_back(ranks):
    mesh = init_mesh(cp=ranks)["cp"]
    for documents in ([9, 4], [2]):
        layout = SequenceLayout.balanced(sum(documents), mesh, documents)
        held = [layout.assignment.positions(rank) for rank in range(ranks)]
        by_rank = SequenceLayout.of_sizes(layout.sizes, mesh)
        check(
            lambda t, a=by_rank, b=layout: collectives.start_all_to_all([t], a).wait(b)[0],
            lambda ts, held=held: torch.cat(ts, 1)[:, torch.cat(held).argsort()].chunk(ranks, 2),
            [(2, size, 12, 3) for size in layout.sizes],
        )
        check(
            lambda t, layout=layout: collectives.start_all_to_all([t], layout, reverse=True).wait()[0],
            lambda ts, held=held: [torch.cat(ts, 2)[:, tokens] for tokens in held],
            [(2, layout.length, 2, 3)] * ranks,
        )


@on_ranks(4)
def test_ranks_count_within_a_subgroup():
    group, rank = init_mesh(cp=2)["dp_shard"].get_group(), dist.get_rank()
    mine = torch.tensor([2**40 + rank])
    assert collectives.p2p_exchange(mine, 1 - group.rank(), group).item() == 2**40 + (rank + 2) % 4
    assert collectives.differentiable_reduce_scatter(mine.repeat(2), group).item() == 2**41 + 2 * (rank % 2) + 2


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2)
def test_allocating_collectives_return_their_output_and_work(async_op):
    rank = dist.get_rank()
    for collective, shape, expected in [
        (collectives.all_gather_single, (4, 1), [0, 1, 10, 11]),
        (collectives.all_to_all_single, (2, 1), [rank, 10 + rank]),
        (collectives.reduce_scatter_single, (1, 1), [10 + 2 * rank]),
    ]:
        output, work = collective(torch.arange(2.0)[:, None] + 10 * rank, shape, dist.group.WORLD, async_op)
        assert work.wait() if async_op else work is None
        assert output.tolist() == [[value] for value in expected]


@on_ranks(2)
def test_disagreement_raises_on_every_rank():
    rank, world = dist.get_rank(), dist.group.WORLD
    uneven, even = torch.ones(2, 2 + rank), torch.ones(2, 2)
    for message, call in [
        ("disagree on the shape", lambda: collectives.differentiable_all_gather_concat(uneven, world)),
        (
            "disagree on the dtype",
            lambda: collectives.differentiable_reduce_scatter(even.half() if rank else even, world),
        ),
        (
            "its output_splits are",
            lambda: collectives.differentiable_all_to_all_single(
                even, [2 * rank, 2 - 2 * rank], None if rank else [2, 0], world
            ),
        ),
        ("same kind of tensor", lambda: collectives.p2p_exchange(uneven, 1 - rank)),
        ("On rank 1: output_shape must hold 8", lambda: collectives.all_gather_single(even, (8 + rank,), world)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@on_ranks(3)
def test_an_exchange_of_uneven_rows_there_and_back():
    rank, world = dist.get_rank(), dist.group.WORLD
    splits = [[0, 2, 1], [0, 0, 0], [0, 1, 3]][rank]
    values, targets = (
        torch.randn(sum(splits), 2).requires_grad_(),
        torch.arange(3).repeat_interleave(torch.tensor(splits)),
    )
    incoming = collectives.incoming_splits([values, targets], splits, world)
    assert incoming == [[0, 0, 0], [2, 0, 1], [1, 0, 3]][rank]
    arrived, arrived_targets = collectives.start_exchange([values, targets], splits, incoming, world).wait()
    assert arrived_targets.tolist() == [rank] * sum(incoming)
    (back,) = collectives.start_exchange([arrived * rank], incoming, splits, world).wait()
    back.sum().backward()
    assert torch.equal(back, values * targets[:, None])
    assert torch.equal(values.grad, targets[:, None].float().expand(-1, 2))


@on_ranks(3)
def test_an_exchange_refuses_splits_that_do_not_fit():
    with pytest.raises(ValueError, match="On rank 2: The splits"):
        collectives.incoming_splits([torch.ones(3)], [1, 1, 2 if dist.get_rank() == 2 else 1], dist.group.WORLD)
    for message, arguments in [
        ("list of tensors", (torch.ones(3, 3), [1] * 3, [1] * 3, None)),
        ("output_splits must be 3 sizes", ([torch.ones(3)], [1] * 3, [3], None)),
        ("get_group", ([torch.ones(3)], [1] * 3, [1] * 3, init_mesh(cp=3)["cp"])),
    ]:
        with pytest.raises(ValueError, match=message):
            collectives.start_exchange(*arguments)


@on_ranks(2)
def test_agree_on_more_numbers_than_one_message_holds():
    answers = collectives.agree(dist.group.WORLD, {}, [n * (dist.get_rank() + 1) for n in range(100)])
    assert answers == [(n, 2 * n) for n in range(100)]
