"""Columns that turn a whole row on or off."""

import pytest

from longshard.data import Corpus, DataError, byte_tokenizer
from tests.support.corpora import corpus_of, documents_of, write_rows

FORMS = [{"text": "off"}, {"prompt": "o", "completion": "ff"}, {"input_ids": [1, 2]}, {"messages": [{"role": "user"}]}]


@pytest.mark.parametrize("switch", [{"weight": 0}, {"train": False}, {"Weight": 0.0}, {"masked": True}], ids=str)
def test_a_row_that_is_turned_off_is_skipped_and_counted(tmp_path, switch):
    corpus = corpus_of(write_rows(tmp_path / "a.jsonl", [*(form | switch for form in FORMS), {"text": "on"}]))
    assert documents_of(corpus) == documents_of(corpus_of(write_rows(tmp_path / "b.jsonl", [{"text": "on"}])))
    assert [note.startswith("4 rows are skipped because their") for note in corpus.notes] == [True]


def test_a_row_is_trained_if_it_is_turned_on_or_the_column_is_no_switch(tmp_path):
    others = [{"weight": 1}, {"train": True}, {"weight": None}, {"loss": 0.0}, {"loss": 2.3}, {"masked": "a [NAME]"}]
    corpus = corpus_of(write_rows(tmp_path / "a.jsonl", [{"text": "on"} | other for other in others]))
    assert (len(corpus.lengths), corpus.notes) == (len(others), [])


def test_a_csv_file_spells_its_switches_as_text(tmp_path):
    (tmp_path / "a.csv").write_text("text,train\na,0\nbb,1\nccc,False\ndddd,TRUE\neeeee,\n")
    assert corpus_of(tmp_path / "a.csv").lengths.tolist() == [3, 5, 6]
    (tmp_path / "b.csv").write_text("text,masked,loss\na,true,\nbb,false,0\nccc,,False\n")
    assert corpus_of(tmp_path / "b.csv").lengths.tolist() == [3]


@pytest.mark.parametrize("column", [{"weight": 0.5}, {"sample_weight": 2}, {"train": "no"}, {"loss_mask": [0, 1]}])
def test_a_weighting_that_would_not_be_applied_is_refused(tmp_path, column):
    with pytest.raises(DataError, match=r"line 1: its .* can only be trained \(1\) or skipped \(0\)"):
        corpus_of(write_rows(tmp_path / "a.jsonl", [{"text": "a"} | column]))


def test_with_a_named_column_such_a_weighting_is_counted_and_ignored(tmp_path):
    corpus = Corpus([write_rows(tmp_path / "a.jsonl", [{"text": "a", "weight": "12 kg"}])], "text", byte_tokenizer())
    assert (len(corpus.lengths), corpus.notes) == (1, ["1 rows have a 'weight' that is ignored"])


def test_a_file_whose_rows_are_all_off_says_so(tmp_path):
    with pytest.raises(DataError, match="1 rows are skipped because their 'train' turns them off"):
        corpus_of(write_rows(tmp_path / "a.jsonl", [{"text": "a", "train": False}]))
