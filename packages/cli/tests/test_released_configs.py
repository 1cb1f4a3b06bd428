"""The commands on each family's released config, with small sizes."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from longshard.cli import app
from longshard.cli.eval.run import prepare
from longshard.dtensor import UserError
from longshard.models import from_pretrained
from longshard.models.files.weight_files import WeightFiles
from tests.support.command import command_line, read_metrics, train_on_these_ranks
from tests.support.dense_models import edit_json
from tests.support.ranks import on_ranks
from tests.support.released_configs import RELEASES, save_small_release
from tests.support.released_models import save_release

IDS = torch.randint(256, (1, 40), generator=torch.Generator().manual_seed(0))
CARD = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
"""What Qwen3's model card says to add to its config."""


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": IDS[0].tolist()}))
    return {"data": tmp_path / "rows.jsonl", "tokenizer": "bytes", "seq_len": 40, "recall": False, "steps": 1}


def succeeds(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def stated(folder):
    return json.loads((folder / "config.json").read_text())


def beside_the_layers(folder):
    """The keys of the head and of the prediction layer, which transformers loads a model without."""
    files = WeightFiles(folder)
    return {key for key in files.entries if files.is_prediction_layer(key) or key == "lm_head.weight"}


@pytest.mark.slow
@on_ranks(1)
def test_every_release_converts_trains_exports_and_loads(tmp_path, flags):
    save_release(tmp_path / "DeepSeek-V4")
    for name in ("DeepSeek-V4", *RELEASES):
        model = save_small_release(tmp_path / name, name) if name in RELEASES else tmp_path / name
        if "index_topk" not in stated(model):
            dense, model = model, tmp_path / f"{name}-sparse"
            succeeds("convert", "--model", dense, "--output", model, "--topk", 6, "--index-heads", 16)
        run, export = tmp_path / f"{name}-run", tmp_path / f"{name}-export"
        train_on_these_ranks(run, model=model, **flags | {"steps": 2, "save_every": 1, "lr": 1e-2})
        succeeds("export", "--run", run, "--step", 1, "--output", export)

        first, second = read_metrics(run, "lm_loss")
        with torch.no_grad():
            loaded = from_pretrained(export, dtype=torch.float32)(IDS, labels=IDS, use_cache=False).loss.item()
        assert first > second == pytest.approx(loaded, rel=1e-4), name
        changing = ("dtype", "torch_dtype", "quantization_config", "expert_dtype", "transformers_version")
        kept = {key: value for key, value in stated(model).items() if key not in changing}
        for folder in (export, run / "model"):
            assert stated(folder).items() >= kept.items(), name
            assert beside_the_layers(folder) == beside_the_layers(model), name


@on_ranks(1)
def test_the_export_of_a_model_that_was_converted_without_the_servers_keys_gains_them(tmp_path, flags):
    model = tmp_path / "sparse"
    succeeds("convert", "--model", save_small_release(tmp_path / "dense", "GLM-4.7-Flash"), "--output", model)
    complete, lacking = stated(model), ("scoring_func", "indexer_rope_interleave", "moe_layer_freq", "rope_parameters")
    older = {key: value for key, value in complete.items() if key not in lacking} | {"rope_theta": 1000000}
    (model / "config.json").write_text(json.dumps(older))
    train_on_these_ranks(tmp_path / "run", model=model, export_dtype="bf16", **flags)
    assert stated(tmp_path / "run/model") == complete


@on_ranks(1)
def test_extending_qwen3_says_what_it_counts_from_and_takes_another_length(tmp_path, flags):
    flags |= {"model": save_small_release(tmp_path / "qwen", "Qwen3"), "stage": "base", "extend_context": 131072}
    assert "factor of 3.2, counted from 40,960 positions" in train_on_these_ranks(tmp_path / "default", **flags)
    train_on_these_ranks(run := tmp_path / "run", original_context=32768, **flags)
    succeeds("export", "--run", run, "--output", tmp_path / "export")
    assert stated(run / "model")["rope_scaling"] == stated(tmp_path / "export")["rope_scaling"] == CARD
    shutil.rmtree(run / "model")
    refused = CliRunner().invoke(app, command_line(run, **flags))
    assert "--original-context was 32768, now None" in refused.output


def evaluated_length(model, data, seq_len):
    options = dict.fromkeys(("json", "stage", "chat_template", "chat_template_kwargs", "text_column"))
    options |= {"retrieval": False, "window": False, "topk": None, "topks": [], "context_lengths": []}
    options |= {"model": str(model), "data": [str(data)], "tokenizer": "bytes", "seq_len": seq_len, "ep": 1}
    return prepare(SimpleNamespace(**options), 1).seq_len


def test_eval_takes_the_length_that_the_model_cards_yarn_reaches(tmp_path, flags):
    edit_json(save_small_release(tmp_path / "qwen", "Qwen3") / "config.json", rope_scaling=CARD)
    assert evaluated_length(tmp_path / "qwen", flags["data"], 131072) == 131072
    with pytest.raises(UserError, match="past the model's 131072 positions"):
        evaluated_length(tmp_path / "qwen", flags["data"], 131073)


def test_a_sliding_window_does_not_limit_the_length(tmp_path, flags):
    model = save_small_release(tmp_path / "mistral", "Mistral-7B-v0.1")
    edit_json(model / "config.json", sliding_window=39)
    assert evaluated_length(model, flags["data"], None) == 8192
