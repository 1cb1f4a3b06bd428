"""Mixtures of experts in the command: balancing, adapters on a quantized base, quantized exports and prediction."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from longshard.cli import app
from longshard.models import convert
from tests.support.command import Command, command_line, read_metrics, train_forked
from tests.support.compare import assert_near
from tests.support.corpora import write_rows
from tests.support.dense_models import edit_json
from tests.support.hf_models import stored_weights, tiny_dense_model
from tests.support.prediction import longer_model, save_with_prediction_layer
from tests.support.released_models import save_release


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    tiny_dense_model("qwen3_moe", vocab_size=257, num_experts=32, router_aux_loss_coef=0.05).save_pretrained(
        folder / "qwen"
    )
    save_release(folder / "v4")
    tiny_dense_model("llama", vocab_size=257).save_pretrained(folder / "llama")
    write_rows(folder / "rows.jsonl", [{"input_ids": [n, n + 1] * 8} for n in range(12)])
    write_rows(folder / "held.jsonl", [{"input_ids": [n, n + 2] * 8} for n in range(2)])
    return folder


def flags_for(inputs, model, **flags):
    usual = {"model": inputs / model, "tokenizer": "bytes", "data": inputs / "rows.jsonl", "seq_len": 16, "steps": 2}
    return usual | ({"stage": "base"} if model == "qwen" else {"recall": False}) | flags


def invoke(*words, code=0):
    result = CliRunner().invoke(app, [*map(str, words)])
    assert result.exit_code == code, result.output
    return result.output


def settings_of(run):
    return json.loads((run / "run.json").read_text())["settings"]


def test_a_new_run_takes_the_models_coefficient_and_says_when_experts_are_idle(tmp_path, inputs):
    printed = train_forked(tmp_path / "run", ranks=2, **flags_for(inputs, "qwen", steps=12, cp=2, ep=2))
    assert settings_of(tmp_path / "run")["--router-loss-weight"] == 0.05
    assert min(read_metrics(tmp_path / "run", "aux_loss")) >= 2
    assert f"x, {read_metrics(tmp_path / 'run', 'idle_experts')[-1]} idle" in printed
    assert printed.count("Some experts have been idle for 10 steps") == 1
    assert not json.loads((tmp_path / "run/model/config.json").read_text())["output_router_logits"]


def test_a_run_from_before_these_flags_goes_on_as_it_began(tmp_path, inputs):
    train_forked(run := tmp_path / "run", **flags_for(inputs, "qwen", router_loss_weight=0))
    edit_json(
        run / "run.json",
        settings={
            key: value
            for key, value in settings_of(run).items()
            if not key.startswith(("--router", "--adam", "--prediction"))
        },
    )
    assert "Resuming after step 2" in train_forked(run, **flags_for(inputs, "qwen", steps=3))
    assert "aux_loss" not in (run / "metrics.jsonl").read_text()
    for flag in ("router_loss_weight", "adam_beta2"):
        with Command(command_line(run, **flags_for(inputs, "qwen", steps=4, **{flag: 0.5}))) as command:
            assert "holds a different run" in command.finish()[1]


def test_adamw_gets_its_flags(tmp_path, inputs):
    train_forked(tmp_path / "run", **flags_for(inputs, "qwen", adam_beta1=0.8, adam_beta2=0.99, adam_epsilon=1e-20))
    (checkpoint,) = (tmp_path / "run/checkpoints").glob("step-*/checkpoint.json")
    assert '"betas": [0.8, 0.99], "eps": 1e-20' in json.dumps(json.loads(checkpoint.read_text()))


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("qwen", {"adam_beta2": 1}, "must be below 1"),
        ("qwen", {"adam_epsilon": 0}, "a zero gradient gives NaN"),
        ("qwen", {"prediction_loss_weight": 0.1}, "qwen3_moe model has no layer for multi-token prediction"),
        ("qwen", {"stochastic_rounding": True}, "needs --export-dtype fp8 or source"),
        ("qwen", {"lora_rank": 2, "lora_targets": "all-linear,q_proj"}, "cannot be combined"),
        ("v4", {"lora_rank": 2, "lora_targets": "q_b_proj,mlp.gate.experts.down_proj"}, "does not have"),
        ("llama", {"stage": "base", "router_loss_weight": 0.1}, "--router-loss-weight needs routers"),
    ],
    ids=str,
)
def test_refusals_come_before_the_run(tmp_path, inputs, model, flags, message):
    assert message in invoke(*command_line(tmp_path / "run", **flags_for(inputs, model) | flags), code=1)
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, inputs):
    """A finished run with adapters on the experts of a release and on its prediction layer, and what it printed."""
    run, targets = tmp_path_factory.mktemp("adapted") / "run", "q_b_proj,experts.gate_up_proj,experts.down_proj"
    own = {
        "lora_rank": 2,
        "lora_targets": targets,
        "lr": 2e-3,
        "prediction_loss_weight": 0.1,
        "eval_data": inputs / "held.jsonl",
    }
    flags = flags_for(inputs, "v4", cp=2, ep=2, merge=True, export_dtype="source", save_every=1, **own)
    return run, flags, train_forked(run, ranks=2, **flags)


def assert_same_files(found, expected):
    found, expected = (
        {key: each.flatten().view(torch.uint8) for key, each in stored_weights(folder).items()}
        for folder in (found, expected)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_merge_that_is_rounded_away_is_reported_once_by_both_commands(tmp_path, adapted):
    run, _, printed = adapted
    assert printed.count("The rest is rounded away") == 1
    assert "% right" in printed
    assert stored_weights(run / "model")["mtp.0.ffn.experts.0.w1.weight"].dtype == torch.int8
    assert "The rest is rounded away" in invoke("export", "--run", run, "--output", tmp_path / "same", "--merge")
    assert_same_files(tmp_path / "same", run / "model")
    assert "rounded away" not in invoke(
        "export", "--run", run, "--output", tmp_path / "kept", "--merge", "--stochastic-rounding"
    )


def test_a_run_whose_prediction_layer_has_no_adapter_is_exported(tmp_path, inputs):
    save_with_prediction_layer(longer_model("qwen3_5_moe_text", vocab_size=257), tmp_path / "in")
    own = {"lora_rank": 2, "lora_targets": "in_proj_qkv", "prediction_loss_weight": 0.1, "save_every": 1}
    train_forked(tmp_path / "run", **flags_for(inputs, "qwen", **own) | {"model": tmp_path / "in"})
    invoke("export", "--run", tmp_path / "run", "--output", tmp_path / "merged", "--merge")
    assert stored_weights(tmp_path / "merged").keys() == stored_weights(tmp_path / "in").keys()


def test_it_resumes_bit_for_bit(tmp_path, adapted):
    run, flags, _ = adapted
    shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("*02", "model", "adapter"))
    assert "Resuming after step 1" in train_forked(tmp_path / "run", ranks=2, **flags)
    assert_same_files(tmp_path / "run/adapter", run / "adapter")


def assert_reference_logits_are_the_folders(folder):
    reference, model = (
        load_file(folder / "reference/logits.safetensors"),
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
    )
    assert_near(model(reference["input_ids"][None]).logits[0, -16:], reference["logits"], 2e-3)


def test_a_run_is_served_in_its_sources_format_or_in_fp8(tmp_path, adapted):
    for dtype, experts in (("source", torch.int8), ("fp8", torch.float8_e4m3fn)):
        invoke(
            "export", "--run", adapted[0], "--output", tmp_path / dtype, "--serving", "transformers", "--dtype", dtype
        )
        assert stored_weights(tmp_path / dtype)["layers.1.ffn.experts.0.w1.weight"].dtype == experts
        assert_reference_logits_are_the_folders(tmp_path / dtype)
    assert_same_files(tmp_path / "source", adapted[0] / "model")


def test_a_converted_model_is_rewritten_and_then_quantized(tmp_path):
    tiny_dense_model("qwen3", hidden_size=128, head_dim=16).save_pretrained(tmp_path / "dense")
    convert(tmp_path / "dense", tmp_path / "sparse", topk=16, block_size=4)
    words = ["export", "--model", tmp_path / "sparse", "--output", tmp_path / "out", "--serving"]
    assert "cannot stay as they are" in invoke(*words, "transformers", "--dtype", "source", code=1)
    assert "of the weights are quantized" in invoke(*words, "transformers", "--dtype", "fp8")
    assert_reference_logits_are_the_folders(tmp_path / "out")


@pytest.mark.parametrize(
    ("model", "devices", "more"),
    [
        ("deepseek_v4", 8, []),
        ("deepseek_v4", 4, ["--offload", "--offload-activations"]),
        ("deepseek_v32", 16, []),
        ("deepseek_v4", 8, ["--lora-targets", "q_b_proj,experts.gate_up_proj,experts.down_proj"]),
    ],
)
def test_plan_fits_lora_on_the_releases_at_128k(model, devices, more):
    words = [
        "--model",
        model,
        "--devices",
        devices,
        "--seq-len",
        2**17,
        "--lora-rank",
        16,
        "--activation-checkpointing",
    ]
    printed = invoke("plan", *words, *more)
    assert "stay in FP8 or FP4" in printed
    assert "It fits" in printed
