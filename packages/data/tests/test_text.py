import bz2
import csv
import datetime
import gzip
import json
import lzma
import tracemalloc

import datasets
import pyarrow
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from longshard.data import Corpus, byte_tokenizer, encoding, rows
from tests.support.corpora import corpus_of, documents_of, write_rows

TEXTS = ["naïve = '日本語'\nprint(naïve)\n", "It ends at <|endoftext|> or so.", "z" * 70]


def decoded(corpus):
    documents = documents_of(corpus)
    assert all(ids.index(256) == len(ids) - 1 and labels == ids for ids, labels in documents)
    return [byte_tokenizer().decode(ids[:-1]) for ids, _ in documents]


def json_lines(texts):
    return "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in texts)


@pytest.mark.parametrize(("codec", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_byte_order_marks_line_ends_and_empty_files_change_nothing(tmp_path, codec, newline):
    (tmp_path / "a [1].TXT").write_text(TEXTS[0], codec, newline=newline)
    (tmp_path / "b [2].JSONL").write_text(json_lines(TEXTS[1:]).replace("\n", "\n\n"), codec, newline=newline)
    (tmp_path / "run").mkdir()
    for name in ("empty.txt", "empty.jsonl", "empty.json"):
        (tmp_path / name).touch()
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 1}')
    (tmp_path / ".DS_Store").write_bytes(b"\xff\x00")
    assert decoded(corpus_of(tmp_path)) == TEXTS


def test_a_parquet_file_is_read_once_through_a_glob_and_its_name(tmp_path):
    datasets.Dataset.from_dict({"text": TEXTS}).to_parquet(tmp_path / "rows.parquet")
    assert decoded(corpus_of(tmp_path / "**/*.parquet", tmp_path / "rows.parquet")) == TEXTS


def test_json_and_csv_rows_keep_their_text_and_blank_ones_are_counted(tmp_path):
    given = [{"text": "2020-01-01", "score": float("nan")}, {"text": None, "more": [1]}]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, given)).encode()))
    (tmp_path / "b.csv").write_text('ID , Text\r\n1,"two\r\nlines, quoted"\r\n2,007\r\n', newline="")
    (tmp_path / "c.json").write_text(json.dumps([{"text": TEXTS[0]}], indent=1))
    (tmp_path / "d.json").write_text(json_lines(TEXTS[1:2]))
    corpus = corpus_of(tmp_path)
    assert decoded(corpus) == ["2020-01-01", "two\nlines, quoted", "007", *TEXTS[:2]]
    assert corpus.notes == corpus_of(tmp_path).notes
    assert [note[:20] for note in corpus.notes] == ["1 blank rows or file", "1 spellings of speci"]


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("a.jsonl.bz2", bz2.compress),
        ("a.JSON.XZ", lzma.compress),
        ("a.jsonl.zst", lambda content: pyarrow.compress(content, "zstd", asbytes=True)),
        ("a.jsonl.00", bytes),
        ("a.jl", bytes),
        ("a.jsonlines.gz", gzip.compress),
        ("a.json.001", bytes),
        ("a.jsonl-00000-of-00002", bytes),
    ],
)
def test_compressed_and_numbered_files_are_read_as_rows(tmp_path, name, compress):
    (tmp_path / name).write_bytes(compress(json_lines(TEXTS).encode("utf-8-sig")))
    assert decoded(corpus_of(tmp_path)) == TEXTS


def test_rows_of_token_ids_keep_their_labels_and_lose_their_padding(tmp_path):
    given = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [0, 8, 9, 0], "labels": [-100, -100, 9, 0]},
        {"input_ids": [1, 1, 3, 4], "attention_mask": [0, 0, 1, 1], "labels": [-100, 0, 3, 4]},
        {"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1], "completion_mask": [1, 1, 0, 1]},
        {"input_ids": [1, 2, 3, 0], "seq_lengths": [1, 2], "attention_mask": [1, 1, 1, 0]},
    ]
    expected = [([5, 6, 7], [5, 6, 7]), ([0, 8, 9, 0], [-100, -100, 9, 0]), ([3, 4], [3, 4])]
    expected += [([1, 2], [1, 2]), ([3, 4], [-100, 4]), ([1], [1]), ([2, 3], [2, 3])]
    table = datasets.Dataset.from_dict(
        {name: [row.get(name) for row in given] for name in given[2] | given[3] | given[4]}
    )
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    for source in (write_rows(tmp_path / "rows.jsonl", given), tmp_path / "rows.parquet", tmp_path / "saved"):
        assert documents_of(corpus_of(source)) == expected
    assert corpus_of(source).labels == 8


@pytest.mark.parametrize("text", ['[{"from": 1, "to": 2}]', "[]", "[citation needed]"])
def test_text_that_only_looks_like_a_chat_stays_text(tmp_path, text):
    rows = write_rows(tmp_path / "a.jsonl", [{"body": text}])
    assert decoded(Corpus([rows], "body", byte_tokenizer())) == [text]


def test_only_the_completion_of_a_prompt_is_trained(tmp_path):
    corpus = corpus_of(write_rows(tmp_path / "a.jsonl", [{"text": None, "prompt": "1 + 1 =", "completion": " 2"}]))
    ids = byte_tokenizer().encode("1 + 1 = 2<|endoftext|>")
    assert documents_of(corpus) == [(ids, [-100] * 7 + ids[7:])]


def test_a_long_document_is_tokenised_in_parts_to_the_same_tokens(tmp_path, monkeypatch):
    text = "".join(f"{n} times seven  is {7 * n}.\n\n" for n in range(300))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.train_from_iterator([text], trainers.BpeTrainer(vocab_size=200, special_tokens=["<s>", "</s>"]))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    monkeypatch.setattr(encoding, "PART_CHARACTERS", 50)
    monkeypatch.setattr("longshard.data.blocks.PART_CHARACTERS", 50)
    (tmp_path / "a.txt").write_text(text)
    write_rows(tmp_path / "b.jsonl", [{"text": text}])
    corpus, expected = corpus_of(tmp_path, tokenizer=tokenizer), [*tokenizer(text).input_ids, 1]
    assert documents_of(corpus) == [(expected, expected)] * 2
    assert corpus.read(1, 333, 999)[0].tolist() == expected[333:999]


def test_a_huge_text_file_is_never_in_memory(tmp_path):
    (tmp_path / "a.txt").write_text("many words " * 2**21)
    encoder = encoding.Encoder(byte_tokenizer(), None, {}, datetime.date.today())
    tracemalloc.start()
    size = sum(len(content) for content, _, _ in encoder.parts(tmp_path / "a.txt"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (size, peak < 2**21) == (11 * 2**21, True)


@pytest.mark.parametrize("content", [json_lines(["z" * 200]), json.dumps([{"text": "z"}] * 50, indent=1)])
def test_a_row_or_array_past_the_limit_is_refused(tmp_path, monkeypatch, content):
    monkeypatch.setattr(rows, "LARGEST_ROW", 100)
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(ValueError, match="more than 100 characters"):
        corpus_of(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("wide.txt", "text".encode("utf-16"), "wide.txt is not UTF-8"),
        ("bare.txt", "text".encode("utf-16-le"), "bare.txt is not UTF-8"),
        ("loose.csv", b"text\na, b\n", "row 1 has more fields"),
        ("rows.jsonl", b'{"body": "x"}\n', "rows.jsonl.*columns are body"),
        ("cut.jsonl", b'{"text": "x"}\n{"text": "y', "cut.jsonl cannot be read: line 2"),
        ("rows.parquet", b"no", "rows.parquet cannot be read"),
        ("open.csv", b'text\n"a\nb\n', "open.csv cannot be read"),
        ("bad.txt.gz", gzip.compress(b"text" * 9, mtime=0)[:10] + b"\xff" * 20, "bad.txt.gz cannot be read"),
        ("half.jsonl", b'{"text": "\\ud800"}', "half.jsonl.*line 1.*surrogate"),
        ("both.jsonl", b'{"text": "x", "input_ids": [1]}', "both 'text' and 'input_ids'"),
        ("ids.csv", b'input_ids\n"[1 2]"\n', "'input_ids' holds a string that is not JSON"),
        ("ids.jsonl", b'{"input_ids": [1, -2]}', "must be a list of token ids"),
        ("short.jsonl", b'{"input_ids": [1, 2], "labels": [1]}', "each of the 2 tokens"),
        ("shifted.jsonl", b'{"input_ids": [1, 2], "labels": [2, -100]}', "Do not shift"),
        ("excel.csv", b"id;text\n1;a; b\n", "row 1 has more fields"),
        ("stray.tsv", b'text\na\n"b" c\n', "stray.tsv cannot be read: line 3"),
        ("a.tar.gz", gzip.compress(b"text", mtime=0), "a.tar.gz cannot be read: it is an archive"),
        ("cut.txt.xz", lzma.compress(b"text" * 9)[:-20], "cut.txt.xz cannot be read"),
        (
            "cut.txt.zst",
            pyarrow.compress(bytes(range(32, 127)), "zstd", asbytes=True)[:-9],
            "cut.txt.zst cannot be read",
        ),
        ("other.jsonl", b'{"question": "x", "answer": "y"}', "must be in 'prompt' and 'completion'"),
        ("mixed.jsonl", b'{"prompt": [], "completion": "y"}', "must both be text"),
        ("system.jsonl", b'{"system": "s", "prompt": "x", "completion": "y"}', "need a chat template"),
        ("packed.jsonl", b'{"input_ids": [1, 2], "seq_lengths": [1, 2]}', "add up to the 2 tokens"),
        ("merged.tsv", b'id\ttext\n1\t"a\n2\tb\n3\t5"\n', r'quote \("\) in line 2 is closed in line 4'),
        ("single.tsv", b'text\n"a\nb"\n', r'quote \("\) in line 2'),
        ("open.tsv", b'text\n"a\nb\n', r'line 2: .*quote \("\)'),
        ("twice.csv", b"text,text\na,b\n", "'text' twice"),
        ("bad.jsonl", b'{"prompt": "x", "completion": "y", "label": false}', "marks the answer as bad"),
        ("blank.txt", b"\n", "no text in .*blank.txt"),
    ],
)
def test_an_unreadable_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        corpus_of(tmp_path)


def test_a_source_without_files_is_refused(tmp_path):
    with pytest.raises(ValueError, match="No file matches"):
        corpus_of(tmp_path / "*.txt")


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_the_header_shows_the_separator_and_a_text_keeps_its_indent(tmp_path, name, separator, quoting):
    texts = ["a, b, c; d", "  return 1", ' "Yes", he said.', "two\n lines"]
    with (tmp_path / name).open("w", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([(), ("id", "text"), *enumerate(texts)])
    assert decoded(corpus_of(tmp_path)) == texts


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1, "Hello"\n2, "a,\nb"\n',
        'id, text\n1, Hello\n2, "a,\nb"\n',
        'sep=;\nid; text\n1; Hello\n2; "a,\nb"\n',
        '"a,b,c"; "text"\n1; Hello\n2; "a,\nb"\n',
        'text\n "Hello"\n "a,\nb"\n',
    ],
)
def test_spaces_after_a_separator_are_not_text(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert decoded(corpus_of(tmp_path)) == ["Hello", "a,\nb"]


def test_a_stored_run_keeps_the_spaces_and_quotes_that_it_was_trained_on(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "Hello"\n')
    assert decoded(corpus_of(tmp_path)) == ["Hello"]
    assert decoded(Corpus([tmp_path / "a.csv"], None, byte_tokenizer(), legacy=True)) == [' "Hello"']


def test_a_quoted_field_of_a_tsv_may_span_lines(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"a\nb"\n2\t5" long\n')
    assert decoded(corpus_of(tmp_path)) == ["a\nb", '5" long']


@pytest.mark.parametrize("post_processor", [False, True])
@pytest.mark.parametrize(
    "row", [{"text": "ab"}, {"text": "<s>ab<|endoftext|>"}, {"prompt": "<s>a", "completion": "b"}], ids=str
)
def test_text_gets_one_bos_if_the_tokenizer_config_asks(tmp_path, post_processor, row):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_bos_token = post_processor
    tokenizer.save_pretrained(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"add_bos_token": True}))
    corpus = corpus_of(write_rows(tmp_path / "a.jsonl", [row]), tokenizer=AutoTokenizer.from_pretrained(tmp_path))
    assert tokenizer.decode(documents_of(corpus)[0][0]) == "<s>ab<|endoftext|>"
    assert corpus.lengths.tolist() == [4]


def test_the_progress_bar_counts_rows(tmp_path, capsys):
    corpus_of(write_rows(tmp_path / "a.jsonl", [{"text": f"Row {n}"} for n in range(123)]))
    printed = capsys.readouterr().err
    assert ("123 rows" in printed, "examples" in printed) == (True, False)
