"""Which files and rows a name stands for, and when they are read again."""

import json
import os
from pathlib import Path

import datasets
import pytest

from longshard.data import Corpus, byte_tokenizer, find_sources
from tests.support.corpora import documents_of, write_rows


def decoded(corpus):
    return [byte_tokenizer().decode(ids[:-1]) for ids, _ in documents_of(corpus)]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("taken", "left_out"),
    [
        (["data/train-00000.parquet"], ["LICENSE", "README.md", "data/test-00000.parquet"]),
        (
            ["train/data-0.arrow"],
            ["dataset_dict.json", "train/cache-1.arrow", "train/dataset_info.json", "train/state.json"],
        ),
        (["Tiny-Train.txt", "wiki.train.raw"], ["Tiny-Valid.txt", "wiki.test.raw"]),
        (["dog training.txt", "emma.txt"], []),
        (["index.md", "testing.md", "training.md"], []),
        (["emma.txt", "the acid test.txt"], []),
        (["train_sft/a.jsonl"], ["test_sft/a.jsonl"]),
        (["train_sft.jsonl"], ["test_sft.jsonl"]),
        (["train_set.jsonl"], ["holdout.jsonl", "val_set.jsonl"]),
        (["train/dev_forums.jsonl", "train/news.jsonl"], ["test/news.jsonl"]),
        (["training_data/my_training_train.csv"], ["training_data/my_training_test.csv"]),
        (["train_sft-00000-of-00001.parquet"], ["test_sft-00000-of-00001.parquet", "val_2.jsonl.gz"]),
        (["notes.txt"], ["README.md", "test.jsonl"]),
        (["test-0.jsonl", "test-1.jsonl"], []),
        (["README.md", "test_it.py", "train.py"], []),
    ],
)
def test_a_folder_gives_its_training_data_and_a_glob_everything(tmp_path, taken, left_out):
    taken, left_out = ([tmp_path / name for name in names] for names in (taken, left_out))
    for file in taken + left_out:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    assert find_sources([str(tmp_path)], tmp_path / "run") == (taken, left_out, [])
    assert find_sources([f"{tmp_path}/**"], tmp_path / "run") == (sorted(taken + left_out), [], [])


def test_a_data_set_is_chosen_by_its_config_and_split(tmp_path):
    """A folder laid out like a repository of the hub."""
    files = {split: f"{split}.jsonl" for split in ("train", "test")}
    configs = [
        {"config_name": name, "data_files": [{"split": s, "path": f"{name}-{file}"} for s, file in files.items()]}
        for name in ("en", "ja")
    ]
    (tmp_path / "README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")
    for name in ("en", "ja"):
        for split, file in files.items():
            write_rows(tmp_path / f"{name}-{file}", [{"text": f"{name} {split} {number}"} for number in range(2)])

    def read(name):
        return decoded(Corpus(find_sources([f"hf:{tmp_path}{name}"], tmp_path / "run").sources, None, byte_tokenizer()))

    assert read(":en") == ["en train 0", "en train 1"]
    assert read(":ja:test") == ["ja test 0", "ja test 1"]
    assert read(":ja:test[:1]") == ["ja test 0"]
    for name, message in (("", "en.*ja"), (":en:dev", "train.*test")):
        with pytest.raises(ValueError, match=f"hf:NAME:CONFIG:SPLIT.*(?s:.*){message}"):
            read(name)


@pytest.mark.parametrize(
    ("data", "held", "trained", "evaluated"),
    [
        ("hf:{}", "hf:{}::train[:50%]", ["c", "d"], ["a", "b"]),
        ("hf:{}", "hf:{}", ["a", "b", "c"], ["d", "e"]),
        ("{}", "{}", ["a", "b", "c"], ["d", "e"]),
        ("{}/train.jsonl", "hf:{}::train[-1:]", ["a", "b", "c"], ["d"]),
        ("hf:{}::train+test", "{}/test.jsonl", ["a", "b", "c"], ["d", "e"]),
    ],
)
def test_no_held_out_row_is_trained_however_it_is_named(tmp_path, data, held, trained, evaluated):
    for split, texts in (("train", "abcd"), ("test", "de")):
        write_rows(tmp_path / f"{split}.jsonl", [{"text": text} for text in texts])
    held_out = Corpus(find_sources([held.format(tmp_path)], held_out=True).sources, None, byte_tokenizer())
    corpus = Corpus(find_sources([data.format(tmp_path)]).sources, None, byte_tokenizer(), held_out=held_out)
    assert (decoded(corpus), decoded(held_out), corpus.labels) == (trained, evaluated, len(trained))
    assert "held out" in corpus.notes[0]


def test_a_folder_without_a_training_split_serves_only_as_held_out_data(tmp_path):
    for name in ("val.jsonl", "test.jsonl"):
        (tmp_path / name).touch()
    assert find_sources([str(tmp_path)], held_out=True).sources == [tmp_path / "val.jsonl"]
    with pytest.raises(ValueError, match="no split that is for training"):
        find_sources([str(tmp_path)])


def test_a_file_with_several_names_counts_once_and_is_reported(tmp_path):
    (tmp_path / "a").mkdir()
    file = write_rows(tmp_path / "a/rows.jsonl", [{"text": "x"}])
    (tmp_path / "latest").symlink_to("a")
    (tmp_path / "z.jsonl").hardlink_to(file)
    assert find_sources([str(tmp_path), str(file)]) == (
        [file],
        [],
        [tmp_path / "latest/rows.jsonl", tmp_path / "z.jsonl", file],
    )


@pytest.mark.parametrize("prefix", ["", "hf:"])
def test_the_cache_is_keyed_by_content(tmp_path, prefix):
    def read():
        return decoded(Corpus(find_sources([f"{prefix}{tmp_path}"]).sources, None, byte_tokenizer()))

    for text in ("one", "two"):
        os.utime(file := write_rows(tmp_path / "a.jsonl", [{"text": prefix + text}]), (0, 0))
        assert read() == [prefix + text]
    caches = set(Path(datasets.config.HF_DATASETS_CACHE).glob("longshard/tokens-*/*"))
    file.touch()
    assert read() == [prefix + "two"]
    assert set(Path(datasets.config.HF_DATASETS_CACHE).glob("longshard/tokens-*/*")) == caches
