"""Training the layer for multi-token prediction."""

import json

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM

from longshard.dtensor import UserError, init_mesh
from longshard.train import (
    export_adapter,
    export_pretrained,
    load_pretrained,
    parallelize,
    set_stage,
    shard_batch,
    shard_microbatches,
    unshard,
    update_routing_bias,
)
from tests.support.compare import assert_near, assert_same_gradients
from tests.support.hf_models import packed, padded, random_documents, stored_weights, tiny_model
from tests.support.prediction import TYPES, longer_model, plain_step, save_with_prediction_layer
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.released_models import save_release
from tests.support.stages import share_of, use_chunks_of

DOCUMENTS = random_documents([29, 1, 2, 18, 4, 11])


def check(folder, model_type, mesh, stages, **options):
    model = longer_model(model_type)
    on_first_rank(save_with_prediction_layer, model, folder)
    ours = load_pretrained(folder, mesh, stage=stages[0], prediction_loss_weight=0.3, **options)
    mine = share_of(DOCUMENTS, mesh)
    for stage in stages:
        expected, loss, accuracy = plain_step(model, DOCUMENTS, stage, 0.3)
        set_stage(ours, stage)
        ours.zero_grad()
        outputs = []
        for micro in shard_microbatches([packed(mine[::2]), padded(mine[1::2])], mesh):
            outputs.append(ours(**micro, output_statistics=True))
            outputs[-1].loss.backward()
        total = expected.lm_loss + expected.indexer_loss + 0.3 * loss
        for name, wanted in {"prediction_loss": loss, "prediction_accuracy": accuracy, "loss": total}.items():
            assert_near(sum(out[name] for out in outputs), wanted, name=name)
        assert_same_gradients(ours, expected.gradients, 2e-4)
    return ours


@pytest.mark.parametrize("model_type", TYPES)
@on_ranks(2)
def test_gradients_equal_the_plain_definitions_and_the_export_has_the_releases_keys(tmp_path, model_type):
    stages = ["base"] if model_type.startswith("qwen3") else ["sparse", "dense"]
    model = check(tmp_path / "in", model_type, init_mesh(cp=2), stages, ep=2)
    export_pretrained(model, tmp_path / "out")
    torch.testing.assert_close(stored_weights(tmp_path / "out"), stored_weights(tmp_path / "in"), rtol=0, atol=0)
    assert json.loads((tmp_path / "out/config.json").read_text())["num_nextn_predict_layers"] == 1


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("deepseek_v32", {"activation_checkpointing": True, "ep": 2}),
        ("deepseek_v4", {"activation_checkpointing": True, "ep": 4}),
        ("hy_v4", {"offload_activations": True}),
    ],
    ids=str,
)
@on_ranks(4)
def test_with_data_ranks_and_checkpoints(tmp_path, model_type, options):
    use_chunks_of(3)
    check(tmp_path, model_type, init_mesh(cp=2), ["sparse", "frozen"], **options)


def fit(folder, output, stride, weight, mesh):
    """Train on counting in steps of `stride`, and return the prediction layer's accuracy before and after."""
    ids = (torch.arange(12)[:, None] * 5 + stride * torch.arange(16)) % 61
    micro = shard_batch({"input_ids": ids, "labels": ids}, mesh)

    @torch.no_grad()
    def accuracy(folder):
        model = load_pretrained(folder, mesh, stage="base", trainable=False, prediction_loss_weight=1.0)
        return float(model(**micro, output_statistics=True).prediction_accuracy)

    model = load_pretrained(folder, mesh, stage="base", prediction_loss_weight=weight)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(40):
        model(**micro).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    export_pretrained(model, output)
    return accuracy(folder), accuracy(output)


@on_ranks(1)
def test_its_accuracy_rises_where_an_untrained_ones_falls(tmp_path):
    mesh, released = init_mesh(), tmp_path / "released"
    fit(save_with_prediction_layer(longer_model("deepseek_v32"), tmp_path / "random"), released, 1, 0.3, mesh)
    before, trained = fit(released, tmp_path / "trained", 7, 0.3, mesh)
    _, stale = fit(released, tmp_path / "stale", 7, 0.0, mesh)
    assert trained > 0.9
    assert max(before, stale) < 0.2


@on_ranks(2)
def test_under_lora_on_a_release_it_gets_adapters_that_merge(tmp_path):
    on_first_rank(save_release, tmp_path / "in")
    mesh, batch = init_mesh(cp=2), packed(DOCUMENTS[:1])
    lora = LoraConfig(
        r=2, target_modules=["q_b_proj"], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    model = load_pretrained(tmp_path / "in", mesh, lora=lora, ep=2, prediction_loss_weight=0.1)
    assert model.prediction.layer.self_attn.q_b_proj.base_layer.weight.dtype == torch.uint8
    out = model(**(micro := shard_batch(batch, mesh)), output_logits=True)
    out.loss.backward()
    assert model.prediction.layer.mlp.experts.lora_A.default.weight.grad.full_tensor().any()
    export_pretrained(model, tmp_path / "merged")
    export_adapter(model, tmp_path / "adapter")
    merged = load_pretrained(tmp_path / "merged", mesh, prediction_loss_weight=0.1)
    assert_near(merged(**micro).prediction_loss, out.prediction_loss)
    logits = unshard(out.logits, micro)
    if dist.get_rank() == 0:
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "in", dtype=torch.float32)
        assert_near(PeftModel.from_pretrained(base, tmp_path / "adapter")(batch["input_ids"]).logits, logits)


@on_ranks(2)
def test_its_router_is_balanced_too_and_calls_without_labels_skip_it(tmp_path):
    on_first_rank(save_with_prediction_layer, longer_model("deepseek_v32"), tmp_path)
    model = load_pretrained(tmp_path, mesh := init_mesh(cp=2), prediction_loss_weight=0.1, dtype=torch.bfloat16)
    bias, batch = model.prediction.layer.mlp.gate.e_score_correction_bias.clone(), packed(DOCUMENTS)
    out = model(**shard_batch(batch, mesh))
    out.loss.backward()
    update_routing_bias(model, out.expert_load)
    assert not torch.equal(model.prediction.layer.mlp.gate.e_score_correction_bias, bias)
    unlabelled = model(**shard_batch({"input_ids": batch["input_ids"]}, mesh))
    assert unlabelled.prediction_loss is None
    assert unlabelled.expert_load.sum(1).tolist() == [2 * 65, 0]


@on_ranks(1)
def test_a_model_without_one_is_refused(tmp_path):
    mesh = init_mesh()
    for model_type, message in (("deepseek_v32", "has no layer for multi-token"), ("axk2", "axk2 model has no layer")):
        tiny_model(model_type).save_pretrained(tmp_path / model_type)
        with pytest.raises(UserError, match=message):
            load_pretrained(tmp_path / model_type, mesh, prediction_loss_weight=0.1)
    with pytest.raises(UserError, match="Pass prediction_loss_weight to load_pretrained"):
        parallelize(tiny_model(), mesh, prediction_loss_weight=0.1)
