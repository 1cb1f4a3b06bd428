"""Sources that are mixed by weight."""

from collections import Counter

import pytest

from longshard.data import CutSequences, DataError, MixedSequences, WholeSequences
from tests.support.corpora import corpus_of, write_rows

LENGTH = 32


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """A token's thousands tell its source. Whole documents of the second fill just over half a sequence."""
    folder, sizes = tmp_path_factory.mktemp("sources"), [[5, 32, 70, 11] * 10, [17] * 7, [3, 4]]
    rows = (
        [{"input_ids": [1000 * source + n] * size} for n, size in enumerate(own)] for source, own in enumerate(sizes)
    )
    return [corpus_of(write_rows(folder / f"{source}.jsonl", own)) for source, own in enumerate(rows)]


@pytest.fixture(params=[WholeSequences, CutSequences])
def parts(request, corpora):
    return [request.param(corpus, LENGTH, seed=0) for corpus in corpora]


def tokens_of(sequences, numbers):
    return [sequences.batch([number])["input_ids"][0].tolist() for number in numbers]


def test_the_weights_are_shares_of_the_tokens_however_full_the_sequences_are(parts):
    tokens = MixedSequences(parts, [6, 3, 1]).batch(range(1000))["input_ids"][0]
    assert ((tokens // 1000).bincount() / len(tokens)).tolist() == pytest.approx([0.6, 0.3, 0.1], abs=0.005)


def test_each_source_keeps_its_own_order_through_its_epochs(parts):
    stream = tokens_of(MixedSequences(parts, [2, 5, 0.3]), range(300))
    for source, part in enumerate(parts):
        own = [tokens for tokens in stream if tokens[0] // 1000 == source]
        assert len(own) > part.per_epoch
        assert own == tokens_of(part, range(len(own)))


def test_every_stretch_of_the_stream_has_the_mixture(corpora):
    parts = [CutSequences(corpus, 1, seed=0) for corpus in corpora[:2]]
    sources = [tokens[0] // 1000 for tokens in tokens_of(MixedSequences(parts, [3, 1]), range(100))]
    assert {sum(sources[start : start + 4]) for start in range(97)} == {1}


def test_a_sequence_depends_only_on_its_number(parts):
    numbers = [10**9, 57, 3, 200, 58, 0]
    alone = [tokens_of(MixedSequences(parts, [1, 2, 3]), [number])[0] for number in numbers]
    assert tokens_of(MixedSequences(parts, [1, 2, 3]), numbers[::-1]) == alone[::-1]


def test_only_the_ratios_of_the_weights_matter(parts):
    whole, tenths = (MixedSequences(parts, weights) for weights in ([3, 1, 7], [0.3, 0.1, 0.7]))
    assert (whole.shares, tokens_of(whole, range(100))) == (tenths.shares, tokens_of(tenths, range(100)))


@pytest.mark.parametrize("count", [0, 1, 2, 77])
def test_the_epochs_are_those_that_the_stream_takes(parts, count):
    mixed = MixedSequences(parts, [1, 1, 1])
    taken = Counter(tokens[0] // 1000 for tokens in tokens_of(mixed, range(count)))
    assert mixed.epochs(count) == [taken[source] / part.per_epoch for source, part in enumerate(parts)]


def test_the_documents_lengths_are_known_without_reading_them(parts):
    mixed = MixedSequences(parts, [5, 1, 1])
    assert mixed.document_lengths(range(60)) == mixed.batch(range(60))["cu_seq_lens_q"].diff().tolist()


@pytest.mark.parametrize("weights", [[1, 1], [1, 0, 1], [1, -1, 1], [1, float("nan"), 1], [1, float("inf"), 1]])
def test_bad_weights_are_refused(corpora, weights):
    with pytest.raises(DataError, match="one positive, finite weight"):
        MixedSequences([WholeSequences(corpus, LENGTH, seed=0) for corpus in corpora], weights)
