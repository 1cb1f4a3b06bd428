import random

import pytest
import torch

from longshard.dtensor import Assignment
from longshard.kernels.npu import segments
from tests.support.npu_stand_in import lower_right_mask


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
        assert segments.objection(ranges) is None
        seen = torch.zeros(len(ranges), length)
        for call in segments.vendor_calls(ranges, rng.choice([None, 1, 7])):
            visible, _ = lower_right_mask(call.query_ends, call.key_ends)
            seen[call.rows].index_add_(1, call.key_rows("cpu"), visible.float())
        assert torch.equal(seen, allowed[assignment.positions(rank)].float())
