import random
from itertools import pairwise

import pytest
import torch

from longshard.dtensor import Assignment
from longshard.kernels.segmented.calls import Limits, causal_calls, copies_too_much, dense_calls


def times_seen(calls, queries, keys):
    seen = torch.zeros(queries, keys)
    for call in calls:
        rows, columns = torch.arange(queries)[call.queries], torch.arange(keys)[call.keys]
        assert len(rows.unique()) == len(rows)
        for own, theirs in zip(*(pairwise([0, *ends]) for ends in (call.query_ends, call.key_ends)), strict=True):
            visible = torch.ones(own[1] - own[0], theirs[1] - theirs[0])
            if call.is_causal:
                assert 0 < len(visible) <= visible.shape[1]
                visible = visible.tril(visible.shape[1] - len(visible))
            seen.index_put_((rows[slice(*own), None], columns[slice(*theirs)]), visible, accumulate=True)
    return seen


@pytest.mark.parametrize("seed", range(60))
def test_no_query_of_any_layout_sees_a_future_key_or_another_documents(seed):
    rng = random.Random(seed)
    documents = [rng.randint(1, rng.choice([3, 60])) for _ in range(rng.randint(1, 9))]
    length, ranks = sum(documents), rng.randint(1, 6)
    limits = Limits(rng.choice([1, 3, 256]), rng.choice([1, 7, 10**6]), rng.choice([60, 100, 10**6]))
    assignment = rng.choice([Assignment.contiguous, Assignment.balanced])(length, ranks, documents)
    document_of = torch.arange(len(documents)).repeat_interleave(torch.tensor(documents))
    allowed = (document_of[:, None] == document_of).tril()
    for rank in (rank for rank, size in enumerate(assignment.sizes) if size):
        ranges = assignment.key_ranges(rank)
        assert not copies_too_much(ranges, causal=True)
        calls = causal_calls(ranges, limits)
        assert torch.equal(times_seen(calls, len(ranges), length), allowed[assignment.positions(rank)].float())


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.parametrize("only_causal", [True, False])
def test_dense_calls_show_each_query_each_of_its_keys_once(seed, only_causal):
    rng, rows = random.Random(seed), []
    for _ in range(rng.randint(1, 6)):
        start, size, steps = rng.randint(0, 20), rng.randint(0, 30), (rng.choice([0, 0, 1, 2]), rng.randint(0, 1))
        ends = [(start + row * steps[0], start + size + row * steps[1]) for row in range(rng.randint(1, 25))]
        rows += [(min(first, last), last) for first, last in ends]
    ranges, keys, max_keys = torch.tensor(rows), torch.arange(80), rng.choice([1, 7, 40, 1000])
    limits = Limits(rng.choice([1, 3, 256]), max_keys, max_keys, only_causal)
    calls = dense_calls(ranges, limits)
    assert torch.equal(times_seen(calls, len(rows), 80), ((ranges[:, :1] <= keys) & (keys < ranges[:, 1:])).float())
    assert all(call.key_ends[-1] <= max_keys and len(call.key_ends) <= limits.segments for call in calls)
    assert not only_causal or all(call.is_causal for call in calls)
