"""A trainer's checkpoints and exports."""

import json
import os
import signal

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.multiprocessing import ProcessExitedException
from transformers.trainer_utils import get_last_checkpoint

from longshard.dtensor import init_mesh
from longshard.integrations.transformers import StageCallback
from longshard.train import load_pretrained
from tests.support.compare import assert_near, whole
from tests.support.hf_models import stored_weights
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.trainers import launched, make_trainer, run, save_model

SAVING = {
    "optim": "adamw_torch_fused",
    "learning_rate": 1e-3,
    "max_steps": 7,
    "save_strategy": "steps",
    "save_steps": 3,
}


def staged_trainer(kind, tmp_path, output, mesh, load=None, **settings):
    model = load_pretrained(tmp_path / "model", mesh, **load or {})
    first = "dense" if kind == "Trainer" else "frozen"
    given = {"callbacks": [StageCallback({0: first, 4: "sparse"}, {first: 1e-2})]}
    return make_trainer(kind, model, tmp_path / output, given=given, **SAVING | settings)


def weights_of(trainer):
    return {name: whole(p).clone() for name, p in trainer.model.named_parameters()}


def assert_equal_weights(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


@on_ranks(2)
def train_with_dropout(tmp_path, output, killed=False):
    """Resume as scripts do, from the last folder. With `killed`, the ranks die in the middle of their second save."""
    if not (tmp_path / "model").exists():
        dist.barrier()
        save_model(tmp_path)
    transformers.set_seed(0)  # for the adapter's first weights
    adapter = peft.LoraConfig(r=4, lora_dropout=0.3, target_modules=["q_b_proj", "o_proj"])
    with launched():
        trainer = staged_trainer("SFTTrainer", tmp_path, output, init_mesh(cp=2), {"lora": adapter}, save_total_limit=1)
        if killed:
            save = trainer._save_rng_state
            trainer._save_rng_state = lambda to: save(to) if to.endswith("-3") else os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
        trainer.train(resume_from_checkpoint=get_last_checkpoint(tmp_path / output))
        trainer.save_model()


@pytest.mark.slow
def test_a_run_that_is_killed_inside_a_save_resumes_bit_for_bit(tmp_path):
    train_with_dropout(tmp_path=tmp_path, output="whole")
    with pytest.raises(ProcessExitedException):
        train_with_dropout(tmp_path=tmp_path, output="killed", killed=True)
    assert [path.name for path in (tmp_path / "killed").glob("checkpoint-*")] == ["checkpoint-3"]
    train_with_dropout(tmp_path=tmp_path, output="killed")
    assert_equal_weights(stored_weights(tmp_path / "killed"), stored_weights(tmp_path / "whole"))
    assert [path.name for path in (tmp_path / "killed").iterdir() if path.is_dir()] == ["checkpoint-7"]


@pytest.mark.parametrize(
    ("kind", "cp", "settings"),
    [
        ("Trainer", 1, {"bf16": True, "train_sampling_strategy": "group_by_length", "gradient_accumulation_steps": 1}),
        ("DPOTrainer", 2, {"sync_ref_model": True, "ref_model_sync_steps": 2}),
    ],
)
@on_ranks(2)
def test_a_run_resumes_bit_for_bit_through_a_change_of_stage(tmp_path, kind, cp, settings):
    save_model(tmp_path)
    mesh = init_mesh(cp=cp)
    with launched():
        expected = run(first := staged_trainer(kind, tmp_path, "first", mesh, **settings))
        for step in (3, 6):
            second = staged_trainer(kind, tmp_path, "second", mesh, **settings)
            found = run(second, resume_from_checkpoint=str(tmp_path / f"first/checkpoint-{step}"))
            assert_equal_weights(weights_of(second), weights_of(first))
            assert [log["loss"] for log in found.logs[:-1]] == [log["loss"] for log in expected.logs[:-1]]


@on_ranks(2)
def test_a_run_resumes_on_another_mesh(tmp_path):
    save_model(tmp_path)
    with launched():
        expected = run(staged_trainer("Trainer", tmp_path, "first", init_mesh(cp=2), {"ep": 2}))
        second = staged_trainer("Trainer", tmp_path, "second", init_mesh(), gradient_accumulation_steps=1)
        found = run(second, resume_from_checkpoint=str(tmp_path / "first/checkpoint-6"))
    for name, gradient in expected.gradients.items():
        assert_near(found.gradients[name], gradient, name=name)


@on_ranks(2)
def test_a_checkpoint_loads_in_transformers_and_stops_at_the_end_of_a_turn(tmp_path):
    model = load_pretrained(save_model(tmp_path), init_mesh(cp=2))
    model.generation_config.repetition_penalty = 1.2
    with launched():
        (trainer := make_trainer("SFTTrainer", model, tmp_path / "out", save_strategy="steps")).train()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/checkpoint-2")
    assert_equal_weights(dict(loaded.named_parameters()), weights_of(trainer))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out/checkpoint-2")
    assert tokenizer.convert_tokens_to_ids("<end>") in loaded.generation_config.eos_token_id
    assert (loaded.generation_config.repetition_penalty, loaded.config.use_cache) == (1.2, True)


@pytest.mark.parametrize("adapter", [None, peft.LoraConfig(r=4)], ids=["whole", "lora"])
@on_ranks(2)
def test_the_best_model_is_kept_and_loaded_at_the_end(tmp_path, adapter):
    model = load_pretrained(save_model(tmp_path), init_mesh(cp=2), stage="frozen", lora=adapter)
    settings = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "max_steps": 3}
    # The loss falls, so the first checkpoint is the best one here.
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    with launched():
        logs = run(trainer := make_trainer("Trainer", model, tmp_path / "out", save_total_limit=2, **settings)).logs
        losses = [log["eval_loss"] for log in logs if "eval_loss" in log]
        assert trainer.evaluate()["eval_loss"] == losses[0] > losses[-1]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["checkpoint-1", "checkpoint-3"]
    state = json.loads((tmp_path / "out/checkpoint-3/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(tmp_path / "out/checkpoint-1")


@on_ranks(2)
def test_saving_goes_on_after_rotation_has_deleted_the_loaded_model(tmp_path):
    folder = save_model(tmp_path)
    on_first_rank(folder.rename, tmp_path / "checkpoint-0")
    model = load_pretrained(tmp_path / "checkpoint-0", init_mesh(cp=2))
    with launched():
        make_trainer("Trainer", model, tmp_path, save_strategy="steps", save_steps=1, save_total_limit=1).train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


@on_ranks(2)
def test_a_checkpoint_without_the_optimizer_is_not_resumed(tmp_path):
    model = load_pretrained(save_model(tmp_path), init_mesh(cp=2))
    with launched():
        trainer = make_trainer("Trainer", model, tmp_path / "out", save_strategy="steps", save_only_model=True)
        trainer.train()
        with pytest.raises(ValueError, match="save_only_model"):
            trainer.train(resume_from_checkpoint=True)


@on_ranks(2)
def test_the_models_own_save_pretrained_exports_its_adapter(tmp_path):
    model = load_pretrained(save_model(tmp_path), init_mesh(cp=2), lora=peft.LoraConfig(r=4))
    with launched():
        (trainer := make_trainer("SFTTrainer", model, tmp_path)).train()
    trainer.model.save_pretrained(tmp_path / "adapter")
    assert all(weight.any() for weight in stored_weights(tmp_path / "adapter").values())


@on_ranks(2)
def test_a_damaged_checkpoint_is_not_resumed(tmp_path):
    model = load_pretrained(save_model(tmp_path), init_mesh(cp=2))
    with launched():
        (trainer := make_trainer("Trainer", model, tmp_path / "out", save_strategy="steps")).train()
        on_first_rank(os.truncate, next((tmp_path / "out").rglob("*.distcp")), 100)
        with pytest.raises(ValueError, match=r"checkpoint-2 cannot be resumed.*damaged"):
            trainer.train(resume_from_checkpoint=True)
