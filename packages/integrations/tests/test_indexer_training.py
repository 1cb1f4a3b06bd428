"""The indexer loss in a trainer, and the callback that changes the stage."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers

from longshard.dtensor import init_mesh
from longshard.integrations.transformers import StageCallback
from longshard.models import convert
from longshard.train import load_pretrained, parallelize, shard_microbatches
from tests.support.compare import assert_near, whole
from tests.support.hf_models import tiny_model
from tests.support.hybrid_models import GLM, save_release
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.trainers import launched, make_trainer, rows_for, run, run_ours, save_model, tokenizer


def own_loop(folder, mesh, stage, rows):
    """One step of the manual's loop on these rows, two to a micro-batch."""
    model = load_pretrained(folder, mesh, stage=stage, indexer_loss_weight=0.5)
    collate, groups = transformers.DataCollatorForSeq2Seq(tokenizer()), mesh.size() // mesh["cp"].size()
    rows = [{name: row[name] for name in ("input_ids", "labels")} for row in rows]
    batches = [collate(rows[first : first + 2]) for first in range(0, len(rows), 2)]
    losses = torch.zeros(2)
    for micro in shard_microbatches(batches[dist.get_rank() // mesh["cp"].size() :: groups], mesh):
        (out := model(**micro)).loss.backward()
        losses += torch.stack([out.lm_loss, out.indexer_loss]).detach()
    return losses.tolist(), {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(("stage", "cp"), [("sparse", 1), ("sparse", 2), ("dense", 1)])
@on_ranks(2)
def test_a_step_equals_that_of_the_manuals_loop(tmp_path, stage, cp):
    folder, mesh = save_model(tmp_path), init_mesh(cp=cp)
    settings = {"max_steps": 1, "max_grad_norm": 0, "gradient_accumulation_steps": 4 * cp}
    found = run_ours("Trainer", folder, mesh, {"stage": stage, "indexer_loss_weight": 0.5}, **settings)
    losses, gradients = own_loop(folder, mesh, stage, rows_for("Trainer"))
    assert [found.logs[0]["loss"], found.logs[0]["indexer_loss"]] == pytest.approx(losses, rel=1e-5)
    assert found.gradients.keys() == gradients.keys()
    for name, gradient in gradients.items():
        assert_near(found.gradients[name], gradient, name=name)


@pytest.mark.parametrize("model_type", ["qwen4_exp_text", GLM])
@on_ranks(2)
def test_a_hybrid_trains_in_its_multimodal_folder_as_in_the_manuals_loop(tmp_path, model_type):
    folder, mesh = tmp_path / "release", init_mesh(cp=2)
    on_first_rank(save_release, folder, model_type)
    on_first_rank(tokenizer().save_pretrained, folder)
    settings = {"max_steps": 1, "max_grad_norm": 0, "gradient_accumulation_steps": 8}
    found = run_ours("Trainer", folder, mesh, {"stage": "sparse", "indexer_loss_weight": 0.5}, **settings)
    torch.testing.assert_close(found.gradients, own_loop(folder, mesh, "sparse", rows_for("Trainer"))[1])


@on_ranks(2)
def test_a_model_with_blocks_trains_as_in_the_manuals_loop(tmp_path):
    folder, mesh = tmp_path / "blocks", init_mesh(cp=2)
    on_first_rank(partial(convert, topk=4, block_size=2), save_model(tmp_path, "llama"), folder)
    settings = {"max_steps": 1, "max_grad_norm": 0, "gradient_accumulation_steps": 8}
    found = run_ours("Trainer", folder, mesh, {"stage": "sparse", "indexer_loss_weight": 0.5}, **settings)
    torch.testing.assert_close(found.gradients, own_loop(folder, mesh, "sparse", rows_for("Trainer"))[1])


@on_ranks(2)
def test_the_held_out_indexer_loss_is_a_mean_over_tokens(tmp_path):
    folder, mesh = save_model(tmp_path), init_mesh()
    with launched():
        metrics = make_trainer("Trainer", load_pretrained(folder, mesh), tmp_path).evaluate()
    (_, expected), _ = own_loop(folder, mesh, "sparse", rows_for("Trainer", 8))
    assert metrics["eval_indexer_loss"] == pytest.approx(expected, rel=1e-5)


@on_ranks(2)
def test_dpo_trains_the_indexers_on_the_models_own_pass_only(tmp_path):
    folder, mesh = save_model(tmp_path), init_mesh(cp=2)
    load, settings = {"stage": "sparse"}, {"max_steps": 1, "max_grad_norm": 0}
    with_reference = run_ours("DPOTrainer", folder, mesh, load, **settings)
    without = run_ours("DPOTrainer", folder, mesh, load, precompute_ref_log_probs=True, **settings)
    assert with_reference.logs[0]["indexer_loss"] == pytest.approx(without.logs[0]["indexer_loss"])
    assert any("indexer" in name for name in without.gradients)
    for name, gradient in without.gradients.items():
        assert_near(with_reference.gradients[name], gradient, name=name)


class WhatMoves(transformers.TrainerCallback):
    """Notes for each step whether the indexers have changed, and whether the rest of the model has."""

    def __init__(self):
        self.moved = []

    def on_pre_optimizer_step(self, args, state, control, model=None, **_):
        self.before = {name: whole(p).clone() for name, p in model.named_parameters()}

    def on_optimizer_step(self, args, state, control, model=None, **_):
        changed = [name for name, p in model.named_parameters() if not torch.equal(whole(p), self.before[name])]
        self.moved.append({"indexers" if "indexer" in name else "model" for name in changed})


@on_ranks(2)
def test_the_callback_changes_what_trains_and_at_which_rate(tmp_path):
    callbacks = [StageCallback({1: "dense", 2: "sparse", 3: "frozen"}, {"dense": 0.5}), watcher := WhatMoves()]
    with launched():
        model = load_pretrained(save_model(tmp_path), init_mesh(cp=2), stage="base")
        trainer = make_trainer("SFTTrainer", model, tmp_path, given={"callbacks": callbacks}, max_steps=4)
        logs = run(trainer).logs[:-1]
    assert watcher.moved == [{"model"}, {"indexers"}, {"indexers", "model"}, {"model"}]
    assert [log["learning_rate"] for log in logs] == pytest.approx([0.02, 0.5 * 0.75, 0.02 * 0.5, 0.02 * 0.25])
    assert ["indexer_loss" in log for log in logs] == [False, True, True, False]


@on_ranks(1)
def test_a_stage_that_the_model_cannot_enter_fails_before_the_first_step(tmp_path):
    model = load_pretrained(save_model(tmp_path, "llama"), init_mesh(), stage="base")
    trainer = make_trainer("Trainer", model, tmp_path, given={"callbacks": [StageCallback({1: "sparse"})]})
    with pytest.raises(ValueError, match="convert"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("arguments", [({"dense": 10},), ({0: "warm"},), ({0: "dense"}, {"dense": 0})])
def test_the_callback_refuses_bad_arguments(arguments):
    with pytest.raises(ValueError, match=r"stage|learning_rates"):
        StageCallback(*arguments)


@on_ranks(1)
def test_early_stopping_and_the_best_model_wait_for_the_end_of_the_warm_up(tmp_path):
    callbacks = [transformers.EarlyStoppingCallback(1), StageCallback({0: "dense", 3: "sparse"})]
    settings = {"max_steps": 4, "eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    model = load_pretrained(save_model(tmp_path), init_mesh())
    trainer = make_trainer(
        "Trainer", model, tmp_path, given={"callbacks": callbacks}, load_best_model_at_end=True, **settings
    )
    trainer.train()
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-4")


@on_ranks(2)
def test_added_indexers_are_clipped_and_logged_apart(tmp_path):
    def step(max_grad_norm):
        with launched():
            model = parallelize(tiny_model("llama"), init_mesh(cp=2), stage="sparse")
            found = run(make_trainer("Trainer", model, tmp_path, max_steps=1, max_grad_norm=max_grad_norm))
        parts = ([g.flatten() for name, g in found.gradients.items() if ("indexer" in name) == side] for side in (0, 1))
        return [found.logs[0]["grad_norm"], found.logs[0]["indexer_grad_norm"]], [
            float(torch.cat(p).norm()) for p in parts
        ]

    (logged, norms), (logged_with_clip, clipped) = step(0), step(0.01)
    assert logged == logged_with_clip == pytest.approx(norms, rel=1e-4)
    assert clipped == pytest.approx([0.01, 0.01], rel=1e-3)
