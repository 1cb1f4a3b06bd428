"""`longshard verify`."""

import subprocess
from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist
from peft import LoraConfig
from transformers import AutoConfig
from typer.testing import CliRunner

from longshard import kernels
from longshard.cli import app
from longshard.cli.verify.case import Case
from longshard.collectives import Pending
from longshard.dsa.layers import executor as chunks
from longshard.dsa.recurrence import convolution, delta_rule, summaries
from longshard.dtensor import UserError, init_mesh
from longshard.fully_shard import CPUOffloadPolicy
from longshard.models import MoE, build_on_meta, registry, rope, spec_of
from longshard.models.attention import latent
from longshard.models.reference import linear, tap
from longshard.train import export_pretrained, load_pretrained
from longshard.train.stages import Stage
from tests.support.command import LONGSHARD, torchrun
from tests.support.hf_models import ADDED_BLOCKS, MINIMAX, tiny_model
from tests.support.hybrid_models import GLM, KIMI
from tests.support.minimax import save_release
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.stages import use_chunks_of
from tests.support.verifying import failed_groups


def failures(mesh, model_type="deepseek_v32", stage="sparse", bf16=False, **options):
    return failed_groups(Case.of(tiny_model(model_type).config, 41, seed=0), mesh, stage, bf16, **options)


def wrong_indexer_rope():
    wrong = latent.latent_spec("deepseek_v32", rotate_indexer=rope.rotate_pairs)
    return mock.patch.dict(registry._SPECS, deepseek_v32=wrong)


@on_ranks(4)
def test_no_false_alarm_in_any_stage():
    mesh = init_mesh(dp_replicate=2, cp=2)
    for stage, bf16 in zip(Stage, (False, True, True, False), strict=True):
        assert not failures(mesh, "glm_moe_dsa", stage, bf16)


@on_ranks(1)
def test_no_false_alarm_with_adapted_routers_or_their_loss():
    assert not failures(mesh := init_mesh(), lora=LoraConfig(r=2, target_modules="all-linear"))
    assert not failed_groups(Case.of(tiny_model("qwen3_moe", output_router_logits=True).config, 41, seed=0), mesh)


@on_ranks(1)
def test_no_false_alarm_with_a_value_head(tmp_path):
    tiny_model().save_pretrained(tmp_path / "in")
    export_pretrained(model := load_pretrained(tmp_path / "in", mesh := init_mesh(), score_outputs=1), tmp_path / "out")
    case = replace(Case.of(model.config, 41, seed=0), folder=tmp_path / "out")
    assert not failed_groups(case, mesh)
    assert not failed_groups(case, mesh, lora=LoraConfig(r=2))


@on_ranks(2)
def test_no_false_alarm_under_the_memory_options():
    mesh, lora = init_mesh(cp=2), LoraConfig(r=3, lora_alpha=6)
    tap._PROBABILITIES = 2 * 41**2  # 27 of the 41 queries at a time
    assert not failures(mesh, "glm_moe_dsa", activation_checkpointing=True, ep=2, lora=lora)
    assert not failures(mesh, bf16=True, refetch_keys=True, offload_policy=CPUOffloadPolicy(), lora=lora)
    use_chunks_of(8)
    with mock.patch.object(chunks, "_backward", wraps=chunks._backward) as in_chunks:
        assert not failures(mesh, "glm_moe_dsa", offload_activations=True)
    assert in_chunks.called


@on_ranks(1)
def test_a_planted_fault_is_found_under_lora():
    with wrong_indexer_rope():
        assert "Gradients: indexers" in failures(init_mesh(), stage="dense", lora=LoraConfig(r=3, lora_alpha=6))


@pytest.mark.parametrize("bf16", [False, True])
@on_ranks(2)
def test_planted_faults_are_found(bf16):
    mesh = init_mesh(cp=2)
    with wrong_indexer_rope():
        # The indexer does not train here, and the reference is given its keys, so only their check can tell.
        assert failures(mesh, stage="frozen", bf16=bf16) == {"Top-k keys"}
        assert "Gradients: indexers" in failures(mesh, stage="dense", bf16=bf16)

    wait = Pending.wait

    def without_one_ranks_key_gradients(pending):
        return [keys.detach() + 0 * keys if dist.get_rank() == 1 else keys for keys in wait(pending)]

    with mock.patch.object(Pending, "wait", without_one_ranks_key_gradients):
        found = failures(mesh, bf16=bf16)
    assert "Gradients: attention" in found
    assert not found & {"LM loss", "Indexer loss", "Top-k keys"}


@on_ranks(2)
def test_no_false_alarm_with_entries_sinks_and_gates():
    mesh = init_mesh(cp=2)
    tap._PROBABILITIES = 2 * 41**2  # blocks of queries, each with only the keys that it sees
    use_chunks_of(8)
    assert not failures(mesh, "deepseek_v4", ep=2, activation_checkpointing=True)
    assert not failures(mesh, "deepseek_v4", "dense", bf16=True)
    assert not failures(mesh, "deepseek_v4", "base", lora=LoraConfig(r=3, lora_alpha=6))
    assert not failures(init_mesh(cp=1), "deepseek_v4", "frozen", bf16=True)
    assert not failures(mesh, "hy_v4", bf16=True)
    assert not failures(mesh, "axk2", ep=2)


@on_ranks(2)
def test_wrong_entries_and_a_wrong_hash_route_are_found():
    mesh, select = init_mesh(cp=2), kernels.lightning_indexer
    with mock.patch.object(kernels, "lightning_indexer", lambda q, k, w, **rest: select(q, k, -w, **rest)):
        assert failures(mesh, "deepseek_v4", "frozen") == {"Top-k keys"}
    route = MoE.route

    def by_the_next_token(moe, hidden, input_ids):
        return route(moe, hidden, input_ids=input_ids.roll(-1))

    with mock.patch.object(MoE, "route", by_the_next_token):
        assert {"Chosen experts", "Gradients: MLPs"} <= failures(mesh, "deepseek_v4", "frozen", ep=2)


def block_case(model_type):
    return Case.of(tiny_model(model_type, **({} if model_type == MINIMAX else ADDED_BLOCKS)).config, 41, seed=0)


@pytest.mark.parametrize("model_type", [MINIMAX, "qwen3"])
@on_ranks(2)
def test_no_false_alarm_with_blocks(model_type):
    mesh, case = init_mesh(cp=2), block_case(model_type)
    tap._PROBABILITIES = 2 * 41**2
    for stage, bf16 in (("sparse", False), ("sparse", True), ("dense", True)):
        assert not failed_groups(case, mesh, stage, bf16)


@pytest.mark.parametrize("model_type", [MINIMAX, "qwen3"])
@on_ranks(2)
def test_wrong_blocks_are_found(model_type):
    mesh, case, select = init_mesh(cp=2), block_case(model_type), kernels.block_indexer
    faults = [
        lambda query, key, **rest: select(query.flip(2), key, **rest),  # another key head's blocks
        lambda query, key, **rest: select(query, key, **rest | {"local_blocks": 0}),
    ]
    for fault in faults:
        with mock.patch.object(kernels, "block_indexer", fault):
            assert failed_groups(case, mesh, "frozen") == {"Top-k keys"}
    with mock.patch.object(kernels, "block_indexer", faults[0]):
        assert failed_groups(case, mesh, "frozen", bf16=True) == {"Top-k keys"}


@pytest.mark.parametrize("model_type", ["qwen4_exp_text", GLM, "qwen3_5_moe_text", KIMI])
@on_ranks(2)
def test_no_false_alarm_with_hybrids(model_type):
    mesh, linear._DECAYS = init_mesh(cp=2), 1  # segments of 16 tokens
    for stage, bf16 in (("sparse", False), ("sparse", True), ("dense", True)):
        assert not failures(mesh, model_type, "base" if model_type == KIMI else stage, bf16, ep=2)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", GLM])
@on_ranks(2)
def test_a_lost_halo_state_or_transition_and_wrong_pools_are_found(model_type):
    mesh, fetch, select = init_mesh(cp=2), convolution.start_fetch, kernels.lightning_indexer
    for fault in (
        mock.patch.object(convolution, "start_fetch", lambda tensors, *rest: fetch([0 * tensors[0]], *rest)),
        mock.patch.object(delta_rule, "add_state", lambda output, reads, state: output + 0 * state.sum()),
        mock.patch.object(summaries, "advance", lambda state, added, transition: added),
    ):
        with fault:
            assert "Gradients: attention" in failures(mesh, model_type, "base")
    with mock.patch.object(kernels, "lightning_indexer", lambda q, k, w, **rest: select(q, k, -w, **rest)):
        assert failures(mesh, model_type, "frozen") == {"Top-k keys"}


@on_ranks(2)
def test_a_multimodal_folders_own_weights_are_verified(tmp_path):
    on_first_rank(save_release, tmp_path)
    case = Case.named(str(tmp_path), 41, seed=0)
    assert case.folder == tmp_path
    assert not failed_groups(case, init_mesh(cp=2), ep=2)


@on_ranks(1)
def test_a_mismatch_is_shown_and_fails_the_command():
    with wrong_indexer_rope(), mock.patch.object(dist, "destroy_process_group"):
        result = CliRunner().invoke(app, ["verify"])
    assert (result.exit_code, "FAILED" in result.stdout, "MISMATCH" in result.stdout) == (1, True, True)


@pytest.mark.slow
def test_a_folders_own_weights_are_verified_under_torchrun(tmp_path):
    tiny_model("glm_moe_dsa").save_pretrained(tmp_path)
    flags = "--cp 2 --ep 2 --device cpu --activation-checkpointing --lora-rank 2"
    words = [*torchrun(2), "--no-python", LONGSHARD, "verify", "--model", str(tmp_path), *flags.split()]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "redistributing" in done.stderr) == (0, False), done.stderr
    for words in (
        "its own weights",
        "cp=2, ep=2, --activation-checkpointing, --lora-rank",
        "Gradients: indexers",
        "lightning_indexer ran on numba",
        "checks match",
    ):
        assert done.stdout.count(words) == 1, done.stdout


@pytest.mark.parametrize(
    ("model_type", "more"), [("deepseek_v32", {}), ("glm_moe_dsa", {"index_topk_freq": 4}), ("hy_v4", {}), ("axk2", {})]
)
def test_a_full_size_config_is_cut_but_keeps_its_widths(tmp_path, model_type, more):
    full = AutoConfig.for_model(model_type, pad_token_id=100_000, quantization_config={"quant_method": "fp8"}, **more)
    full.save_pretrained(tmp_path)
    case = Case.named(str(tmp_path / "config.json"), None, seed=0)
    cut, kept = case.config.to_dict(), ("head", "_size", "_rank", "index_topk", "rope")
    assert {name for name in cut if any(part in name for part in kept) and cut[name] != getattr(full, name)} == {
        "vocab_size"
    }
    assert (case.folder, case.length > full.index_topk, cut["n_routed_experts"]) == (None, True, 8)
    assert cut["mlp_layer_types"][:2] == ["dense", "sparse"]
    assert cut.get("indexer_types") == (["full", "full", "shared"] if more or model_type == "hy_v4" else None)


def test_a_cut_deepseek_v4_keeps_each_kind_of_layer_and_more_entries_than_topk():
    flash = AutoConfig.for_model("deepseek_v4", compress_ratios=[0, 0, *[4, 128] * 20, 4])
    case, spec = Case.of(flash, None, seed=0), spec_of(flash)
    cut = {"layers": 3, "vocabulary": 1024, "experts": 8, "experts_per_token": 2}
    assert spec.sizes(case.config) == replace(spec.sizes(flash), **cut)
    layers = spec.layers(build_on_meta(case.config))
    assert [(layer.pattern.rate, layer.moe.block.is_hash) for layer in layers] == [(0, True), (4, False), (128, False)]
    assert case.length // 4 == 640
    with pytest.raises(UserError, match="at least 2052"):
        Case.of(flash, 2051, seed=0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "./absent"], "not a folder with a config.json"),
        (["--seq-len", "64"], "above top-k"),
        (["--ranks", "3"], "divide"),
        (["--lora-rank", "2", "--lora-targets", "wk,typo"], "names typo"),
    ],
)
def test_bad_input_is_one_message(words, message):
    result = CliRunner().invoke(app, ["verify", "--cp", "2", *words])
    assert (result.exit_code, message in result.stderr) == (1, True)
