"""A trainer's checkpoint that a released version wrote must resume in every later one. The archives never change."""

import json
import tarfile
from pathlib import Path

import peft
import pytest
import torch

from longshard.dtensor import init_mesh
from longshard.train import load_pretrained
from tests.support import on_policy
from tests.support.ranks import on_ranks
from tests.support.trainers import launched, make_trainer, run

CASES = {
    "fp32": {},
    "bf16": {"dtype": torch.bfloat16},
    "lora": {"lora": peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"])},
}


def trainer_of(folder, case):
    model = load_pretrained(folder / "model", init_mesh(cp=2), stage="base", **CASES[case])
    settings = {
        "optim": "adamw_torch",
        "learning_rate": 1e-2,
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
    }
    return make_trainer("SFTTrainer", model, folder / case, **settings)


@on_ranks(2)
def resume(folder, case):
    with launched():
        logs = run(trainer_of(folder, case), resume_from_checkpoint=True).logs
    expected = json.loads((folder / case / "losses.json").read_text())
    # That release rounded its updates to bf16, and this one does not. So only the first step after it is the same.
    steps = 3 if case == "bf16" else 4
    assert [log["loss"] for log in logs[:steps]] == pytest.approx(expected[:steps], rel=1e-3)
    assert logs[3]["loss"] == pytest.approx(expected[3], rel=1e-2)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("stored/*.tar.xz")), ids=lambda path: path.name)
def test_a_stored_checkpoint_resumes_with_the_losses_that_its_run_had(archive, case, tmp_path):
    """Each case has the checkpoint of step 2 of 4, and the losses of all four steps."""
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    resume(folder=tmp_path, case=case)


def grpo_trainer_of(folder):
    model = load_pretrained(folder / "model", init_mesh(cp=2), stage="sparse")
    return on_policy.make_trainer("GRPO", model, folder / "grpo", num_iterations=2, save_strategy="steps", save_steps=1)


@on_ranks(2)
def resume_grpo(folder):
    with launched():
        logs = run(grpo_trainer_of(folder), resume_from_checkpoint=True).logs
    assert "reward" not in logs[1]  # it has not generated again
    assert logs[1]["grad_norm"] == pytest.approx(json.loads((folder / "grpo/grad_norm.json").read_text()), rel=1e-3)


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("stored/rollouts/*.tar.xz")), ids=lambda path: path.name
)
def test_stored_answers_and_their_choices_train_the_next_step(archive, tmp_path):
    """It has the checkpoint after the first of two steps on one batch of answers."""
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    resume_grpo(folder=tmp_path)
