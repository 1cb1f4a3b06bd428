"""Distillation on a mesh, against TRL's own trainer in one process."""

import pytest
import torch
from peft import LoraConfig

from longshard.dtensor import UserError, init_mesh
from longshard.train import load_pretrained
from tests.support.compare import whole
from tests.support.on_policy import make_trainer, prompts, run_ours, run_parent, save_converted
from tests.support.ranks import on_ranks
from tests.support.trainers import assert_same_results, launched, save_model

KIND = "Distillation"


@pytest.mark.parametrize(
    ("settings", "given"),
    [
        ({"beta": 1.0, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}, {}),
        ({"beta": 0.0, "temperature": 0.7}, {"peft_config": LoraConfig(r=2, target_modules=["q_proj", "v_proj"])}),
        ({"beta": 0.4}, {}),
    ],
    ids=["reverse", "forward", "mixture"],
)
@on_ranks(2)
def test_a_converted_model_learns_from_its_dense_source(tmp_path, settings, given):
    folder, given = save_converted(tmp_path), given | {"teacher_model": str(tmp_path / "dense")}
    expected = run_parent(KIND, folder, given=given, **settings)
    assert expected.logs[0]["loss"] > 0.01
    assert_same_results(run_ours(KIND, folder, init_mesh(cp=2), given=given, **settings), expected)


@pytest.mark.parametrize(("ranks", "cp"), [(2, 2), (2, 1), (4, 2)])
@on_ranks()
def test_several_teachers_and_data_ranks_that_lack_some(tmp_path, ranks, cp):
    folder, mesh = save_model(tmp_path), init_mesh(cp=cp)
    names = {kind: str(save_model(tmp_path / kind, kind, hidden_size=36)) for kind in ("llama", "deepseek_v32")}
    data = prompts().add_column("teacher_id", ["llama"] * 3 + ["deepseek_v32"] * 13)
    given = {"teacher_model": names, "train_dataset": data, "eval_dataset": None}
    # Each data rank has a generator of its own, so they sample as one process does only if they are greedy.
    settings = {"top_k": 1, "shuffle_dataset": False}
    expected = run_parent(KIND, folder, given=given, per_device_train_batch_size=4 * ranks // cp, **settings)
    given["teacher_model"] = names | {"llama": load_pretrained(names["llama"], mesh, stage="base", trainable=False)}
    assert_same_results(run_ours(KIND, folder, mesh, {"ep": 2}, given=given, **settings), expected)


@on_ranks(2)
def test_a_native_model_learns_from_its_own_dense_attention_in_bf16_and_resumes_bit_for_bit(tmp_path):
    folder, mesh, weights = save_model(tmp_path), init_mesh(cp=2), []
    settings = {
        "bf16": True,
        "save_strategy": "steps",
        "save_steps": 1,
        "max_steps": 3,
        "gradient_accumulation_steps": 2,
    }
    with launched():
        for output, checkpoint in (("first", None), ("second", str(tmp_path / "first/checkpoint-1"))):
            given = {"teacher_model": load_pretrained(folder, mesh, stage="base", trainable=False)}
            trainer = make_trainer(KIND, load_pretrained(folder, mesh), tmp_path / output, given=given, **settings)
            trainer.train(checkpoint)
            weights.append({name: whole(each) for name, each in trainer.model.named_parameters()})
    assert min(trainer.state.log_history[0][name] for name in ("loss", "indexer_loss")) > 0.01
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@on_ranks(2)
def test_a_teacher_that_cannot_work_is_refused(tmp_path):
    folder, mesh = save_model(tmp_path), init_mesh(cp=2)
    model = load_pretrained(folder, mesh)
    for teacher, settings, message in [
        (None, {}, "needs a teacher_model"),
        (model, {}, "is the model itself"),
        (torch.nn.Linear(1, 1), {}, r"Pass teacher_model=longshard\.train\.load_pretrained"),
        (load_pretrained(folder, init_mesh()), {}, "on another mesh"),
        (str(folder), {"teacher_model_init_kwargs": {"attn_implementation": "eager"}}, "attn_implementation"),
    ]:
        with launched(), pytest.raises(UserError, match=message):
            make_trainer(KIND, model, tmp_path / "out", given={"teacher_model": teacher}, **settings)
