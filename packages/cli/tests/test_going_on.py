"""A folder that holds a run meets other data, more steps, damage, a full disk or a second command."""

import errno
import json
import logging
import shutil
from unittest import mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from longshard.cli import app
from longshard.cli.train.output import Output
from longshard.cli.train.trainer import Trainer
from longshard.data import byte_tokenizer
from longshard.models import convert
from longshard.storage import CheckpointStore
from tests.support.command import read_metrics, train_on_these_ranks
from tests.support.corpora import write_rows
from tests.support.hf_models import tiny_dense_model
from tests.support.hub import Hub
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


def weights_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*.safetensors")}


@pytest.mark.parametrize(
    ("lost", "more"),
    [(["checkpoints", "generation_config.json"], {}), (["step-*5"], {"steps": 7}), (["checkpoints"], {"steps": 7})],
    ids=["a small file and all checkpoints", "the last checkpoint", "all checkpoints"],
)
@on_ranks(1)
def test_weights_are_never_replaced_by_a_run_that_does_not_descend_from_them(tmp_path, history, lost, more):
    runs = Runs(tmp_path)
    shutil.copytree(history / "new", runs.output, ignore=shutil.ignore_patterns(*lost))
    weights, metrics = weights_of(runs.output), read_metrics(runs.output, "step")
    assert "holds the only weights of step 5" in runs.refusal(data=runs.new, **NEW_DATA | more)
    assert (weights_of(runs.output), read_metrics(runs.output, "step")) == (weights, metrics)
    (runs.output / "model").rename(tmp_path / "kept")  # as the message advises
    runs.train(data=runs.new, **NEW_DATA | more)


@on_ranks(1)
def test_a_run_whose_last_checkpoint_fails_exports_and_ends_with_an_error(tmp_path):
    runs, publish = Runs(tmp_path), CheckpointStore.publish

    def fill_the_disk_at_the_end(store, step, *rest):
        if step == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        publish(store, step, *rest)

    with mock.patch.object(CheckpointStore, "publish", fill_the_disk_at_the_end):
        assert "the last step has no checkpoint" in runs.refusal(save_every=1)
    assert "This run is finished" in runs.train(save_every=1)
    assert "its newest checkpoint is of step 1" in runs.refusal(save_every=1, steps=3)


@on_ranks(1)
def test_a_run_says_when_a_kernel_compiles(tmp_path):
    step = Trainer.step

    def compile_first(*arguments):
        logging.getLogger("longshard.kernels.compiling").info("Compiling, please wait.")
        return step(*arguments)

    with mock.patch.object(Trainer, "step", compile_first):
        assert "Compiling, please wait." in Runs(tmp_path).train(steps=1)


@on_ranks(1)
def test_added_indexers_have_a_norm_of_their_own_in_stage_sparse(tmp_path):
    runs = Runs(tmp_path)
    convert(tmp_path / "start", tmp_path / "sparse", topk=4)
    runs.train(model=tmp_path / "sparse", stage="sparse", dense_steps=1, recall=False)
    warm_up, sparse = map(json.loads, (runs.output / "metrics.jsonl").read_text().splitlines())
    assert "indexer_grad_norm" not in warm_up
    assert 0 < sparse["indexer_grad_norm"] != sparse["grad_norm"]


@pytest.mark.parametrize("flags", [{}, {"lora_rank": 2}], ids=["whole", "lora"])
@on_ranks(1)
def test_a_run_keeps_its_commit_of_a_hub_model(tmp_path, flags):
    runs, hub = Runs(tmp_path), Hub(tmp_path / "hub")
    first = hub.push("acme/tiny", tmp_path / "start")
    runs.train("unbroken", steps=3, schedule="constant", **flags)
    runs.train(model="acme/tiny", schedule="constant", **flags)
    tiny_dense_model("llama", vocab_size=300, num_hidden_layers=2).save_pretrained(tmp_path / "other")
    hub.push("acme/tiny", tmp_path / "other")
    runs.train(model="acme/tiny", steps=3, schedule="constant", **flags)
    assert read_metrics(runs.output, "lm_loss") == read_metrics(tmp_path / "unbroken", "lm_loss")
    assert not app(["export", "--run", str(runs.output), "--output", str(tmp_path / "again")], standalone_mode=False)
    for folder in (runs.output / ("adapter" if flags else "model"), tmp_path / "again"):
        assert (folder / "tokenizer.json").read_bytes() == (tmp_path / "start/tokenizer.json").read_bytes()
        if flags:
            config = json.loads((folder / "adapter_config.json").read_text())
            assert (config["base_model_name_or_path"], config["revision"]) == ("acme/tiny", first)
        else:
            assert json.loads((folder / "config.json").read_text())["vocab_size"] == 260


def chats_on_a_base_model(runs, tied):
    """Give the model an end of turn whose rows are those of the unused tokens, and return flags that train on chats."""
    model = tiny_dense_model("llama", vocab_size=260, num_hidden_layers=1, tie_word_embeddings=tied)
    for module in (model.model.embed_tokens, model.lm_head):
        module.weight.data[257:] = module.weight.data[:256].mean(0)
    model.save_pretrained(runs.folder / "start")
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
    return {"data": write_rows(runs.folder / "chats.jsonl", [{"messages": turns}]), "lora_rank": 2, "base_lr": 0.05}


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@on_ranks(1)
def test_lora_teaches_a_base_model_its_untrained_end_of_turn(tmp_path, tied):
    runs = Runs(tmp_path)
    flags = chats_on_a_base_model(runs, tied) | {"merge": True, "schedule": "constant"}
    assert "<end>: untrained in this model" in runs.train(steps=20, **flags)
    runs.train(steps=30, **flags)
    assert not app(
        ["export", "--run", str(runs.output), "--output", str(tmp_path / "again"), "--merge"], standalone_mode=False
    )
    ids = AutoTokenizer.from_pretrained(tmp_path / "start")("?<end>!", return_tensors="pt").input_ids
    base, merged, again = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("start", "run/model", "again")
    )
    for model in (merged, again, PeftModel.from_pretrained(base, runs.output / "adapter")):
        assert model(ids).logits[0, -1].softmax(0)[257] > 0.5
        torch.testing.assert_close(model(ids).logits, merged(ids).logits, rtol=0, atol=1e-4)


@on_ranks(1)
def test_chats_that_an_adapter_cannot_learn_are_refused_as_new_data(tmp_path):
    runs = Runs(tmp_path)
    flags = chats_on_a_base_model(runs, tied=False)
    assert "untrained" not in runs.train(**flags | {"data": runs.old})
    assert "The new chats need <end>" in runs.refusal(**flags, steps=3, new_data=True)
