"""Mixtures of experts in the trainers: their balance, adapters on them, a quantized base and a prediction layer."""

import pytest
import torch
from peft import LoraConfig

from longshard.dtensor import UserError, init_mesh
from longshard.integrations.transformers import RoutingBiasCallback
from longshard.train import load_pretrained, shard_microbatches, update_routing_bias
from tests.support.compare import whole
from tests.support.dense_models import quantize
from tests.support.prediction import longer_model, save_with_prediction_layer
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.trainers import (
    assert_same_results,
    launched,
    make_trainer,
    run,
    run_ours,
    run_parent,
    save_model,
)

BASE = {"stage": "base"}


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer", "DPOTrainer"])
@on_ranks(2)
def test_the_routers_loss_counts_over_the_data_ranks(tmp_path, kind):
    folder = save_model(tmp_path, "qwen3_moe", output_router_logits=kind == "Trainer", router_aux_loss_coef=2.0)
    expected = run_parent(kind, folder, per_device_train_batch_size=4)
    assert expected.logs[0]["loss"] > 4
    assert_same_results(run_ours(kind, folder, init_mesh(), BASE), expected, keys=["loss", "aux_loss", "grad_norm"])


@pytest.mark.parametrize(("kind", "weight"), [("SFTTrainer", 3.0), ("DPOTrainer", 0.0)])
@on_ranks(2)
def test_trl_takes_the_models_weight_of_the_routers_loss(tmp_path, kind, weight):
    folder, mesh = save_model(tmp_path, "qwen3_moe", router_aux_loss_coef=2.0), init_mesh(cp=2)
    load = BASE | {"router_loss_weight": weight}
    assert_same_results(run_ours(kind, folder, mesh, load), run_parent(kind, folder, router_aux_loss_coef=weight))
    with pytest.raises(UserError, match="Leave one of them out"):
        run_ours(kind, folder, mesh, load, router_aux_loss_coef=1.0)


@on_ranks(2)
def test_the_callback_moves_the_bias_as_a_loop_would(tmp_path):
    folder, mesh, seen = save_model(tmp_path), init_mesh(cp=2), []
    with launched():
        model = load_pretrained(folder, mesh)
        trainer = make_trainer(
            "Trainer", model, tmp_path / "out", given={"callbacks": [RoutingBiasCallback(0.1)]}, max_steps=1
        )
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: seen.append(collate(rows)) or seen[-1]
        trainer.train()
    loop = load_pretrained(folder, mesh)
    before = loop.model.layers[1].mlp.gate.e_score_correction_bias.clone()
    update_routing_bias(loop, sum(loop(**micro).expert_load for micro in shard_microbatches(seen[:2], mesh)), 0.1)
    torch.testing.assert_close(dict(model.named_buffers()), dict(loop.named_buffers()), rtol=0, atol=0)
    assert not torch.equal(model.model.layers[1].mlp.gate.e_score_correction_bias, before)


@on_ranks(1)
def test_the_callback_refuses_what_cannot_keep_a_bias(tmp_path):
    cases = [("qwen3_moe", BASE, "has no routing bias"), ("glm_moe_dsa", {"lora": LoraConfig(r=2)}, "cannot hold")]
    for model_type, options, message in cases:
        with pytest.raises(UserError, match=message):
            run_ours(
                "Trainer",
                save_model(tmp_path / model_type, model_type),
                init_mesh(),
                options,
                given={"callbacks": [RoutingBiasCallback()]},
            )


@on_ranks(2)
def test_all_linear_on_a_base_that_stays_quantized(tmp_path):
    folder, mesh, results = save_model(tmp_path), init_mesh(cp=2), []
    on_first_rank(quantize, folder, ("q_b_proj", "experts"))
    for keep in (True, False):
        with launched():
            model = load_pretrained(folder, mesh, ep=2, trainable=False, keep_quantized=keep)
            given = {"peft_config": LoraConfig(r=2, target_modules="all-linear")}
            results.append(run(trainer := make_trainer("SFTTrainer", model, tmp_path / "out", given=given)))
            trainer.save_model()
        assert any(weight.dtype == torch.uint8 for weight in trainer.model.parameters()) is keep
    assert results[0].gradients["model.layers.1.mlp.experts.lora_B.default.weight"].any()
    assert_same_results(*results)


@on_ranks(2)
def test_the_prediction_layer_trains_and_is_logged(tmp_path):
    on_first_rank(save_with_prediction_layer, longer_model("deepseek_v32"), tmp_path / "in")
    with launched():
        model = load_pretrained(tmp_path / "in", init_mesh(), prediction_loss_weight=0.5)
        before = whole(model.prediction.eh_proj.weight).clone()
        logs = run(make_trainer("SFTTrainer", model, tmp_path / "out", eval_strategy="steps", eval_steps=2)).logs
    assert logs[0]["prediction_loss"] > 3
    assert logs[2]["eval_prediction_loss"] > 3
    assert not torch.equal(whole(model.prediction.eh_proj.weight), before)


@on_ranks(1)
def test_a_prediction_layer_that_would_not_train_or_would_learn_bad_answers_is_refused(tmp_path):
    save_with_prediction_layer(longer_model("deepseek_v32"), tmp_path / "in")
    for kind, settings, message in (
        ("Trainer", {"label_smoothing_factor": 0.1}, "only in a call with labels"),
        ("DPOTrainer", {}, "rejected answers"),
    ):
        with pytest.raises(UserError, match=message):
            run_ours(kind, tmp_path / "in", init_mesh(), {"prediction_loss_weight": 0.5}, **settings)
