"""The commands on a text model inside its multimodal folder."""

import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

from longshard.cli import app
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


def test_a_release_is_planned(flags):
    assert "stage sparse" in succeeds("plan", "--model", flags["model"], "--seq-len", 200, "--devices", 4)
