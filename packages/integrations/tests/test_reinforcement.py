"""GRPO and RLOO on a mesh, against TRL's own trainers in one process."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig
from torch.multiprocessing import ProcessExitedException

from longshard.dtensor import UserError, init_mesh
from longshard.integrations.transformers import RoutingBiasCallback, StageCallback
from longshard.train import load_pretrained
from longshard.train.internal import BF16
from tests.support.hf_models import MINIMAX, stored_weights
from tests.support.on_policy import (
    make_trainer,
    results_of,
    rollout,
    run_ours,
    run_parent,
    save_converted,
)
from tests.support.ranks import on_ranks
from tests.support.trainers import assert_same_results, launched, run, save_model

GIVEN = {"rollout_func": rollout}
ITERATIONS = {"num_iterations": 2, "gradient_accumulation_steps": 2, "max_steps": 4, "learning_rate": 0.1}


@on_ranks(2)
def test_each_loss_type_with_a_reference_accumulation_and_several_iterations(tmp_path):
    folder, mesh = save_model(tmp_path), init_mesh(cp=2)
    for loss_type in ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"):
        settings = ITERATIONS | {"loss_type": loss_type, "beta": 0.1, "temperature": 0.7, "max_steps": 2}
        expected = run_parent("GRPO", folder, given=GIVEN, **settings)
        assert expected.logs[1]["kl"] > 1e-4
        assert_same_results(run_ours("GRPO", folder, mesh, {"ep": 2}, given=GIVEN, **settings), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"entropy_coef": 0.05, "top_entropy_quantile": 0.5, "scale_rewards": "batch"},
        {"use_adaptive_entropy": True, "entropy_coef": 0.05, "entropy_target": 9.0, "entropy_coef_delta": 0.1},
        {"generation_batch_size": 16, "importance_sampling_level": "sequence", "loss_type": "grpo"},
        {"steps_per_generation": 4, "router_aux_loss_coef": 0.5, "eval_strategy": "steps", "eval_steps": 1},
        {"beta": 0.2, "sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 3, "log_completions": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
@on_ranks(2)
def test_a_setting(tmp_path, settings):
    folder = save_model(tmp_path)
    found = run_ours(
        "GRPO", folder, init_mesh(cp=2), {"stage": "sparse", "indexer_loss_weight": 0}, given=GIVEN, **settings
    )
    assert_same_results(found, run_parent("GRPO", folder, given=GIVEN, **settings))


@pytest.mark.parametrize(("ranks", "cp"), [(2, 1), (4, 2)])
@on_ranks()
def test_data_ranks_with_unlike_prompts(tmp_path, ranks, cp):
    folder, settings = (
        save_model(tmp_path),
        {"beta": 0.1, "scale_rewards": "batch", "num_iterations": 2, "max_steps": 3},
    )
    expected = run_parent("GRPO", folder, given=GIVEN, per_device_train_batch_size=8, **settings)
    assert_same_results(run_ours("GRPO", folder, init_mesh(cp=cp), {"ep": 2}, given=GIVEN, **settings), expected)


@pytest.mark.parametrize(
    ("kind", "model_type", "settings"),
    [
        ("GRPO", "glm_moe_dsa", {"temperature": 0.8, "mask_truncated_completions": True}),
        ("GRPO", "converted", {"beta": 0.1, "gradient_accumulation_steps": 2}),
        ("GRPO", "deepseek_v4", {"top_k": 20}),
        # RLOO puts the KL into the reward, so rounding would decide whether two equal answers count as equal.
        (
            "RLOO",
            "deepseek_v32",
            {"beta": 0.1, "gradient_accumulation_steps": 2, "generation_kwargs": {"min_new_tokens": 3}},
        ),
        ("RLOO", "converted", ITERATIONS),
    ],
)
@on_ranks(2)
def test_a_whole_copy_samples_what_the_model_does_in_one_process(tmp_path, kind, model_type, settings):
    folder = save_converted(tmp_path) if model_type == "converted" else save_model(tmp_path, model_type)
    expected = run_parent(kind, folder, **settings)
    assert expected.logs[0].get("kl", 0) == pytest.approx(0, abs=1e-6)
    given = {"replay": "num_iterations" not in settings}  # later iterations would make other choices by themselves
    assert_same_results(run_ours(kind, folder, init_mesh(cp=2), given=given, **settings), expected)


@on_ranks(2)
def test_the_models_weight_of_the_routers_loss(tmp_path):
    folder = save_model(tmp_path)
    found = run_ours("GRPO", folder, init_mesh(cp=2), {"router_loss_weight": 3.0}, given=GIVEN)
    assert_same_results(found, run_parent("GRPO", folder, given=GIVEN, router_aux_loss_coef=3.0))
    assert found.logs[0]["aux_loss"] > 1


@on_ranks(2)
def test_lora_with_a_reference(tmp_path):
    folder, settings = save_model(tmp_path), {"beta": 0.1, "max_steps": 3, "learning_rate": 0.5}
    given = {"peft_config": LoraConfig(r=2, target_modules=["q_b_proj", "o_proj"])}
    expected = run_parent("GRPO", folder, given=given, **settings)
    assert expected.logs[2]["kl"] > 1e-5
    assert_same_results(run_ours("GRPO", folder, init_mesh(cp=2), given=given, **settings), expected)


@on_ranks(2)
def test_only_the_first_rank_of_a_group_rolls_out_and_all_get_its_logs_and_errors(tmp_path):
    folder, mesh, calls = save_model(tmp_path), init_mesh(cp=2), []

    def noisy(completions, log_metric, **_):
        calls.append(len(completions))
        log_metric("judged", len(calls))
        if len(calls) == 3:
            raise KeyError("the sandbox is gone")
        return list(os.urandom(len(completions)))

    with launched():
        trainer = make_trainer("GRPO", load_pretrained(folder, mesh), tmp_path / "out", given={"reward_funcs": noisy})
        logs = [None, None]
        dist.all_gather_object(logs, results_of(trainer).logs)
        assert logs[0] == logs[1]
        assert [log["judged"] for log in logs[0][:2]] == [1, 2]
        assert trainer.state.log_history[0]["indexer_loss"] > 0
        assert calls == ([4, 4] if dist.get_rank() == 0 else [])
        with pytest.raises((KeyError, RuntimeError), match="the sandbox is gone"):
            trainer.train()


@on_ranks(2)
def test_the_indexers_train_in_stage_sparse_and_the_reference_keeps_the_first_routing_bias(tmp_path):
    with launched():
        model, given = load_pretrained(save_model(tmp_path), init_mesh(cp=2)), {"callbacks": [RoutingBiasCallback(0.5)]}
        trainer = make_trainer("GRPO", model, tmp_path / "out", given=given, beta=0.1)
        batch = {"input_ids": (ids := torch.arange(2, 30)[None]), "labels": ids}
        before = trainer.ref_model(**batch).log_probs
        gradients = run(trainer).gradients
    assert gradients["model.layers.0.self_attn.indexer.wq_b.weight"].any()
    assert torch.equal(trainer.ref_model(**batch).log_probs, before)


@pytest.mark.parametrize(
    ("model_type", "load", "bf16"),
    [("deepseek_v32", {"mp_policy": BF16}, False), (MINIMAX, {}, True), ("converted", {}, True)],
)
@on_ranks(2)
def test_in_bf16_training_makes_the_choices_of_generation(tmp_path, model_type, load, bf16):
    folder = save_converted(tmp_path, "qwen3_moe") if model_type == "converted" else save_model(tmp_path, model_type)
    seen = []
    with launched():
        model = load_pretrained(folder, init_mesh(cp=2), **load)
        model.register_forward_pre_hook(
            lambda _model, _args, kwargs: seen.append(kwargs["shard"].choices), with_kwargs=True
        )
        logs = results_of(make_trainer("GRPO", model, tmp_path / "out", bf16=bf16, beta=0.1, **ITERATIONS)).logs
    assert logs[0]["clip_ratio/region_mean"] == 0
    # The old policy and the reference score two micro-batches each, and two steps train on both.
    assert [bool(choices) for choices in seen] == [True, True, False, False, True, True, True, True] * 2
    for name in ("selected_keys", "routed_experts"):
        assert (seen[4][name].flatten(1) >= 0).any(1).float().mean() > 0.2


class _Kill(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 4:
            os.kill(os.getpid(), signal.SIGKILL)


@on_ranks(2)
def train_and_save(tmp_path, output, kind, cp, killed=False):
    folder, settings = (
        save_model(tmp_path),
        {"save_strategy": "steps", "save_steps": 3, "max_steps": 7, "optim": "adamw_torch"},
    )
    settings |= {
        "steps_per_generation": 2,
        "num_iterations": 2,
        "beta": 0.1,
        "sync_ref_model": True,
        "ref_model_sync_steps": 2,
    }
    if kind == "GRPO":
        settings |= {"use_adaptive_entropy": True, "entropy_coef": 0.05, "entropy_target": 9.0}
    with launched():
        model, given = load_pretrained(folder, init_mesh(cp=cp)), {"callbacks": [_Kill()] if killed else []}
        trainer = make_trainer(kind, model, tmp_path / output, given=given, **settings)
        trainer.train(resume_from_checkpoint=(tmp_path / output / "checkpoint-3").exists())
        trainer.save_model()


@pytest.mark.parametrize(("kind", "cp"), [("GRPO", 2), ("RLOO", 1)])
def test_a_run_that_is_killed_between_two_uses_of_its_answers_resumes_bit_for_bit(tmp_path, kind, cp):
    train_and_save(tmp_path=tmp_path, output="whole", kind=kind, cp=cp)
    with pytest.raises(ProcessExitedException):
        train_and_save(tmp_path=tmp_path, output="killed", kind=kind, cp=cp, killed=True)
    train_and_save(tmp_path=tmp_path, output="killed", kind=kind, cp=cp)
    torch.testing.assert_close(stored_weights(tmp_path / "killed"), stored_weights(tmp_path / "whole"), rtol=0, atol=0)


@on_ranks(2)
def test_what_cannot_work_is_refused(tmp_path):
    folder, mesh = save_converted(tmp_path), init_mesh(cp=2)
    for load, settings, message in [
        ({}, {"use_vllm": True, "vllm_mode": "colocate"}, "would run a converted model dense"),
        ({}, {"use_vllm": True, "vllm_mode": "server"}, "would not run sparsely in vLLM"),
        ({}, {"use_transformers_continuous_batching": True}, "without the indexers"),
        ({}, {"cast_lm_head_to_fp32": True}, "cast_lm_head_to_fp32"),
        ({"stage": "base"}, {}, "generates sparsely"),
        ({"stage": "dense"}, {"given": GIVEN}, "Warm the indexers up first"),
        ({}, {"given": {"callbacks": [StageCallback({0: "sparse", 9: "dense"})]}}, "Warm the indexers up first"),
        ({"lora": LoraConfig(r=2)}, {"beta": 0.1, "sync_ref_model": True}, "sync_ref_model with LoRA"),
        ({}, {"cache_implementation": "static"}, "pass replay=False"),
        ({}, {"given": {"reward_funcs": load_pretrained(folder, mesh, score_outputs=1)}}, "must not be parallelized"),
        ({}, {"num_generations": 8}, "A generation batch has 4 rows"),
    ]:
        with pytest.raises(UserError, match=message):
            run_ours("GRPO", folder, mesh, load, **settings)
