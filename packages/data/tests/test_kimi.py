"""Kimi's tokenizer, from the files that its release has."""

import pytest

from longshard.data import DataError
from longshard.data.tokenizing import check_extends, read_tokenizer
from tests.support.chats import chat
from tests.support.corpora import corpus_of, documents_of, write_rows
from tests.support.kimi import save_kimi_tokenizer


@pytest.fixture
def folder(tmp_path):
    return save_kimi_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("row", "ids"),
    [
        ({"text": "it's"}, [258, 264]),
        ({"text": "atIt"}, [*b"atIt", 264]),
        ({"text": "1234"}, [260, *b"34", 264]),
        ({"text": "a猫"}, [*"a猫".encode(), 264]),
        ({"input_ids": [5, 518]}, [5, 518]),
        ({"messages": chat("it", "<think>b")}, [266, 256, 265, 267, 290, *b"b", 265]),
    ],
    ids=["a contraction stays", "a capital splits", "three digits", "Chinese splits", "token ids", "chat"],
)
def test_rows_get_kimis_own_ids(folder, row, ids):
    corpus = corpus_of(write_rows(folder / "a.jsonl", [row]), tokenizer=read_tokenizer(str(folder)))
    assert documents_of(corpus)[0][0] == ids


def test_the_bytes_do_not_replace_a_models_tokenizer_even_if_that_cannot_be_read(folder):
    with pytest.raises(DataError, match="does not extend the model's own"):
        check_extends(read_tokenizer("bytes"), "bytes", str(folder))
    (folder / "tiktoken.model").unlink()
    with pytest.raises(DataError, match=r"would replace the model's own.*tiktoken\.model is missing"):
        check_extends(read_tokenizer("bytes"), "bytes", str(folder))
