"""`--data-weights`, `--schedule` and `--extend-context`, from the flags to the log, the export and a resumed run."""

import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

from longshard.cli import app
from longshard.data import byte_tokenizer
from tests.support.command import command_line, read_metrics, train_forked, train_on_these_ranks
from tests.support.corpora import write_rows
from tests.support.hf_models import stored_weights, tiny_dense_model
from tests.support.ranks import on_ranks


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Each document fills a sequence: one of `a` has 30 tokens, and one of `b` has 20."""
    folder = tmp_path_factory.mktemp("inputs")
    small = {"vocab_size": 257, "num_hidden_layers": 1, "max_position_embeddings": 32}
    tiny_dense_model("llama", **small).save_pretrained(folder / "start")
    write_rows(folder / "a.jsonl", [{"input_ids": [n] * 30} for n in range(12)])
    write_rows(folder / "b.jsonl", [{"input_ids": [100 + n] * 20} for n in range(3)])
    return folder


@pytest.fixture(scope="module")
def flags(inputs):
    return {"model": inputs / "start", "tokenizer": "bytes", "stage": "base", "seq_len": 32, "base_lr": 0.01}


@pytest.fixture(scope="module", params=["whole", "cut"])
def mixed(request, tmp_path_factory, inputs, flags):
    """A finished run on two sources, its flags, and what it printed."""
    output, data = tmp_path_factory.mktemp("mixed") / "run", [inputs / "a.jsonl", inputs / "b.jsonl"]
    own = {"data": data, "data_weights": "3,2", "packing": request.param, "steps": 6, "batch_size": 2, "save_every": 3}
    return output, flags | own, train_forked(output, **flags | own)


def refusal(output, **flags):
    result = CliRunner().invoke(app, command_line(output, **flags))
    assert result.exit_code == 1, result.output
    return result.stderr


def test_the_log_gives_each_sources_epochs(mixed):
    _, flags, printed = mixed
    epochs = {"whole": ("0.5", "2"), "cut": ("0.583", "2.5")}[flags["packing"]]
    for name, count, share in zip("ab", epochs, (60, 40), strict=True):
        assert f"{name}.jsonl: by step 6 the run takes {count} epochs of it, at a weight of {share}% of the" in printed


def test_a_mixture_resumes_on_another_mesh_under_equivalent_weights(tmp_path, mixed):
    output, flags, _ = mixed
    shutil.copytree(output, tmp_path / "run", ignore=shutil.ignore_patterns("*06", "model"))
    assert "Resuming after step 3" in train_forked(tmp_path / "run", ranks=2, **flags | {"data_weights": "0.6,0.4"})
    found, expected = (read_metrics(folder, "tokens", "lm_loss") for folder in (tmp_path / "run", output))
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("weights", ["1,1", None])
def test_other_weights_are_new_data(mixed, weights):
    output, flags, _ = mixed
    changed = {name: value for name, value in (flags | {"data_weights": weights}).items() if value}
    message = refusal(output, **changed)
    assert ("--data-weights was 3/5,2/5, now" in message, "pass --new-data" in message) == (True, True)


def test_a_file_with_two_weights_is_refused(tmp_path, inputs, flags):
    data = [inputs / "*.jsonl", inputs / "b.jsonl"]
    assert "b.jsonl is in both" in refusal(tmp_path / "run", data=data, data_weights="1,2", **flags)


def test_a_source_that_is_all_held_out_is_refused(tmp_path, inputs, flags):
    data = {"data": [inputs / "a.jsonl", inputs / "b.jsonl"], "eval_data": inputs / "b.jsonl", "data_weights": "1,2"}
    assert "b.jsonl is in --eval-data too" in refusal(tmp_path / "run", **data, **flags)


@on_ranks(1)
def test_each_stage_has_a_warmup_and_a_decay_of_its_own(tmp_path, inputs):
    rates = {"dense_lr": 0.02, "lr": 0.004, "schedule": "wsd", "warmup": 0.5, "decay": 0.25, "recall": False}
    train_on_these_ranks(tmp_path / "run", data=inputs / "a.jsonl", seq_len=32, dense_steps=4, steps=8, **rates)
    expected = [0.01, 0.02, 0.02, 0.01, 0.002, 0.004, 0.004, 0.002]
    assert read_metrics(tmp_path / "run", "learning_rate") == pytest.approx(expected)


@on_ranks(1)
def test_a_constant_run_that_grows_into_a_decay_ends_as_one_that_was_planned_so(tmp_path, inputs, flags):
    flags = flags | {"data": inputs / "a.jsonl", "warmup": 0}
    train_on_these_ranks(tmp_path / "grown", schedule="constant", steps=3, **flags)
    for name in ("grown", "planned"):
        train_on_these_ranks(tmp_path / name, schedule="wsd", decay=0.5, steps=6, **flags)
    assert read_metrics(tmp_path / "grown", "learning_rate") == pytest.approx([0.01] * 3 + [0.0075, 0.005, 0.0025])
    grown, planned = (stored_weights(tmp_path / name / "model") for name in ("grown", "planned"))
    torch.testing.assert_close(grown, planned, rtol=0, atol=0)


@on_ranks(1)
def test_a_grown_run_that_falls_back_to_before_its_decay_keeps_its_stable_rate(tmp_path, inputs, flags):
    flags = flags | {"data": inputs / "a.jsonl", "warmup": 0, "schedule": "wsd", "decay": 0.25, "save_every": 1}
    for steps in (4, 8):
        train_on_these_ranks(tmp_path / "run", steps=steps, keep=9, **flags)
    for folder in [tmp_path / "run/model", *tmp_path.glob("run/checkpoints/*[3-8]")]:
        shutil.rmtree(folder)
    train_on_these_ranks(tmp_path / "run", steps=8, **flags)
    assert read_metrics(tmp_path / "run", "learning_rate")[:6] == [0.01] * 6


@pytest.fixture(scope="module")
def extended(tmp_path_factory, inputs, flags):
    """A finished run with LoRA on sequences that are longer than its model's positions, and its flags."""
    output = tmp_path_factory.mktemp("extended") / "run"
    own = {"data": inputs / "a.jsonl", "seq_len": 64, "extend_context": 128, "lora_rank": 2, "schedule": "wsd"}
    (tokenizer := byte_tokenizer()).model_max_length = 32
    tokenizer.save_pretrained(own.setdefault("tokenizer", output.with_name("tokenizer")))
    train_forked(output, steps=2, **flags | own)
    return output, flags | own | {"steps": 2}


def test_an_extended_context_under_lora_is_merged_into_a_model_that_has_it(extended):
    config = json.loads((extended[0] / "model/config.json").read_text())
    assert (config["max_position_embeddings"], config["rope_parameters"]["factor"]) == (128, 4)


def test_the_exported_tokenizer_truncates_at_the_extended_context(extended):
    assert json.loads((extended[0] / "model/tokenizer_config.json").read_text())["model_max_length"] == 128


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extend_context": 256}, "--extend-context was 128, now 256"),
        ({"decay": 0.5}, "--decay was 0.2, now 0.5"),
        ({"schedule": "cosine", "steps": 4}, "--schedule was wsd, now cosine"),
    ],
)
def test_another_context_or_schedule_is_another_run(extended, change, message):
    output, flags = extended
    assert message in refusal(output, **flags | change)
