import random

import pytest
import torch

from longshard.dtensor import Assignment
from longshard.kernels.npu import segments
from tests.support.npu_stand_in import lower_right_mask


def times_seen(calls, queries, keys):
    seen = torch.zeros(queries, keys)
    for call in calls:
        rows, columns = torch.arange(queries)[call.queries], torch.arange(keys)[call.keys]
        assert len(rows.unique()) == len(rows)
        seen.index_put_((rows[:, None], columns), lower_right_mask(*call[2:])[0].float(), accumulate=True)
    return seen


@pytest.mark.parametrize("seed", range(60))
def test_no_query_of_any_layout_sees_a_future_key_or_another_documents(seed, monkeypatch):
    rng = random.Random(seed)
    documents = [rng.randint(1, rng.choice([3, 60])) for _ in range(rng.randint(1, 9))]
    length, ranks = sum(documents), rng.randint(1, 6)
    monkeypatch.setattr(segments, "MAX_SEGMENTS", rng.choice([1, 3, 256]))
    monkeypatch.setattr(segments, "MAX_KEYS", rng.choice([60, 100, 10**6]))
    assignment = rng.choice([Assignment.contiguous, Assignment.balanced])(length, ranks, documents)
    document_of = torch.arange(len(documents)).repeat_interleave(torch.tensor(documents))
    allowed = (document_of[:, None] == document_of).tril()
    for rank in (rank for rank, size in enumerate(assignment.sizes) if size):
        ranges = assignment.key_ranges(rank)
        assert not segments.copies_too_much(ranges, causal=True)
        calls = segments.causal_calls(ranges, rng.choice([None, 1, 7]))
        assert torch.equal(times_seen(calls, len(ranges), length), allowed[assignment.positions(rank)].float())


@pytest.mark.parametrize("seed", range(100))
def test_dense_calls_show_each_query_each_of_its_keys_once(seed, monkeypatch):
    rng, rows = random.Random(seed), []
    for _ in range(rng.randint(1, 6)):
        start, size, steps = rng.randint(0, 20), rng.randint(0, 30), (rng.choice([0, 0, 1, 2]), rng.randint(0, 1))
        ends = [(start + row * steps[0], start + size + row * steps[1]) for row in range(rng.randint(1, 25))]
        rows += [(min(first, last), last) for first, last in ends]
    monkeypatch.setattr(segments, "MAX_SEGMENTS", rng.choice([1, 3, 256]))
    ranges, keys, max_keys = torch.tensor(rows), torch.arange(80), rng.choice([1, 7, 40, 1000])
    calls = segments.dense_calls(ranges, max_keys)
    assert torch.equal(times_seen(calls, len(rows), 80), ((ranges[:, :1] <= keys) & (keys < ranges[:, 1:])).float())
    assert all(call.key_ends[-1] <= max_keys and len(call.key_ends) <= segments.MAX_SEGMENTS for call in calls)
