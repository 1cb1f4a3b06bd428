"""A folder that holds a run meets other data, more steps, damage, a full disk or a second command."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from longshard.cli.train.output import Output
from longshard.cli.train.trainer import Trainer
from longshard.data import byte_tokenizer
from tests.support.command import read_metrics, train_on_these_ranks
from tests.support.corpora import write_rows
from tests.support.hf_models import tiny_dense_model
from tests.support.ranks import on_ranks


class Runs:
    """Runs of a tiny model in this process. The documents differ in length, so `tokens` tells which a step had."""

    def __init__(self, folder):
        self.folder, self.output = folder, folder / "run"
        tiny_dense_model("llama", vocab_size=260, num_hidden_layers=1).save_pretrained(folder / "start")
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens({"extra_special_tokens": ["<end>"]})
        tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
        tokenizer.save_pretrained(folder / "start")
        self.old, self.new = (
            write_rows(folder / f"{letter}.jsonl", [{"text": letter * length} for length in lengths])
            for letter, lengths in (("a", range(20, 25)), ("b", range(25, 30)))
        )

    def train(self, name="run", **flags):
        usual = {"model": self.folder / "start", "data": self.old, "stage": "base", "seq_len": 32, "steps": 2}
        return train_on_these_ranks(self.folder / name, **usual | flags)

    def refusal(self, **flags):
        with mock.patch("typer.echo") as echo, pytest.raises(AssertionError):
            self.train(**flags)
        return echo.call_args[0][0]

    def last_line(self, name="run"):
        return json.loads((self.folder / name / "metrics.jsonl").read_text().splitlines()[-1])


NEW_DATA = {"steps": 5, "new_data": True, "save_every": 1, "keep": 9}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """`old` is a finished run of two steps, and `new` the same after three more on new data. `fresh` had only that."""
    _train_history(folder=(folder := tmp_path_factory.mktemp("history")))
    return folder


@on_ranks(1)
def _train_history(folder):
    runs = Runs(folder)
    runs.train("fresh", data=runs.new, steps=3)
    runs.train("old")
    shutil.copytree(folder / "old", folder / "new")
    assert "Resuming after step 2" in runs.train("new", data=runs.new, **NEW_DATA)


@pytest.mark.parametrize(
    ("flags", "message"),
    [({}, "pass --new-data"), ({"new_data": True}, "Raise --steps"), (NEW_DATA | {"seed": 1}, "--seed was")],
    ids=["without the flag", "without steps left", "with another change"],
)
@on_ranks(1)
def test_new_data_is_refused(tmp_path, history, flags, message):
    runs = Runs(tmp_path)
    shutil.copytree(history / "old", runs.output)
    assert message in runs.refusal(data=runs.new, **flags)


def test_new_data_begins_at_the_start_of_its_order(history):
    assert read_metrics(history / "new", "tokens")[2:] == read_metrics(history / "fresh", "tokens")


def test_the_rate_of_a_run_that_has_grown_rises_from_where_it_stood(history):
    before, after = read_metrics(history / "new", "learning_rate")[1:3]
    assert after == pytest.approx(1.5 * before)


@pytest.mark.parametrize("lost", ["45", "345"], ids=["after its first checkpoint", "before it"])
@on_ranks(1)
def test_a_run_that_is_killed_on_new_data_resumes_as_if_unbroken(tmp_path, history, lost):
    runs, measured = Runs(tmp_path), ("tokens", "lm_loss", "learning_rate")
    shutil.copytree(history / "new", runs.output, ignore=shutil.ignore_patterns("model", f"step-*[{lost}]"))
    runs.train(data=runs.new, **NEW_DATA)
    assert read_metrics(runs.output, *measured) == read_metrics(history / "new", *measured)


with_and_without_checkpoints = pytest.mark.parametrize(
    "flags", [{}, {"lora_rank": 2, "save_every": 0, "base_lr": 0.1}], ids=["saved", "unsaved"]
)


@with_and_without_checkpoints
@on_ranks(1)
def test_a_damaged_export_is_written_again(tmp_path, flags):
    runs = Runs(tmp_path)
    runs.train(**flags)
    (file,) = runs.output.glob("*/*.safetensors")
    weights, content = {key: tensor.clone() for key, tensor in load_file(file).items()}, file.read_bytes()
    file.write_bytes(content[:-1])
    assert "The trained" in runs.train(**flags)
    torch.testing.assert_close(load_file(file), weights, rtol=0, atol=0)


@with_and_without_checkpoints
@on_ranks(1)
def test_a_finished_run_is_evaluated_once_on_held_out_data_that_comes_later(tmp_path, flags):
    runs = Runs(tmp_path)
    runs.train("evaluated", eval_data=runs.new, **flags)
    runs.train(**flags)
    assert "held out" in runs.train(eval_data=runs.new, **flags)
    assert runs.last_line()["eval_lm_loss"] == runs.last_line("evaluated")["eval_lm_loss"]
    assert read_metrics(runs.output, "step", "lm_loss") == read_metrics(tmp_path / "evaluated", "step", "lm_loss")
    assert "held out" not in runs.train(eval_data=runs.new, **flags)


@on_ranks(1)
def test_flags_are_compared_once_the_lock_is_held(tmp_path):
    runs, lock = Runs(tmp_path), Output.lock
    runs.train("other", seed=1)

    def after_the_other(output):
        (tmp_path / "other").rename(runs.output)
        return lock(output)

    with mock.patch.object(Output, "lock", after_the_other):
        assert "--seed was 1, now 0" in runs.refusal()


@on_ranks(1)
def test_training_goes_on_while_the_log_has_no_room(tmp_path):
    runs, step, log = Runs(tmp_path), Trainer.step, tmp_path / "run/metrics.jsonl"

    def fill_the_disk_for_a_while(trainer, phase, number, first):
        if number == 2:
            log.rename(tmp_path / "kept")
            log.symlink_to("/dev/full")
        if number == 4:
            (tmp_path / "kept").replace(log)
        return step(trainer, phase, number, first)

    with mock.patch.object(Trainer, "step", fill_the_disk_for_a_while):
        assert runs.train(steps=4).count("metrics.jsonl could not be written") == 1
    assert read_metrics(runs.output, "step") == [1, 2, 3, 4]


@on_ranks(1)
def test_only_chats_add_the_end_of_turn_to_the_stop_tokens(tmp_path):
    runs, turns = Runs(tmp_path), [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
    runs.train("text")
    runs.train(data=write_rows(tmp_path / "chats.jsonl", [{"messages": turns}]), lora_rank=2, merge=True)
    for folder, stops in [("text/model", 2), ("run/model", [2, 257]), ("run/adapter", [2, 257])]:
        assert json.loads((tmp_path / folder / "generation_config.json").read_text())["eos_token_id"] == stops
        assert (tmp_path / folder / "tokenizer.json").read_bytes() == (tmp_path / "start/tokenizer.json").read_bytes()
