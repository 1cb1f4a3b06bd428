"""DPO's losses, and the ways to get a reference model."""

from functools import partial

import datasets
import pytest
import transformers

from longshard.dtensor import init_mesh
from longshard.integrations.transformers import StageCallback
from longshard.train import load_pretrained
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.trainers import (
    PARENTS,
    assert_same_results,
    launched,
    make_trainer,
    on_one_process,
    rows_for,
    run,
    run_ours,
    run_parent,
    save_model,
)

LOSSES = ["sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired"]
LOSSES += ["apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"]
VARIANTS = [{"use_weighting": True}, {"ld_alpha": 0.5}, {"f_divergence_type": "js_divergence"}]
SMALL = {"num_hidden_layers": 2, "indexer_types": ["full", "full"]}


@pytest.mark.slow
@on_ranks(4)
def test_every_loss_with_context_data_and_expert_parallelism(tmp_path):
    folders = [save_model(tmp_path / name, initializer_range=size, **SMALL) for name, size in (("a", 0.2), ("b", 0.19))]
    cases = [*({"loss_type": loss} for loss in LOSSES), *VARIANTS]

    def one_step_each(load, **settings):
        model, reference = map(load, folders)
        settings |= {"max_steps": 1, "learning_rate": 0.0, "label_smoothing": 0.1, "activation_checkpointing": False}
        given = {"ref_model": reference, "eval_dataset": None}
        return [run(make_trainer("DPOTrainer", model, tmp_path, given=given, **settings, **case)) for case in cases]

    expected = on_one_process(lambda: one_step_each(transformers.AutoModelForCausalLM.from_pretrained, classes=PARENTS))
    with launched():
        load = partial(load_pretrained, mesh=init_mesh(cp=2), stage="frozen", ep=2)
        found = one_step_each(load, gradient_accumulation_steps=1)
    keys = ["loss", "grad_norm", "rewards/chosen", "rewards/margins", "rewards/accuracies", "logps/rejected"]
    for case, ours, theirs in zip(cases, found, expected, strict=True):
        print(case)
        assert theirs.logs[0]["grad_norm"] > 0
        assert_same_results(ours, theirs, keys=keys)


@on_ranks(2)
def test_a_reference_model_of_its_own(tmp_path):
    folder, other, mesh = save_model(tmp_path), save_model(tmp_path / "other", initializer_range=0.1), init_mesh(cp=2)
    given = {"ref_model": transformers.AutoModelForCausalLM.from_pretrained(other)}
    expected = run_parent("DPOTrainer", folder, given=given)
    assert abs(expected.logs[0]["rewards/chosen"]) > 0.01
    assert_same_results(
        run_ours("DPOTrainer", folder, mesh, given={"ref_model": load_pretrained(other, mesh)}), expected
    )


@pytest.mark.parametrize("cp", [1, 2])
@on_ranks(2)
def test_log_probs_computed_ahead_for_data_in_memory(tmp_path, cp):
    folder, settings = save_model(tmp_path), {"precompute_ref_log_probs": True}
    expected = run_parent("DPOTrainer", folder, per_device_train_batch_size=4 // cp, **settings)
    found = run_ours("DPOTrainer", folder, init_mesh(cp=cp), **settings)
    for logs in (found.logs, expected.logs):
        del logs[0]["rewards/accuracies"]  # it counts the signs of rewards that are zero but for rounding
    assert_same_results(found, expected)


@on_ranks(2)
def test_cached_log_probs_are_not_used_for_other_weights(tmp_path):
    on_first_rank(datasets.Dataset.from_list(rows_for("DPOTrainer")).save_to_disk, tmp_path / "pairs")
    for folder in (save_model(tmp_path), save_model(tmp_path / "other", initializer_range=0.1)):
        given = {"train_dataset": datasets.load_from_disk(tmp_path / "pairs")}
        found = run_ours("DPOTrainer", folder, init_mesh(cp=2), given=given, precompute_ref_log_probs=True, max_steps=1)
        assert found.logs[0]["rewards/chosen"] == pytest.approx(0, abs=1e-5)


@on_ranks(2)
def test_a_reference_that_follows_the_model(tmp_path):
    folder, settings = save_model(tmp_path), {"sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 3}
    found = run_ours("DPOTrainer", folder, init_mesh(cp=2), **settings)
    assert_same_results(found, run_parent("DPOTrainer", folder, **settings))


@pytest.mark.parametrize(
    ("stage", "settings", "named"),
    [("dense", {}, "stage dense"), ("base", {"precompute_ref_log_probs": True}, "precompute_ref_log_probs")],
)
@on_ranks(1)
def test_a_stage_in_which_the_reference_would_be_wrong_is_refused(tmp_path, stage, settings, named):
    given = {"callbacks": [StageCallback({50: stage})]}
    with pytest.raises(ValueError, match=named):
        run_ours("DPOTrainer", save_model(tmp_path), init_mesh(), given=given, **settings)
