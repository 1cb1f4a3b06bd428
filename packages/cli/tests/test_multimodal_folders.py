"""The commands on a text model inside its multimodal folder."""

import json
import os
import shutil
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from longshard.cli import app
from longshard.data import byte_tokenizer
from longshard.models import from_pretrained
from tests.support import hybrid_models
from tests.support.backends import mostly_slow
from tests.support.command import read_metrics, train_on_these_ranks
from tests.support.hf_models import stored_weights
from tests.support.minimax import load_whole, save_release
from tests.support.ranks import on_first_rank, on_ranks

IDS = torch.randint(256, (1, 40), generator=torch.Generator().manual_seed(0))


def succeeds(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": IDS[0].tolist()}))
    flags = {"model": save_release(tmp_path / "source"), "data": tmp_path / "rows.jsonl", "seq_len": 40}
    return flags | {"cp": 2, "ep": 2, "steps": 2, "save_every": 1, "lr": 1e-2, "recall": False}


@on_ranks(2)
def _train_and_resume(folder, flags):
    train_on_these_ranks(folder / "run", **flags)
    unfinished = shutil.ignore_patterns("*02", "adapter", "model")
    on_first_rank(shutil.copytree, folder / "run", folder / "resumed", ignore=unfinished)
    train_on_these_ranks(folder / "resumed", **flags)


@pytest.mark.parametrize("lora", [False, True])
def test_a_release_trains_resumes_and_exports_a_checkpoint(tmp_path, flags, lora):
    more = {"lora_rank": 2, "lora_targets": "q_proj,shared_experts.gate_up_proj", "merge": True}
    _train_and_resume(folder=tmp_path, flags=flags | (more if lora else {"routing_bias_rate": 0.01}))
    run, export = tmp_path / "run", tmp_path / "export"
    torch.testing.assert_close(
        stored_weights(tmp_path / "resumed/model"), stored_weights(run / "model"), rtol=0, atol=0
    )
    succeeds("export", "--run", run, "--step", 1, "--output", export, *(["--merge"] if lora else []))
    stock = [load_whole(folder)(IDS, labels=IDS).loss.item() for folder in (flags["model"], export)]
    assert read_metrics(run, "lm_loss") == pytest.approx(stock, rel=1e-5)
    assert stock[1] < stock[0]
    assert stored_weights(export).keys() == stored_weights(flags["model"]).keys()
    assert (export / "preprocessor_config.json").exists()


@pytest.mark.parametrize(
    "model_type", mostly_slow(["qwen4_exp_text", "glm5_next_text", "qwen3_5_moe_text"], quick=["qwen4_exp_text"])
)
def test_a_hybrid_is_planned_trains_resumes_and_is_evaluated(tmp_path, flags, model_type):
    settings = hybrid_models.hybrid_settings(model_type, vocab_size=257)
    source, run = hybrid_models.save_release(tmp_path / "hybrid", model_type, settings), tmp_path / "run"
    byte_tokenizer().save_pretrained(source)
    if model_type in hybrid_models.CONVERTED_TYPES:
        succeeds("convert", "--model", source, "--output", source := tmp_path / "sparse", "--topk", 8)
    assert "stage sparse" in succeeds("plan", "--model", source, "--seq-len", 200, "--devices", 4)
    _train_and_resume(folder=tmp_path, flags=flags | {"model": source, "steps": 2, "dense_steps": 1, "recall": True})
    torch.testing.assert_close(
        stored_weights(tmp_path / "resumed/model"), stored_weights(run / "model"), rtol=0, atol=0
    )
    succeeds("export", "--run", run, "--output", tmp_path / "export")
    torch.testing.assert_close(stored_weights(tmp_path / "export"), stored_weights(run / "model"), rtol=0, atol=0)
    assert stored_weights(run / "model").keys() == stored_weights(source).keys()
    words = ["--data", flags["data"], "--seq-len", 40, "--device", "cpu", "--json", tmp_path / "result.json"]
    _evaluate(words=["--model", run / "model", *words], cache=tmp_path)
    expected = from_pretrained(run / "model")(IDS, labels=IDS).loss.item()
    assert json.loads((tmp_path / "result.json").read_text())["lm_loss"] == pytest.approx(expected, rel=1e-4)


@on_ranks(1)
def _evaluate(words, cache):
    os.environ.update(RANK="0", WORLD_SIZE="1")
    with mock.patch("torch.distributed.destroy_process_group"), mock.patch("datasets.config.HF_DATASETS_CACHE", cache):
        succeeds("eval", *words)


def test_a_release_is_planned(flags):
    assert "stage sparse" in succeeds("plan", "--model", flags["model"], "--seq-len", 200, "--devices", 4)
