"""On a mesh, each trainer logs and differentiates what its parent does with the Hugging Face model in one process."""

import datasets
import numpy as np
import pytest
import torch
import transformers

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy
from longshard.integrations.transformers import ParallelTrainerMixin
from longshard.train import load_pretrained
from tests.support.compare import relative_error
from tests.support.ranks import on_ranks
from tests.support.trainers import (
    KINDS,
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
    tokenizer,
)

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "include_num_input_tokens_seen": "non_padding"}


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2)
def test_with_context_parallelism(tmp_path, kind):
    # The last training step and the last evaluation batch are not full.
    settings = EVALUATING | {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3, "max_steps": 4}
    settings |= {"gradient_accumulation_steps": 4, "weight_decay": 0.1}
    folder = save_model(tmp_path)
    assert_same_results(run_ours(kind, folder, init_mesh(cp=2), **settings), run_parent(kind, folder, **settings))


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(4)
def test_with_context_data_and_expert_parallelism(tmp_path, kind):
    folder = save_model(tmp_path, "deepseek_v32")
    # A rank's metrics are combined with the others' as those of one batch, except SFTTrainer's held-out loss.
    expected = run_parent(kind, folder, per_device_train_batch_size=4, per_device_eval_batch_size=4, **EVALUATING)
    found = run_ours(kind, folder, init_mesh(cp=2), {"ep": 2}, **EVALUATING)
    if kind == "SFTTrainer":
        by_rank = run_parent(kind, folder, gradient_accumulation_steps=4, **EVALUATING)
        expected.logs[-2]["eval_loss"] = by_rank.logs[-2]["eval_loss"]
    assert_same_results(found, expected)


@on_ranks(2)
def test_with_replicas_and_steps_that_are_not_logged(tmp_path):
    folder = save_model(tmp_path)
    expected = run_parent("Trainer", folder, gradient_accumulation_steps=4, logging_steps=10)
    assert_same_results(run_ours("Trainer", folder, init_mesh(dp_replicate=2), logging_steps=10), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"packing": True, "max_length": 48, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1},
        {"padding_free": True},
        {"loss_type": "dft"},
        {"label_smoothing_factor": 0.1},
    ],
    ids=lambda settings: next(iter(settings)),
)
@on_ranks(2)
def test_sft_with_a_setting(tmp_path, settings):
    folder = save_model(tmp_path)
    found = run_ours("SFTTrainer", folder, init_mesh(cp=2), **settings)
    assert_same_results(found, run_parent("SFTTrainer", folder, **settings))


@pytest.mark.parametrize(
    ("model_type", "stage"), [("qwen3_moe", "base"), ("deepseek_v4", "frozen"), ("glm_moe_dsa", "frozen")]
)
@on_ranks(2)
def test_the_routers_loss_that_trl_adds(tmp_path, model_type, stage):
    folder, settings = save_model(tmp_path, model_type), {"router_aux_loss_coef": 2.0}
    expected = run_parent("SFTTrainer", folder, **settings)
    assert expected.logs[0]["aux_loss"] > 1
    # Offloading makes the layers run in chunks, where a router has no graph in forward.
    for load in ({"ep": 2}, {"offload_activations": True}):
        found = run_ours("SFTTrainer", folder, init_mesh(cp=2), {"stage": stage} | load, **settings)
        assert_same_results(found, expected)


@on_ranks(2)
def test_a_stream_with_unequal_shards(tmp_path):
    folder, settings = save_model(tmp_path), {"max_steps": 3, "gradient_accumulation_steps": 1}
    given = {"train_dataset": datasets.Dataset.from_list(rows_for("Trainer", 12)).to_iterable_dataset(3)}
    expected = run_parent("Trainer", folder, given=given, per_device_train_batch_size=4, **settings)
    assert_same_results(run_ours("Trainer", folder, init_mesh(), given=given, **settings), expected)


@on_ranks(2)
def test_a_label_on_the_first_padding_token_counts(tmp_path):
    rows = [row["input_ids"] for row in rows_for("Trainer")]
    padded = [
        {
            "input_ids": ids + [1] * (30 - len(ids)),
            "attention_mask": [1] * len(ids) + [0] * (30 - len(ids)),
            "labels": [*ids, 1] + [-100] * (29 - len(ids)),
        }
        for ids in rows
    ]
    folder, given = save_model(tmp_path), {"train_dataset": datasets.Dataset.from_list(padded), "data_collator": None}
    found = run_ours("Trainer", folder, init_mesh(cp=2), given=given)
    assert_same_results(found, run_parent("Trainer", folder, given=given))


@pytest.mark.parametrize("side", ["left", "right"])
@on_ranks(2)
def test_other_labels_on_padding_count_nowhere(tmp_path, side):
    rows = [row["input_ids"] for row in rows_for("Trainer")]
    kept = [ids + [0] * (side == "right") for ids in rows]
    padded = tokenizer().pad({"input_ids": rows}, padding="max_length", max_length=30, padding_side=side)
    careless, exact = (
        {"train_dataset": datasets.Dataset.from_dict(columns | {"labels": columns["input_ids"]})}
        for columns in (dict(padded), {"input_ids": kept})
    )
    folder = save_model(tmp_path)
    with pytest.warns(UserWarning, match="Labels on padding"):
        found = run_ours("Trainer", folder, init_mesh(cp=2), given=careless)
    assert_same_results(found, run_parent("Trainer", folder, given=exact))


@on_ranks(2)
def test_metrics_gathered_as_objects_have_each_row_once(tmp_path):
    given = {"compute_metrics": lambda prediction: {"rows": len(prediction.label_ids)}}
    with launched():
        model = load_pretrained(save_model(tmp_path), init_mesh(cp=2))
        assert (
            make_trainer("Trainer", model, tmp_path, given=given, eval_use_gather_object=True).evaluate()["eval_rows"]
            == 8
        )


@on_ranks(4)
def test_predictions_have_each_row_once(tmp_path):
    folder, rows = save_model(tmp_path), datasets.Dataset.from_list(rows_for("Trainer", 7))

    def predict(model, **options):
        given = {"compute_metrics": lambda prediction: {"rows": len(prediction.predictions)}}
        return make_trainer("Trainer", model, tmp_path, given=given, **options).predict(rows)

    expected = on_one_process(
        lambda: predict(transformers.AutoModelForCausalLM.from_pretrained(folder), classes=PARENTS)
    )
    with launched():
        found = predict(load_pretrained(folder, init_mesh(cp=2), stage="frozen"))
    assert found.metrics["test_rows"] == 7
    for row, logits, wanted in zip(rows, found.predictions, expected.predictions, strict=True):
        np.testing.assert_allclose(logits[: len(row["input_ids"])], wanted[: len(row["input_ids"])], atol=1e-4)


@pytest.mark.parametrize(
    "policy", [None, MixedPrecisionPolicy(torch.bfloat16, torch.float32)], ids=["cpu", "accelerator"]
)
@pytest.mark.parametrize("kind", ["SFTTrainer", "DPOTrainer"])
@on_ranks(2)
def test_bf16_is_as_near_to_fp32_as_the_parents(tmp_path, kind, policy):
    folder = save_model(tmp_path, "llama")
    exact = run_parent(kind, folder, max_steps=1, gradient_accumulation_steps=4)
    # Unlike autocast, the policy also keeps the residual stream in bf16, as a model that is loaded in bf16 does.
    theirs = run_parent(
        kind, folder, "bfloat16" if policy else "float32", max_steps=1, gradient_accumulation_steps=4, bf16=True
    )
    ours = run_ours(kind, folder, init_mesh(), {"stage": "base", "mp_policy": policy}, max_steps=1, bf16=True)
    errors = [
        relative_error(*(torch.cat([each.gradients[name].flatten() for name in exact.gradients]) for each in pair))
        for pair in ((ours, exact), (theirs, exact))
    ]
    assert 1e-3 < errors[0] < 2 * errors[1], errors
    assert ours.logs[0]["loss"] == pytest.approx(exact.logs[0]["loss"], rel=1e-2)


@on_ranks(2)
def test_a_subclass_computes_its_own_loss_from_log_probs(tmp_path):
    class Squared(transformers.Trainer):
        loss_is_scaled_for_ga = False

        def log_probs(self, model, inputs):
            logits, targets = model(**inputs).logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:]
            return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return self.log_probs(model, inputs).square().sum(1).mean()

    class ParallelSquared(ParallelTrainerMixin, Squared):
        def log_probs(self, model, inputs):
            return model(**inputs).log_probs

    folder = save_model(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = on_one_process(lambda: run(make_trainer("Trainer", model, tmp_path, classes={"Trainer": Squared})))
    assert_same_results(run_ours("Trainer", folder, init_mesh(cp=2), classes={"Trainer": ParallelSquared}), expected)
