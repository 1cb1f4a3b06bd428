import os
import random
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from longshard.collectives import FetchPlan, start_fetch
from longshard.collectives.machines import local_size_of
from longshard.dtensor import Assignment, SequenceLayout, UserError, init_mesh
from tests.support.events import recorded_events
from tests.support.ranks import on_first_rank, on_ranks


def rows_of(runs):
    return sorted({row for start, end in runs for row in range(start, end)})


def random_runs(rng, ranks):
    """Ranks that hold or want nothing, runs that overlap, and now and then nearly everything for everyone."""
    length = rng.choice([0, 1, 7, 40])
    cuts = [0, *sorted(rng.randint(0, length) for _ in range(rng.choice([0, 3, 30]))), length]
    held = [[] for _ in range(ranks)]
    for run in pairwise(cuts):
        held[rng.randrange(ranks)].append(run)
    counts = [rng.randint(0, most) for most in [rng.choice([1, 2, 12])] * ranks]
    return held, [[sorted(rng.choices(range(length + 1), k=2)) for _ in range(count)] for count in counts], length


@contextmanager
def messages():
    """Yields a list of each all-to-all's rows for every rank."""
    splits = []
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        yield splits
    splits += [call.args[3] for call in exchange.call_args_list]


@pytest.mark.parametrize(("ranks", "machine"), [(1, 8), (3, 8), (3, 1), (4, 2), (6, 3)])
@on_ranks()
def test_any_plan_fetches_its_rows_and_sums_their_gradients(ranks, machine):
    os.environ["LOCAL_WORLD_SIZE"] = str(machine)
    mesh, rng, rank = init_mesh(cp=ranks)["cp"], random.Random(ranks), dist.get_rank()
    for _ in range(40):
        (held, wanted, length), dim = random_runs(rng, ranks), rng.choice([0, 1, -1])
        plan, mine = FetchPlan(held, wanted), torch.tensor(rows_of(held[rank]), dtype=torch.int64)
        assert plan.rows(rank).tolist() == rows_of(wanted[rank])
        dtypes = rng.sample([torch.float64, torch.float32, torch.bfloat16, torch.int32, torch.bool], rng.randint(1, 3))
        wholes = [torch.randint(9, (length, rng.choice([1, 3, 4]), 1)).movedim(0, dim).to(dtype) for dtype in dtypes]
        shards = [t.index_select(dim, mine).requires_grad_(t.is_floating_point()) for t in wholes]
        fetched = start_fetch(shards, plan, mesh, dim).wait()
        torch.testing.assert_close(fetched, [t.index_select(dim, plan.rows(rank)) for t in wholes], rtol=0, atol=0)
        if trained := [t for t in fetched if t.requires_grad]:
            torch.autograd.backward(trained, [t.detach() * (rank + 1) for t in trained])
        factors = torch.tensor([sum(r + 1 for r in range(ranks) if row in rows_of(wanted[r])) for row in mine.tolist()])
        for shard in (shard for shard in shards if shard.requires_grad):
            assert torch.equal(shard.grad, (shard.movedim(dim, -1) * factors).movedim(-1, dim).to(shard.dtype))


@pytest.mark.parametrize("window", [None, 1, 4])
@pytest.mark.parametrize("seed", range(10))
def test_a_rank_fetches_just_what_its_queries_see(seed, window):
    rng = random.Random(seed)
    ranks, documents = rng.randint(1, 7), [rng.randint(0, rng.choice([3, 30])) for _ in range(rng.randint(1, 12))]
    assignment = rng.choice([Assignment.balanced, Assignment.contiguous])(sum(documents), ranks, documents)
    plan = FetchPlan.visible(assignment, window)
    for rank in range(ranks):
        ranges, rows = assignment.key_ranges(rank), plan.rows(rank).tolist()
        if window:
            ranges[:, 0].clamp_(min=ranges[:, 1] - window)
        assert rows == rows_of(ranges.tolist())
        renumbered = plan.renumber(rank, ranges).tolist()
        assert [rows[start:end] for start, end in renumbered] == [list(range(*each)) for each in ranges.tolist()]


@on_ranks(3)
def test_entries_that_pool_four_tokens_and_have_a_layout_of_their_own():
    mesh, rank, documents = init_mesh(cp=3)["cp"], dist.get_rank(), [23, 2, 41, 7]
    layout = SequenceLayout.balanced(sum(documents), mesh, documents)
    assignment, whole = layout.assignment, torch.randn(layout.length, 5, dtype=torch.float64, requires_grad=True)
    tokens = torch.arange(layout.length)
    (lasts,) = ((tokens - assignment.document_starts(tokens)) % 4 == 3).nonzero(as_tuple=True)
    # An entry belongs to the rank that holds its last token. A query sees its document's finished entries.
    held = [torch.searchsorted(lasts, runs) for runs in assignment.runs]
    ranges = [torch.searchsorted(lasts, assignment.key_ranges(r).long()) for r in range(3)]
    halo, entries = FetchPlan.visible(assignment, window=4), FetchPlan(held, ranges)

    def sums(table, ranges):
        return torch.stack([table[start:end].sin().sum() for start, end in ranges.tolist()])

    expected = [sums(whole[lasts[:, None] - torch.arange(4)].mean(1), each) for each in ranges]
    torch.cat(expected).sum().backward()
    shard = layout.shard(whole.detach(), 0).requires_grad_()
    (near,) = start_fetch([shard], halo, mesh, dim=0).wait()
    own = near[halo.renumber(rank, lasts[rows_of(held[rank].tolist())][:, None] - torch.arange(4))].mean(1)
    found = sums(start_fetch([own], entries, mesh, dim=0).wait()[0], entries.renumber(rank, ranges[rank]))
    found.sum().backward()
    torch.testing.assert_close((found, shard.grad), (expected[rank], layout.shard(whole.grad, 0)))


@on_ranks(3)
def test_half_precision_gradients_are_summed_in_fp32():
    held = [[(10 * rank, 10 * rank + 10)] for rank in range(3)]
    shard = torch.ones(1, 10, 2, dtype=torch.bfloat16, requires_grad=True)
    (row,) = start_fetch([shard], FetchPlan(held, [[(25, 26)]] * 3), init_mesh(cp=3)["cp"]).wait()
    row.backward(torch.full_like(row, [256, 1, 1][dist.get_rank()]))  # in bf16, 256 + 1 is 256
    assert shard.grad.unique().tolist() == [[0], [0], [0, 258]][dist.get_rank()]


@pytest.mark.parametrize(
    ("documents", "collectives"),
    [([400], ["_allgather_base_", "alltoall_base_"]), ([37] * 11, ["alltoall_base_"] * 2), ([25] * 16, [])],
)
@on_ranks(4)
def test_the_plan_chooses_the_collectives_and_predicts_their_rows(documents, collectives):
    layout = SequenceLayout.balanced(sum(documents), init_mesh(cp=4)["cp"], documents)
    plan, shard = FetchPlan.visible(layout.assignment), torch.ones(1, len(layout.positions), 2, requires_grad=True)
    with recorded_events() as events, messages() as splits:
        start_fetch([shard], plan, layout.mesh).wait()[0].sum().backward()
    assert [name.removeprefix("c10d::") for name in events if name.startswith("c10d::")] == collectives
    dist.all_reduce(most := torch.tensor(sum(splits[-1]) if splits else 0), dist.ReduceOp.MAX)
    assert most == plan.traffic().backward


@on_ranks(6)
def test_one_documents_gradient_leaves_a_machine_once():
    layout = SequenceLayout.balanced(120, init_mesh(cp=6)["cp"])
    os.environ["LOCAL_WORLD_SIZE"] = "2" if dist.get_rank() else "3"  # the first to ask decides
    on_first_rank(local_size_of, layout.mesh.get_group())
    plan, shard = FetchPlan.visible(layout.assignment), torch.ones(1, 20, 2, requires_grad=True)
    with messages() as splits:
        start_fetch([shard], plan, layout.mesh).wait()[0].sum().backward()
    leaving = sum(rows for each in splits for rank, rows in enumerate(each) if rank // 3 != dist.get_rank() // 3)
    assert 3 * leaving == plan.traffic(3).backward_between == 60  # a ring sends 100


@pytest.mark.parametrize("documents", [[2**20], [2**19] * 2, [2**17] * 8, [30011] * 35, [999] * 1000], ids=len)
def test_no_plan_sends_more_between_machines_than_a_ring(documents):
    length = sum(documents)
    traffic = FetchPlan.visible(Assignment.balanced(length, 64, documents)).traffic(8)
    assert max(traffic.forward_between, traffic.backward_between) <= 63 * -(-length // 64)


@pytest.mark.parametrize(
    ("held", "wanted", "message"),
    [
        ([[(0, 4)]], [[], []], "one entry for each rank"),
        ([[(0, 4)], [(3, 6)]], [[], []], "each once"),
        ([[(1, 4)]], [[]], "from 0 on"),
        ([[(2, 4), (0, 2)]], [[]], "ascending"),
        ([[(0, 4)]], [[(2, 5)]], "hold only 4"),
        ([[(0, 4)]], [[(3, 2)]], "start <= end"),
        ([[(0, 4)]], [[0, 1, 2]], "integer pairs"),
    ],
)
def test_malformed_plans_are_refused(held, wanted, message):
    with pytest.raises(UserError, match=message):
        FetchPlan(held, wanted)


@on_ranks(1)
def test_arguments_that_do_not_fit_the_plan_are_refused():
    mesh, plan = init_mesh(), FetchPlan([[(0, 4)]], [[(1, 2)]])
    with pytest.raises(UserError, match="no rank 1"):
        plan.rows(1)
    with pytest.raises(UserError, match="holds 4 rows"):
        start_fetch([torch.ones(1, 5)], plan, mesh["cp"])
    with pytest.raises(UserError, match="1-D mesh of 1 ranks"):
        start_fetch([torch.ones(1, 4)], plan, mesh)
    with pytest.raises(UserError, match="must be a FetchPlan"):
        start_fetch([torch.ones(1, 4)], SequenceLayout.balanced(4, mesh["cp"]), mesh["cp"])
