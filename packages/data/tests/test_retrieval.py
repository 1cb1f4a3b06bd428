"""The probes that test retrieval, and the lookups that teach it."""

import itertools
import re

import pytest
import torch

from longshard.data import DataError, WholeSequences, byte_tokenizer
from longshard.data.retrieval import DEPTHS, Kind, RetrievalProbes, Task, WithLookups
from tests.support.corpora import corpus_of, write_rows

ANSWERS = {Kind.DIGITS: r"\d{5}", Kind.WORDS: "[a-z]+ [a-z]+ [a-z]+", Kind.CODE: "[0-9a-f]{6}"}


@pytest.fixture
def corpus(tmp_path):
    return corpus_of(write_rows(tmp_path / "rows.jsonl", [{"text": "#" * size} for size in (20, 300, 500, 900)]))


def text_of(ids):
    return byte_tokenizer().decode(ids)


@pytest.mark.parametrize("task", Task)
def test_each_answer_stands_once_in_the_text_at_its_depth(corpus, task):
    probe = RetrievalProbes(corpus, byte_tokenizer()).probe(task, 50_000)
    text = text_of(probe.input_ids)
    assert len(text) == 50_000
    for kind, depth, positions in probe.questions:
        answer = text[positions.start : positions.stop]
        assert re.fullmatch(ANSWERS[kind], answer)
        assert text.count(answer) == 2
        assert text.index(answer) / len(text) == pytest.approx(depth, abs=0.08)
        lead = text[text.rindex("\n", 0, positions.start) : positions.start]
        assert text.count(lead) == (1 if task is Task.CHAIN else 2)


@pytest.mark.parametrize(("task", "length", "samples"), [(Task.ONE_KEY, 2000, 5), (Task.MANY_KEYS, 9000, 1)])
def test_the_samples_cover_every_kind_at_every_depth(corpus, task, length, samples):
    probes = RetrievalProbes(corpus, byte_tokenizer())
    asked = [question[:2] for sample in range(samples) for question in probes.probe(task, length, sample).questions]
    assert sorted(asked) == sorted(itertools.product(Kind, DEPTHS))


def test_a_short_context_gets_fewer_questions_or_an_error(corpus):
    probes = RetrievalProbes(corpus, byte_tokenizer())
    assert 1 <= len(probes.probe(Task.MANY_KEYS, 600).questions) <= 4
    with pytest.raises(DataError, match="100 are too few"):
        probes.probe(Task.MANY_KEYS, 100)


def test_a_chat_has_the_text_in_the_users_turn_and_the_answers_in_the_assistants(corpus):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "<u>{{ messages[0].content }}</u>{% if add_generation_prompt %}<a {{ mode }}>{% endif %}"
    probes = RetrievalProbes(corpus, tokenizer, chat=True, chat_template_kwargs={"mode": "brief"})
    probe = probes.probe(Task.ONE_KEY, 1000)
    user, assistant = text_of(probe.input_ids).split("</u><a brief>")
    assert user.startswith("<u>#")
    assert (len(probe.input_ids), assistant.count("\n"), "#" in assistant) == (1000, 3, False)
    for tokenizer.chat_template, message in (
        ("Nothing.", "exactly once"),
        ("{{ raise_exception('No') }}", "fails.*No"),
    ):
        with pytest.raises(DataError, match=message):
            RetrievalProbes(corpus, tokenizer, chat=True)


@pytest.mark.parametrize("positions", [600, 5000])
def test_lookups_keep_the_documents_lengths_and_stay_within_the_model(corpus, positions):
    plain = WholeSequences(corpus, 600, 0)
    numbers = range(plain.per_epoch)
    batch = WithLookups(plain, byte_tokenizer(), vocabulary=200, positions=positions).batch(numbers)
    assert torch.equal(batch["cu_seq_lens_q"], plain.batch(numbers)["cu_seq_lens_q"])
    columns = torch.cat([batch["input_ids"], batch["labels"], batch["position_ids"]])
    for ids, labels, position_ids in columns.split(plain.document_lengths(numbers), 1):
        planted = ids[labels == -100]
        assert (ids[0], position_ids[0]) == (corpus.read(0, 0, 1)[0][0], 0)
        assert position_ids.diff().min() == 1
        assert position_ids[-1] < positions
        assert len(planted) == 0 if len(ids) < 64 else len(ids) // 3 < len(planted) <= len(ids) // 2
        assert all(
            count % 2 == 0 and (token < 200 or token == 256) for token, count in enumerate(planted.bincount()) if count
        )
    assert batch["position_ids"].max() > positions // 2


def test_a_sequences_lookups_depend_only_on_its_number_and_the_seed(corpus):
    def ids(seed, numbers):
        stream = WithLookups(WholeSequences(corpus, 600, 0), byte_tokenizer(), vocabulary=257, positions=900, seed=seed)
        return stream.batch(numbers)["input_ids"]

    assert torch.equal(ids(0, [2, 1]), torch.cat([ids(0, [2]), ids(0, []), ids(0, [1])], 1))
    assert not torch.equal(ids(0, [2, 1]), ids(1, [2, 1]))
