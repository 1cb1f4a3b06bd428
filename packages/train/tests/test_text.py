import gzip
import json

import datasets
import pytest
import torch

from longshard.train.data.corpus import Corpus
from longshard.train.data.packing import PackedSequences
from longshard.train.data.texts import find_files
from longshard.train.models.preset import byte_tokenizer

TEXTS = ["naïve = '日本語'\nprint(naïve)\n", "It ends at <|endoftext|> or so.", "z" * 70]


def corpus_of(*sources):
    return Corpus(find_files([str(source) for source in sources], sources[0] / "run"), "text", byte_tokenizer())


def decoded(corpus):
    rows = [corpus.tokens(number, 0, length) for number, length in enumerate(corpus.lengths)]
    assert all(row.tolist().index(256) == len(row) - 1 for row in rows)
    return [byte_tokenizer().decode(row[:-1]) for row in rows]


def json_lines(texts):
    return "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in texts)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_files_as_they_are_saved(tmp_path, encoding, newline):
    (tmp_path / "a [1].TXT").write_text(TEXTS[0], encoding, newline=newline)
    (tmp_path / "b [2].JSONL").write_text(json_lines(TEXTS[1:]).replace("\n", "\n\n"), encoding, newline=newline)
    (tmp_path / "run").mkdir()
    for name in ("empty.txt", "empty.jsonl", "empty.json"):
        (tmp_path / name).touch()
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 1}')
    (tmp_path / ".DS_Store").write_bytes(b"\xff\x00")
    assert decoded(corpus_of(tmp_path)) == TEXTS


def test_parquet_and_globs(tmp_path):
    datasets.Dataset.from_dict({"text": TEXTS}).to_parquet(tmp_path / "rows.parquet")
    assert decoded(corpus_of(tmp_path / "**/*.parquet", tmp_path / "rows.parquet")) == TEXTS


def test_rows_of_other_kinds(tmp_path):
    rows = [{"text": "2020-01-01", "score": float("nan")}, {"text": None, "more": [1]}]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    (tmp_path / "b.csv").write_text('id,text\r\n1,"two\r\nlines, quoted"\r\n2,007\r\n', newline="")
    (tmp_path / "c.json").write_text(json.dumps([{"text": TEXTS[0]}], indent=1))
    assert decoded(corpus_of(tmp_path)) == ["2020-01-01", "two\nlines, quoted", "007", TEXTS[0]]


def test_an_edited_file_is_read_again(tmp_path):
    for text in TEXTS:
        (tmp_path / "a.txt").write_text(text)
        assert decoded(corpus_of(tmp_path)) == [text]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("wide.txt", "text".encode("utf-16"), "wide.txt is not UTF-8"),
        ("bare.txt", "text".encode("utf-16-le"), "bare.txt is not UTF-8"),
        ("loose.csv", b"text\na, b\n", "row 1 has more fields"),
        ("rows.jsonl", b'{"body": "x"}\n', "rows.jsonl.*columns are body"),
        ("cut.jsonl", b'{"text": "x"}\n{"text": "y', "cut.jsonl cannot be read: line 2"),
        ("rows.parquet", b"no", "rows.parquet cannot be read"),
        ("blank.txt", b"\n", "no text in .*blank.txt"),
    ],
)
def test_an_unreadable_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        corpus_of(tmp_path)


def test_a_source_without_files(tmp_path):
    with pytest.raises(ValueError, match="No file matches"):
        corpus_of(tmp_path / "*.txt")


@pytest.mark.parametrize("length", [2, 7, 32, 1000])
def test_each_epoch_holds_every_token_once(tmp_path, length):
    (tmp_path / "rows.jsonl").write_text(json_lines(TEXTS))
    corpus = corpus_of(tmp_path)
    sequences = PackedSequences(corpus, length, seed=3)
    everything = sorted(token for number, size in enumerate(corpus.lengths) for token in corpus.tokens(number, 0, size))
    for epoch in (1, 0):
        batches = [sequences.batch([epoch * sequences.per_epoch + place]) for place in range(sequences.per_epoch)]
        assert sorted(torch.cat([batch["input_ids"][0] for batch in batches]).tolist()) == everything
        assert sum(batch["input_ids"].numel() != length for batch in batches) <= 1
        for batch in batches:
            ends = (batch["input_ids"][0] == 256).nonzero()[:, 0] + 1
            assert set(batch["cu_seq_lens_q"].tolist()) == {0, *ends.tolist(), batch["input_ids"].numel()}
