"""LoRA, from `load_pretrained` or from TRL's `peft_config`."""

import peft
import pytest
import torch
import transformers

from longshard.dtensor import init_mesh
from longshard.train import export_pretrained, load_pretrained, parallelize
from tests.support.compare import assert_near, whole
from tests.support.hf_models import tiny_model
from tests.support.ranks import on_ranks
from tests.support.trainers import (
    PARENTS,
    assert_same_results,
    launched,
    make_trainer,
    on_one_process,
    run,
    save_model,
)


def lora(**changes):
    return peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_b_proj", "kv_b_proj", "o_proj"], **changes)


def with_saved_adapter(folder, adapter):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)


@pytest.mark.parametrize(("kind", "untrained"), [("SFTTrainer", True), ("DPOTrainer", True), ("DPOTrainer", False)])
@on_ranks(2)
def test_peft_config_trains_as_under_the_parent(tmp_path, kind, untrained):
    folder, given = save_model(tmp_path), {"peft_config": lora(init_lora_weights=untrained)}
    with launched():
        trainer = make_trainer(
            kind, load_pretrained(folder, init_mesh(cp=2), stage="frozen", ep=2), tmp_path, given=given
        )
        trainer.save_model(tmp_path / "start")
        found = run(trainer)

    def parent():
        return run(make_trainer(kind, with_saved_adapter(folder, tmp_path / "start"), tmp_path, classes=PARENTS))

    assert_same_results(found, on_one_process(parent))


@on_ranks(2)
def test_the_model_without_the_adapter_cannot_be_exported_by_mistake(tmp_path):
    model = load_pretrained(save_model(tmp_path), init_mesh(cp=2))
    with launched():
        make_trainer("SFTTrainer", model, tmp_path, given={"peft_config": lora()})
    with pytest.raises(ValueError, match=r"Use trainer\.model"):
        export_pretrained(model, tmp_path / "out")


@on_ranks(2)
def test_a_peft_model_whose_base_is_parallelized_trains(tmp_path):
    wrapped = peft.get_peft_model(tiny_model(), lora())
    parallelize(wrapped.get_base_model(), init_mesh(cp=2), stage="frozen")
    with launched():
        gradients = run(make_trainer("Trainer", wrapped, tmp_path)).gradients
    assert gradients
    assert all("lora_" in name for name in gradients)


@on_ranks(2)
def test_the_reference_keeps_the_first_weights_of_added_indexers(tmp_path):
    adapter = peft.LoraConfig(r=4)
    model = parallelize(tiny_model("llama"), init_mesh(cp=2), stage="sparse", lora=adapter)
    before = {name: whole(p).clone() for name, p in model.named_parameters() if "indexer" in name}
    with launched():
        trainer = make_trainer("DPOTrainer", model, tmp_path, learning_rate=1.0, max_grad_norm=0)
        batch = next(iter(trainer.get_eval_dataloader()))
        expected = torch.stack(trainer.compute_ref_log_probs(trainer.ref_model, batch))
        trainer.train()
    assert not any(torch.equal(whole(model.get_parameter(name)), weight) for name, weight in before.items())
    assert_near(torch.stack(trainer.compute_ref_log_probs(trainer.ref_model, batch)), expected, 1e-6)


@on_ranks(2)
def test_peft_config_without_targets_takes_those_of_the_parent_and_may_train_tokens(tmp_path):
    folder, config = save_model(tmp_path, "llama"), peft.LoraConfig(r=4, trainable_token_indices=[2, 4])
    with launched():
        model = load_pretrained(folder, init_mesh(cp=2), stage="base")
        trainer = make_trainer("SFTTrainer", model, tmp_path, given={"peft_config": config})
        trainer.save_model(tmp_path / "start")
        found = run(trainer)
    assert config.target_modules is None
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config).get_base_model()
    assert {name for name in found.gradients if "lora_A" in name} == {
        name for name in theirs.state_dict() if "lora_A" in name
    }

    def parent():
        return run(
            make_trainer("SFTTrainer", with_saved_adapter(folder, tmp_path / "start"), tmp_path, classes=PARENTS)
        )

    for ours, expected in zip(found.logs[:2], on_one_process(parent).logs, strict=False):
        assert [ours["loss"], ours["grad_norm"]] == pytest.approx([expected["loss"], expected["grad_norm"]], rel=2e-4)


@pytest.mark.parametrize("adapted", [False, True])
@on_ranks(2)
def test_a_bf16_model_trains_fp32_weights_and_freezes_bf16_ones(tmp_path, adapted):
    model = load_pretrained(save_model(tmp_path, "llama"), init_mesh(cp=2), stage="base", dtype=torch.bfloat16)
    given = {"peft_config": peft.LoraConfig(r=4, target_modules=["o_proj"])} if adapted else {}
    with launched():
        trainer = make_trainer("SFTTrainer", model, tmp_path, given=given, bf16=True, max_steps=1)
        autocast = []
        trainer.model.lm_head.register_forward_hook(lambda *_: autocast.append(torch.is_autocast_enabled("cpu")))
        trainer.train()
    held = {(parameter.requires_grad, parameter.dtype) for parameter in trainer.model.parameters()}
    assert held == {(True, torch.float32), (not adapted, torch.bfloat16 if adapted else torch.float32)}
    assert set(autocast) == {False}
