"""`longshard train` on a folder with Kimi's tokenizer."""

import json

from tests.support.chats import chat
from tests.support.command import read_metrics, train_forked
from tests.support.corpora import write_rows
from tests.support.hf_models import tiny_model
from tests.support.kimi import FILES, save_kimi_tokenizer


def test_the_export_has_kimis_files_and_stops_at_its_end_of_turn(tmp_path):
    tiny_model(vocab_size=520).save_pretrained(model := tmp_path / "model")
    save_kimi_tokenizer(model)
    data = write_rows(tmp_path / "a.jsonl", [{"messages": chat("it's", "b")}])
    train_forked(tmp_path / "run", model=model, data=data, steps=1, seq_len=20, recall=False, save_every=0)
    assert read_metrics(tmp_path / "run", "tokens") == [6]
    export = tmp_path / "run/model"
    assert [(export / name).read_bytes() for name in FILES] == [(model / name).read_bytes() for name in FILES]
    assert not (export / "tokenizer.json").exists()
    assert 265 in json.loads((export / "generation_config.json").read_text())["eos_token_id"]
