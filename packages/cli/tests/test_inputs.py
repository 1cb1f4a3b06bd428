"""Reading the inputs, before any rank trains."""

import signal

import pytest
from typer.testing import CliRunner

from longshard.cli import app
from longshard.cli.inputs import read_model
from longshard.data import byte_tokenizer, encoding
from tests.support.command import command_line
from tests.support.corpora import write_rows
from tests.support.hf_models import tiny_model


def test_a_tokenizer_must_extend_the_models_own(tmp_path):
    tiny_model(vocab_size=260).save_pretrained(tmp_path / "model")
    for name, added in (("model", ["<a>"]), ("longer", ["<a>", "<b>"]), ("other", ["<b>", "<a>"])):
        tokenizer = byte_tokenizer()
        tokenizer.add_tokens(added)
        tokenizer.save_pretrained(tmp_path / name)

    def read(name):
        return read_model(str(tmp_path / "model"), str(tmp_path / name), None, 16, 1, []).tokenizer

    assert len(read("longer")) == 259
    with pytest.raises(ValueError, match="does not extend the model's own: 1 tokens, such as '<a>'"):
        read("other")


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_ends_the_tokenizing(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(encoding.Encoder, "tokenize", lambda *_: signal.raise_signal(signal.SIGTERM))
    data, handler = write_rows(tmp_path / "a.jsonl", [{"text": "Never tokenized."}]), signal.getsignal(signal.SIGTERM)
    try:
        result = CliRunner().invoke(app, command_line(tmp_path / "run", data=data, cp=ranks, device="cpu"))
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert (result.exit_code, (tmp_path / "run").exists()) == (143, False)
