"""`longshard train`, from its flags to its export."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from torch.distributed.checkpoint import FileSystemReader
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from typer.testing import CliRunner

from longshard.cli import app
from longshard.cli.options import StageName
from longshard.data import byte_tokenizer
from longshard.train.schedule import Phase
from longshard.train.stages import Stage
from tests.support.command import LONGSHARD, command_line, read_metrics, train_forked, train_on_these_ranks
from tests.support.compare import assert_near
from tests.support.hf_models import tiny_model
from tests.support.ranks import on_first_rank, on_ranks


@pytest.fixture(scope="module")
def preset(tmp_path_factory, text):
    """A run of the preset through three stages, by the installed program, with nothing imported beforehand."""
    output = tmp_path_factory.mktemp("preset")
    flags = {"data": text, "steps": 12, "base_steps": 6, "dense_steps": 3, "seq_len": 150}
    words = [LONGSHARD, *command_line(output, cp=2, ep=2, refetch_keys=True, batch_size=2, **flags)]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600)
    assert done.returncode == 0, done.stdout
    return SimpleNamespace(output=output, flags=flags, printed=done.stdout)


def test_a_run_goes_through_its_stages(preset):
    assert read_metrics(preset.output, "step") == list(range(1, 13))
    assert read_metrics(preset.output, "stage") == ["base"] * 6 + ["dense"] * 3 + ["sparse"] * 3
    assert [loss > 0 for loss in read_metrics(preset.output, "indexer_loss")] == [False] * 6 + [True] * 6


def test_the_preset_learns_and_its_export_keeps_that(preset, text):
    first, *_, last = read_metrics(preset.output, "lm_loss")
    assert last < 0.6 * first
    model, tokenizer = (kind.from_pretrained(preset.output / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    input_ids = tokenizer((text / "3.txt").read_text(), return_tensors="pt").input_ids
    assert model(input_ids, labels=input_ids).loss < 0.6 * first


@pytest.mark.slow
def test_the_preset_learns_alike_on_any_mesh(tmp_path, preset):
    flags = preset.flags | {"batch_size": 1, "accumulate": 2, "activation_checkpointing": True, "recall": False}
    train_forked(tmp_path / "run", ranks=2, **flags)
    names = ("lm_loss", "indexer_loss", "grad_norm", "tokens")
    assert read_metrics(tmp_path / "run", *names) == pytest.approx(read_metrics(preset.output, *names), rel=2e-3)


def test_a_run_shows_its_progress_from_the_start(preset):
    assert preset.printed.startswith("Loading torch")
    for words in ("tok/s", "GiB", "TFLOPS", "0:00:00 left", "recall", "after dense"):
        assert words in preset.printed
    assert "Warning" not in preset.printed


def test_the_metrics_have_the_tflops_and_the_time_left(preset):
    assert min(read_metrics(preset.output, "tflops")) > 0
    *_, before_last, last = read_metrics(preset.output, "seconds_left")
    assert before_last >= last == 0 < read_metrics(preset.output, "seconds_left")[0]


def test_stage_frozen_trains_all_of_a_folders_model_but_its_indexers(tmp_path, text):
    start = tiny_model("glm_moe_dsa", vocab_size=257)
    start.save_pretrained(tmp_path / "start")
    byte_tokenizer().save_pretrained(tmp_path / "start")
    train_forked(tmp_path / "run", model=tmp_path / "start", data=text, steps=2, seq_len=40, stage="frozen", lr=1e-4)
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    for name, before in start.named_parameters():
        assert torch.equal(trained.get_parameter(name), before) == ("indexer" in name), name
        assert_near(trained.get_parameter(name), before, 1e-2, name)
    torch.testing.assert_close(*(dict(each.named_buffers()) for each in (trained, start)), rtol=0, atol=0)


@on_ranks(2)
def test_the_routing_bias_follows_the_load_while_the_model_trains(tmp_path):
    on_first_rank((tmp_path / "rows.txt").write_text, "a" * 50)
    flags = {
        "data": tmp_path / "rows.txt",
        "seq_len": 20,
        "accumulate": 2,
        "steps": 3,
        "dense_steps": 2,
        "recall": False,
    }
    train_on_these_ranks(tmp_path / "run", ep=2, routing_bias_rate=0.01, **flags)
    # Nearly all tokens are alike, so two of the four experts get them.
    assert all(1.9 < overload <= 2 for overload in read_metrics(tmp_path / "run", "expert_overload"))
    assert max(read_metrics(tmp_path / "run", "idle_experts")) <= 2
    bias = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").model.layers[1].mlp.gate.e_score_correction_bias
    assert sorted(bias.tolist()) == pytest.approx([-0.01, -0.01, 0.01, 0.01])


@on_ranks(2)
def test_lora_resumes_under_another_ep_and_exports_both_ways(tmp_path, text):
    def run(name, **more):
        flags = {"model": tmp_path / "start", "tokenizer": "bytes", "data": text, "seq_len": 40, "steps": 4, "cp": 2}
        flags |= {"lora_rank": 2, "lr": 0.02, "dense_steps": 1, "save_every": 2, "recall": False}
        return train_on_these_ranks(tmp_path / name, **flags | more)

    on_first_rank(tiny_model(vocab_size=257).save_pretrained, tmp_path / "start")
    printed = run("whole", ep=2)
    assert ("vLLM ignores an adapter on kv_b_proj" in printed) == (torch.distributed.get_rank() == 0)
    on_first_rank(
        shutil.copytree, tmp_path / "whole", tmp_path / "cut", ignore=shutil.ignore_patterns("*04", "adapter")
    )
    run("cut", merge=True)
    run("cut")  # finished, although it does not repeat --merge
    stored = FileSystemReader(tmp_path / "cut/checkpoints/step-00000004").read_metadata().state_dict_metadata
    assert all("lora_" in key or key.startswith("random") or key.endswith("correction_bias") for key in stored)
    input_ids, start = torch.arange(30)[None], AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    untrained = start(input_ids).logits
    adapted = PeftModel.from_pretrained(start, tmp_path / "whole/adapter")(input_ids).logits
    assert (adapted - untrained).abs().max() > 0.1
    assert_near(AutoModelForCausalLM.from_pretrained(tmp_path / "cut/model")(input_ids).logits, adapted, 1e-3)


@pytest.fixture(scope="module")
def bad_inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    (folder / "unlabelled.jsonl").write_text('{"input_ids": [1, 2], "labels": [1, -100]}')
    LlamaConfig().save_pretrained(folder / "llama")
    tiny_model().save_pretrained(folder / "tiny")
    return folder


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"steps": 3, "base_steps": 2, "dense_steps": 2}, "--steps counts all steps"),
        ({"cp": 2, "ranks": 3}, "does not divide"),
        ({"lr": "inf"}, "--lr must be a finite number"),
        ({"data": "absent.txt"}, "No file matches absent.txt"),
        ({"model": "./absent"}, "not a folder with a config.json"),
        ({"model": "runs/typo/model"}, "not a folder with a config.json"),
        ({"data": "unlabelled.jsonl"}, "No token of --data has a label"),
        ({"model": "llama"}, "longshard convert --model llama --output"),
        ({"model": "llama", "stage": "base", "dense_steps": 1}, "Stage dense needs indexers"),
        ({"model": "tiny"}, "--tokenizer"),
        ({"model": "tiny", "tokenizer": "bytes"}, "has only 61"),
        ({"model": "tiny", "seq_len": 163841}, "past the model's 163840 positions"),
        ({"seq_len": 2**30, "batch_size": 2}, "the limit is 2,147,483,647"),
        ({"eval_every": 5}, "need --eval-data"),
        ({"data": "tiny/config.json", "eval_data": "tiny/../tiny/config.json"}, "nothing to train on"),
        ({"chat_template_kwargs": "thinking"}, "must be a JSON object"),
        ({"chat_template_kwargs": '{"thinking": true}'}, "sets 'thinking', which the chat template does not read"),
        ({"tensorboard": True}, "pip install tensorboard"),
        ({"tracker": ["mlflow", "wandb"]}, "pip install wandb"),
        ({"tracker_project": "mine"}, "needs --tracker wandb"),
        ({"profile": "3-2"}, "--profile takes steps"),
        ({"profile": "0"}, "--profile takes steps"),
        ({"profile": "5,99-101"}, "past the last step"),
        ({"chat_template": "absent.jinja"}, "absent.jinja cannot be read"),
        ({"device": "npu"}, "--device npu is not available"),
        ({"ep": 3}, "ep must divide the model's 4 experts"),
        ({"ep": 4, "ranks": 2}, "need 4 ranks"),
        ({"merge": True}, "needs --lora-rank"),
        ({"lora_rank": 2}, "needs a --model"),
        ({"model": "tiny", "lora_rank": 2, "routing_bias_rate": 0.1}, "cannot hold the routing bias"),
        ({"model": "tiny", "tokenizer": "bytes", "lora_rank": 2, "lora_targets": "o_proj, v_proj"}, "names v_proj,"),
        (
            {"model": "tiny", "tokenizer": "bytes", "lora_rank": 2, "lora_targets": "wk", "stage": "frozen"},
            "train none",
        ),
        ({"model": "tiny/config.json"}, "Name the model's folder"),
        ({"output": "tiny"}, "Choose another --output"),
    ],
    ids=str,
)
def test_bad_input_is_one_message(bad_inputs, monkeypatch, text, flags, message):
    monkeypatch.chdir(bad_inputs)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    monkeypatch.setitem(sys.modules, "wandb", None)
    result = CliRunner().invoke(app, command_line(**({"output": "run", "data": text, "cp": 2} | flags)))
    assert result.exit_code == 1
    assert message in result.stderr
    assert not (bad_inputs / "run").exists()


def test_a_bug_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr("longshard.cli.train.inputs.builtin_sources", lambda: int("planted"))
    result = CliRunner().invoke(app, command_line(tmp_path / "run", cp=2))
    assert (type(result.exception), result.stderr) == (ValueError, "")


def test_the_flags_know_every_stage():
    assert list(StageName) == list(Stage)


def test_a_glob_that_the_shell_has_expanded_is_refused():
    result = CliRunner().invoke(app, ["train", "--output", "run", "--data", "a.txt", "b.txt"])
    assert (result.exit_code, "b.txt follows no flag" in result.stderr) == (2, True)


def test_a_stage_warms_up_then_falls_to_a_tenth():
    phase = Phase("sparse", range(11, 18), peak_rate=1.0, warmup=0.3)
    assert [phase.rate(step) for step in phase.steps] == pytest.approx([0.5, 1, 1, 0.868, 0.55, 0.232, 0.1], abs=1e-3)
