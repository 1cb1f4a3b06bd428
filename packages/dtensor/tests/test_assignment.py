import random

import pytest
import torch

from longshard.dtensor import Assignment


def random_documents(rng, length, typical):
    documents = []
    while length:
        documents.append(min(length, int(rng.lognormvariate(0, 1.5) * typical)))
        length -= documents[-1]
    return documents


@pytest.mark.parametrize("assign", [Assignment.contiguous, Assignment.balanced])
@pytest.mark.parametrize("seed", range(40))
def test_each_token_is_held_once_and_sees_its_documents_keys(assign, seed):
    rng = random.Random(seed)
    ranks, length = rng.randint(1, 9), rng.choice([0, 1, 2, rng.randint(3, 9), rng.randint(10, 400)])
    documents = random_documents(rng, length, rng.choice([2, 20, 200]))
    assignment = assign(length, ranks, documents)
    first_of = [sum(documents[:number]) for number, size in enumerate(documents) for _ in range(size)]
    held = [assignment.positions(rank).tolist() for rank in range(ranks)]
    assert sorted(token for tokens in held for token in tokens) == list(range(length))
    for rank, tokens in enumerate(held):
        assert tokens == sorted(tokens)
        assert [token for run in assignment.runs[rank].tolist() for token in range(*run)] == tokens
        assert assignment.key_ranges(rank).tolist() == [[first_of[token], token + 1] for token in tokens]


@pytest.mark.parametrize(("length", "ranks"), [(10, 4), (9, 4), (5, 4), (2, 4), (12, 3)])
def test_contiguous_cuts_as_chunk_does(length, ranks):
    chunks = [chunk.tolist() for chunk in torch.arange(length).chunk(ranks)]
    assignment = Assignment.contiguous(length, ranks)
    assert [assignment.positions(rank).tolist() for rank in range(ranks)] == chunks + [[]] * (ranks - len(chunks))


def assert_balanced(ranks, documents):
    assignment = Assignment.balanced(sum(documents), ranks, documents)
    visible = torch.cat([torch.arange(1, size + 1) for size in documents])
    pairs = torch.stack([visible[tokens].sum() for tokens in assignment.order.split(assignment.sizes)]).double()
    assert max(assignment.sizes) - min(assignment.sizes) <= 1
    assert (pairs / pairs.mean() - 1).abs().max() <= 0.02
    assert max(int((assignment.positions(rank).diff() != 1).sum()) for rank in range(ranks)) < 8


@pytest.mark.parametrize("ranks", [2, 3, 4, 7, 16, 100, 1024])
@pytest.mark.parametrize("typical", [30, 1000, 10**9])
def test_balanced_from_1000_tokens_a_rank(ranks, typical):
    assert_balanced(ranks, random_documents(random.Random(ranks), 1000 * ranks + 13, typical))


def cut_documents(assignment):
    owners = torch.repeat_interleave(torch.tensor(assignment.sizes))[assignment.order.argsort()]
    return [len(part) for part in owners.split(assignment.documents) if len(part.unique()) > 1]


@pytest.mark.parametrize("seed", range(10))
def test_a_bisection_cuts_one_short_document_at_most(seed):
    rng = random.Random(seed)
    documents = [rng.randint(100, 1000) for _ in range(48)]
    assert_balanced(4, documents)
    assert len(cut_documents(Assignment.balanced(sum(documents), 4, documents))) <= 3


@pytest.mark.parametrize("documents", [[500] * 48, [300, 700, 700, 300] * 2, [900, 100, 100, 900, 100, 100, 900, 900]])
def test_documents_that_share_out_evenly_stay_whole(documents):
    assert cut_documents(Assignment.balanced(sum(documents), 4, documents)) == []


def test_one_document_with_most_work_and_few_tokens_is_balanced():
    assert_balanced(4, [3] * 2000 + [2000] + [2] * 4000)


@pytest.mark.parametrize(
    ("length", "documents", "message"),
    [(5, [2, 2], "add up to 4"), (5, [7, -2], "negative"), (-1, None, "between 0"), (2**31, None, "2,147,483,647")],
)
def test_invalid_lengths_are_refused(length, documents, message):
    with pytest.raises(ValueError, match=message):
        Assignment.balanced(length, 2, documents)
