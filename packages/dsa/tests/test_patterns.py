"""Which rows travel for a window and its entries."""

import random

import pytest

from longshard.dsa import KeyPattern, PatternPlans
from longshard.dtensor import Assignment, UserError

SLIDING, SPARSE, HEAVY = KeyPattern(128), KeyPattern(128, 4, 1), KeyPattern(128, 128)


def entries_of(documents, pattern):
    """Each entry's document's start, and its tokens."""
    starts = [sum(documents[:number]) for number in range(len(documents))]
    return [
        (start, range(max(start, end - pattern.span), end))
        for start, length in zip(starts, documents, strict=True)
        for end in (range(start + pattern.rate, start + length + 1, pattern.rate) if pattern.rate else ())
    ]


@pytest.mark.parametrize(
    "pattern", [KeyPattern(3), KeyPattern(1, 1), KeyPattern(5, 4, 1), KeyPattern(2, 3, 2)], ids=str
)
def test_each_rank_fetches_just_what_it_needs_of_its_own_documents(pattern):
    draw = random.Random(0)
    for _ in range(25):
        documents, ranks = [draw.choice([0, 1, 3, 4, 9, 30]) for _ in range(draw.randint(1, 4))], draw.randint(1, 5)
        assignment = draw.choice([Assignment.balanced, Assignment.contiguous])(sum(documents), ranks, documents)
        plans, entries = PatternPlans(assignment, pattern), entries_of(documents, pattern)
        for rank in range(ranks):
            ranges, held = assignment.key_ranges(rank).tolist(), assignment.positions(rank).tolist()
            windows = [list(range(max(start, end - pattern.window), end)) for start, end in ranges]
            seen = [[n for n, (_, each) in enumerate(entries) if start <= each[-1] < end] for start, end in ranges]
            own = [(start, tokens) for start, tokens in entries if tokens[-1] in held]
            assert [list(range(*each)) for each in plans.window_ranges(rank).tolist()] == windows
            assert [list(range(*each)) for each in plans.entry_ranges(rank).tolist()] == seen
            for plan, wanted in [(plans.window, windows), (plans.entries, seen)]:
                assert plan.rows(rank).tolist() == sorted(set().union(*wanted))
            # The halo's fetch may also copy a rank's own unfinished groups, which do not travel.
            assert {*plans.halo.rows(rank).tolist(), *held} == set(held).union(*(tokens for _, tokens in own))
            rows, positions = plans.groups(rank)
            padded = [[start] * (pattern.span - len(tokens)) + list(tokens) for start, tokens in own]
            assert plans.halo.rows(rank)[rows].tolist() == padded
            assert positions.tolist() == [tokens.stop - pattern.rate - start for start, tokens in own]


@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.parametrize("documents", [[2**17], [50_001, 33, 70_000, 11_038], [1000] * 131 + [72]], ids=len)
def test_at_128k_tokens_a_layer_gathers_little_more_than_its_entries_and_halos(ranks, documents):
    assignment = Assignment.balanced(2**17, ranks, documents)
    for pattern, index_width in [(SLIDING, 0), (SPARSE, 128), (HEAVY, 0)]:
        plans, entry = PatternPlans(assignment, pattern), 512 + index_width
        widths = {plans.window: 512, plans.halo: 2 * (1 + pattern.overlap) * entry, plans.entries: entry}
        entries = sum(map(pattern.entries, documents))
        for rank, runs in enumerate(assignment.runs):
            halos = len(runs) * (127 * widths[plans.window] + max(0, pattern.span - 1) * widths[plans.halo])
            assert sum(received(plan, rank) * width for plan, width in widths.items()) <= 1.1 * (
                entries * entry + halos
            )


@pytest.mark.parametrize(
    ("documents", "most"), [([2**17], 1.01), ([50_001, 33, 70_000, 11_038], 1.01), ([2**16] + [512] * 128, 1.03)]
)
def test_the_balanced_layout_evens_out_the_operations_of_a_step_of_v4_flash(documents, most):
    # Seven matmuls of 64 heads of 512 for each attended key, and 6 operations for each of 13 billion active weights.
    attended, scored, each_token = 7 * 2 * 64 * 512, 2 * 64 * 128, 6 * 13e9
    assignment, work = Assignment.balanced(2**17, 8, documents), []
    sparse, heavy = PatternPlans(assignment, SPARSE), PatternPlans(assignment, HEAVY)
    for rank in range(8):
        window, entries = sparse.window_ranges(rank).diff().double(), sparse.entry_ranges(rank).diff().double()
        keys = 43 * window + 21 * entries.clamp(max=512) + 20 * heavy.entry_ranges(rank).diff()
        work.append(float((attended * keys + 21 * scored * entries + each_token).sum()))
    assert max(work) <= most * sum(work) / 8


def received(plan, rank):
    if plan.takes_all_gather(8):
        return (len(plan.sizes) - 1) * max(plan.held_sizes)
    return plan.sizes[rank] - int(plan.counts[rank, rank])


@pytest.mark.parametrize("numbers", [(0,), (4, -1), (4, 2, -1)], ids=str)
def test_a_pattern_refuses_numbers_out_of_range(numbers):
    with pytest.raises(UserError, match="must be positive"):
        KeyPattern(*numbers)
