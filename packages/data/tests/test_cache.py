"""When the cache of tokens is used, and when it is written again."""

import datetime
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import datasets
import pytest
from datasets.fingerprint import Hasher
from tokenizers import normalizers

from longshard.data import Corpus, DataError, blocks, cache
from longshard.data.encoding import Encoder
from longshard.data.sources import fingerprint
from longshard.data.tokenizing import read_tokenizer
from tests.support.chats import CHATML, DATED, chat, shown, tokenizer_with
from tests.support.corpora import corpus_of, documents_of, write_rows

MONDAY, TUESDAY = datetime.date(2024, 7, 1), datetime.date(2024, 7, 2)
DAMAGES = {
    "zeroed tokens": lambda content: content[:4096] + bytes(4096) + content[8192:],
    "zeroed header": lambda content: bytes(64) + content[64:],
    "truncated": lambda content: content[:5000],
    "empty": lambda _: b"",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def writes(monkeypatch):
    """A list with an entry for each time that sources are tokenized."""
    calls = []
    monkeypatch.setattr(cache, "tokenized_blocks", lambda *given: calls.append(1) or blocks.tokenized_blocks(*given))
    return calls


@pytest.fixture
def chats(tmp_path):
    return write_rows(tmp_path / "chats.jsonl", [{"messages": chat(f"Tide {n}?", "Low. " * 200)} for n in range(4)])


def damage(folder, how):
    (file,) = folder.rglob("*.arrow")
    file.write_bytes(how(file.read_bytes()))
    return file


@pytest.mark.parametrize("how", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_cache_is_named_and_written_again(folder, chats, writes, caplog, how):
    expected = documents_of(corpus_of(chats, tokenizer=tokenizer_with(CHATML)))
    file = damage(folder, how)
    for _ in range(2):
        assert documents_of(corpus_of(chats, tokenizer=tokenizer_with(CHATML))) == expected
    assert (len(writes), list(folder.rglob("*.arrow")), caplog.text.count(str(file))) == (2, [file], 1)


def test_of_several_readers_that_find_the_damage_one_repairs_it(folder, chats, writes, monkeypatch):
    expected = documents_of(corpus_of(chats, tokenizer=tokenizer_with(CHATML)))
    damage(folder, DAMAGES["zeroed tokens"])
    all_have_found_it, lock = threading.Barrier(3, timeout=60), cache.FileLock

    def late_lock(file):
        all_have_found_it.wait()
        return lock(file)

    monkeypatch.setattr(cache, "FileLock", late_lock)
    with ThreadPoolExecutor(3) as pool:
        corpora = list(pool.map(lambda each: corpus_of(chats, tokenizer=each), map(tokenizer_with, [CHATML] * 3)))
    assert (list(map(documents_of, corpora)), len(writes)) == ([expected] * 3, 2)


def test_a_cache_that_cannot_be_written_is_named(folder, chats):
    corpus_of(chats, tokenizer=tokenizer_with(CHATML))
    damage(folder, DAMAGES["empty"]).with_name("partial").symlink_to(folder / "gone/file")
    with pytest.raises(DataError, match=f"cannot be written to {folder}.*HF_DATASETS_CACHE"):
        corpus_of(chats, tokenizer=tokenizer_with(CHATML))
    assert len(corpus_of(chats, tokenizer=tokenizer_with(CHATML)).lengths) == 4


def test_the_paths_of_the_tokenizer_and_the_data_do_not_count(tmp_path, chats, writes, monkeypatch):
    tokenizer_with(CHATML).save_pretrained(tmp_path / "model")
    shutil.copytree(tmp_path / "model", tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    for name in ("model", "./model/", tmp_path / "model", "copy"):
        tokenizer = read_tokenizer(str(name))
        tokenizer.model_max_length = len(str(name))
        corpus_of(chats := chats.rename(chats.with_stem(f"{chats.stem}s")), tokenizer=tokenizer)
    assert len(writes) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["Low"]),
        lambda tokenizer: setattr(tokenizer, "eos_token", "<go>"),
        lambda tokenizer: setattr(tokenizer, "chat_template", "!" + tokenizer.chat_template),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer, "normalizer", normalizers.Lowercase()),
    ],
    ids=["vocabulary", "end token", "template", "normalizer"],
)
def test_the_content_of_the_tokenizer_counts(chats, change):
    tokenizer = tokenizer_with("{{ eos_token }}" + CHATML)
    before = corpus_of(chats, tokenizer=tokenizer).digest
    change(tokenizer)
    assert corpus_of(chats, tokenizer=tokenizer).digest != before


def test_a_template_writes_the_given_date_whatever_is_cached(chats, writes):
    days = [shown(Corpus([chats], None, tokenizer_with(DATED), date=day))[0][:15] for day in (MONDAY, TUESDAY, MONDAY)]
    assert (days, len(writes)) == (["01 Jul 2024<go>", "02 Jul 2024<go>", "01 Jul 2024<go>"], 2)


def test_tokens_without_a_date_serve_every_day(tmp_path, chats, writes):
    for day in (MONDAY, TUESDAY):
        Corpus([write_rows(tmp_path / "a.jsonl", [{"text": "a"}])], None, tokenizer_with(DATED), date=day)
        Corpus([chats], None, tokenizer_with(DATED), chat_template_kwargs={"date_string": "May"}, date=day)
    assert len(writes) == 2


def test_held_out_chats_are_compared_on_their_own_date(tmp_path, chats):
    (tmp_path / "held.jsonl").write_text(chats.read_text().splitlines()[0])
    held_out = Corpus([tmp_path / "held.jsonl"], None, tokenizer_with(DATED), date=MONDAY)
    assert len(Corpus([chats], None, tokenizer_with(DATED), held_out=held_out).lengths) == 3


@pytest.mark.parametrize("how", [None, *DAMAGES])
def test_a_run_without_a_date_gets_the_one_in_its_old_cache_unless_that_is_damaged(folder, chats, how):
    tokenizer = tokenizer_with(DATED)
    key = Hasher.hash((6, json.dumps([[fingerprint(chats)], None, {}]), tokenizer, False))
    rows = list(blocks.tokenized_blocks([chats], Encoder(tokenizer, None, {}, MONDAY)))
    features = datasets.Features.from_arrow_schema(blocks.SCHEMA)
    datasets.Dataset.from_generator(lambda: iter(rows), features, fingerprint=key)
    if how:
        damage(folder, DAMAGES[how])
    found = documents_of(Corpus([chats], None, tokenizer, date=TUESDAY, legacy=True))
    assert found == documents_of(Corpus([chats], None, tokenizer, date=TUESDAY if how else MONDAY))
