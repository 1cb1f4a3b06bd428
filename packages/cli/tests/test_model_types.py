"""`train`, `verify` and `plan` on grouped-query models, with and without indexers, and on converted latent ones."""

import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

from longshard import kernels
from longshard.cli import app
from longshard.cli.verify.case import Case
from longshard.dtensor import init_mesh
from longshard.fully_shard import local_part
from longshard.models import build_on_meta, read_config, spec_of
from longshard.models.reference import tap
from longshard.planning import Job, Weights, peak_memory, traffic
from longshard.train import load_pretrained, shard_batch
from longshard.train.stages import Stage
from tests.support.command import command_line, read_metrics, train_on_these_ranks
from tests.support.dense_models import TOPK, save_converted
from tests.support.events import dispatched
from tests.support.hf_models import packed, random_documents
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.verifying import failed_groups

GROUPED = ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`TYPE/dense` and `TYPE/sparse`, with a vocabulary that holds the bytes."""
    folder = tmp_path_factory.mktemp("models")
    for model_type in (*GROUPED, "youtu"):
        save_converted(folder / model_type, model_type, {"vocab_size": 257})
    return folder


def case_of(folder):
    return Case.named(str(folder), 41, seed=0)


@on_ranks(2)
def test_verify_raises_no_false_alarm(models):
    mesh = init_mesh(cp=2)
    tap._PROBABILITIES = 2 * 41**2  # a few queries at a time
    for name, stage, options in [
        ("llama/sparse", "sparse", {"lora": LoraConfig(r=2)}),
        ("mistral/sparse", "dense", {}),
        ("qwen2/sparse/config.json", "frozen", {"bf16": True}),
        ("qwen3/sparse", "base", {}),
        ("qwen3/dense", "base", {"bf16": True}),
        ("qwen3_moe/sparse", "sparse", {"ep": 2, "activation_checkpointing": True}),
        ("qwen3_moe/sparse/config.json", "sparse", {"bf16": True}),
        ("youtu/sparse", "sparse", {}),
    ]:
        assert not failed_groups(case_of(models / name), mesh, stage, **options), name


@on_ranks(2)
def test_verify_finds_a_wrong_selection_and_swapped_key_heads(models):
    mesh, case = init_mesh(cp=2), case_of(models / "llama/sparse")
    select, attend = kernels.lightning_indexer, kernels.sparse_attention
    with mock.patch.object(kernels, "lightning_indexer", lambda q, k, w, **rest: select(q, k, -w, **rest)):
        assert failed_groups(case, mesh, "frozen") == {"Top-k keys"}
    with mock.patch.object(kernels, "sparse_attention", lambda q, k, *a, **rest: attend(q, k.flip(2), *a, **rest)):
        assert "Gradients: attention" in failed_groups(case, mesh, "frozen")


def test_a_large_model_with_experts_is_cut_to_both_kinds_of_layer():
    full = AutoConfig.for_model("qwen3_moe", num_hidden_layers=48, decoder_sparse_step=4)
    cut = Case.of(full, None, seed=0).config
    spec = spec_of(cut)
    assert [layer.moe is not None for layer in spec.layers(build_on_meta(cut))] == [False, True]
    assert spec.sizes(cut) == replace(spec.sizes(full), layers=2, vocabulary=1024, experts=8, experts_per_token=2)


@on_ranks(2)
def test_plan_counts_grouped_keys_and_a_tied_embedding_once(models):
    mesh = init_mesh(cp=2)
    micro = shard_batch(packed(random_documents([40])), mesh)
    for name, stage in [("llama/sparse", Stage.SPARSE), ("qwen3_moe/dense", Stage.BASE)]:
        config = read_config(models / name)
        sizes, weights = spec_of(config).sizes(config), Weights.of(build_on_meta(config), stage)
        job = Job(sizes, weights, stage, 40, 2, cp=2, itemsize=4, device_type="cpu")
        model = load_pretrained(models / name, mesh, stage=stage)
        with dispatched("c10d") as calls:
            model(**micro).loss.backward()
        # Rows of bytes are longshard's own: two key and two value heads of 16 in fp32, or the indexer's key.
        rows = [args[1] for _, args in calls if torch.is_tensor(args[1]) and args[1].ndim == 2]
        assert traffic(job).keys == sum(20 * row.shape[1] for row in rows if row.shape[1] in (4 * 64, 4 * 16)), name
        held = sum(local_part(p).untyped_storage().nbytes() for p in model.parameters())
        assert peak_memory(job).parameters == pytest.approx(held, rel=0.002), name


@pytest.mark.parametrize("tied", [True, False])
def test_plan_gathers_a_frozen_embedding_into_one_buffer_and_copies_it_out(tied):
    config = AutoConfig.for_model("llama", vocab_size=2**20, num_hidden_layers=2, tie_word_embeddings=tied)
    config.update({"index_topk": 8, "index_n_heads": 4, "index_head_dim": 8, "added_indexers": True})
    sizes, weights = spec_of(config).sizes(config), Weights.of(build_on_meta(config), Stage.DENSE)
    job = Job(sizes, weights, Stage.DENSE, 40, 2, cp=2, itemsize=4, device_type="cpu")
    assert peak_memory(job).fsdp_buffers == 2 * 4 * sizes.vocabulary * sizes.hidden


@pytest.mark.parametrize("model_type", GROUPED)
def test_plan_takes_the_stage_that_suits_the_model(models, model_type):
    for kind, stage in [("dense", "base"), ("sparse", "sparse")]:
        words = ["plan", "--model", str(models / model_type / kind), "--seq-len", "999", "--devices", "4"]
        printed = CliRunner().invoke(app, words).stdout
        assert (f"stage {stage}" in printed, "It fits" in printed) == (True, True)
        assert model_type == "qwen3_moe" or "--ep 2" not in printed


@pytest.mark.parametrize("model_type", ["qwen3_moe", "youtu"])
def test_plan_projects_a_model_that_is_yet_to_be_converted(models, model_type):
    words = ["plan", "--seq-len", "999999", "--devices", "4", "--lora-rank", "2", "--model"]
    before = CliRunner().invoke(app, [*words, str(models / model_type / "dense/config.json"), "--topk", str(TOPK)])
    after = CliRunner().invoke(app, [*words, str(models / model_type / "sparse")])
    assert (before.exit_code, before.stdout) == (0, after.stdout)


def test_plan_projects_a_conversion_to_blocks(tmp_path):
    sparse, dense = save_converted(tmp_path, "qwen3", topk=64, block_size=16), str(tmp_path / "dense")
    words = ["plan", "--seq-len", "999999", "--devices", "4", "--model"]
    before = CliRunner().invoke(app, [*words, dense, "--topk", "64", "--block-size", "16"])
    assert (before.exit_code, before.stdout) == (0, CliRunner().invoke(app, [*words, str(sparse)]).stdout)
    assert before.stdout != CliRunner().invoke(app, [*words, dense, "--topk", "64"]).stdout
    assert "needs --topk" in CliRunner().invoke(app, [*words, dense, "--block-size", "16"]).output


@on_ranks(2)
def test_a_dense_model_trains_in_stage_base(tmp_path, models, text):
    flags = {"tokenizer": "bytes", "data": text, "seq_len": 40, "steps": 6, "stage": "base", "base_lr": 0.02}
    printed = train_on_these_ranks(tmp_path / "run", model=models / "qwen2/dense", cp=2, **flags)
    first, *_, last = read_metrics(tmp_path / "run", "lm_loss")
    assert last < 0.8 * first
    assert "recall" not in printed.replace(str(tmp_path), "")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").config.model_type == "qwen2"


@on_ranks(2)
def test_added_indexers_train_in_full_under_lora_and_resume(tmp_path, models, text):
    flags = {"model": models / "qwen3_moe/sparse", "tokenizer": "bytes", "data": text, "seq_len": 40, "cp": 2, "ep": 2}
    flags |= {"steps": 4, "dense_steps": 2, "save_every": 2, "lora_rank": 2, "merge": True, "precision": "bf16"}
    train_on_these_ranks(tmp_path / "whole", **flags)
    unfinished = shutil.ignore_patterns("*04", "adapter", "model")
    on_first_rank(shutil.copytree, tmp_path / "whole", tmp_path / "cut", ignore=unfinished)
    train_on_these_ranks(tmp_path / "cut", **flags)
    folders = (flags["model"], tmp_path / "whole/model", tmp_path / "cut/model")
    before, whole, resumed = (load_file(folder / "indexer/model.safetensors") for folder in folders)
    assert not [name for name in before if torch.equal(before[name], whole[name])]
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("command", "name", "flags", "message"),
    [
        ("train", "llama/dense", "", "longshard convert --model"),
        ("verify", "llama/dense", "--stage frozen", "longshard convert --model"),
        ("plan", "llama/dense", "--stage dense", "longshard convert --model"),
        ("train", "youtu/dense", "--stage base", "longshard convert --model"),
        ("train", "llama/sparse", "--ep 2", "experts"),
        ("plan", "llama/sparse", "--ep 2", "has no experts"),
        ("train", "qwen3_moe/sparse", "--routing-bias-rate 0.1", "has no routing bias"),
        ("verify", "llama/sparse", "--lora-rank 2 --lora-targets q_proj,wk", "train in full"),
    ],
)
def test_what_a_model_cannot_do_is_refused_before_ranks_start(tmp_path, models, text, command, name, flags, message):
    words = {
        "train": command_line(tmp_path / "run", data=text, tokenizer="bytes"),
        "plan": ["plan", "--seq-len", "99", "--devices", "2"],
        "verify": ["verify"],
    }[command]
    with mock.patch("longshard.cli.launch.start.run_ranks", side_effect=AssertionError):
        result = CliRunner().invoke(app, [*words, "--model", str(models / name), "--cp", "2", *flags.split()])
    assert (result.exit_code, message in result.stderr) == (1, True), result.output
