"""Training loops that would silently train less than they seem to."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from longshard.dtensor import init_mesh
from longshard.train import Checkpoints, load_pretrained, parallel_state, parallelize, set_stage, shard_batch
from tests.support.hf_models import packed, random_documents, tiny_model
from tests.support.ranks import on_first_rank, on_ranks


def backward(model):
    model(**shard_batch(packed(random_documents([9])), parallel_state(model).mesh)).loss.backward()


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@on_ranks(2)
def test_an_optimizer_that_lacks_what_a_stage_unfreezes_raises():
    for first, second in [("dense", "sparse"), ("dense", "frozen"), ("base", "dense"), ("frozen", "sparse")]:
        model = parallelize(tiny_model(), init_mesh(cp=2), stage=first)
        optimizer = torch.optim.AdamW(trainable(model))
        backward(model)
        optimizer.step()
        set_stage(model, second)
        backward(model)
        with pytest.raises(ValueError, match="no optimizer holds them"):
            optimizer.step()
        others = set(trainable(model)) - set(optimizer.param_groups[0]["params"])
        later = torch.optim.SGD([parameter for parameter in model.parameters() if parameter in others])
        optimizer.step()
        later.step()


@on_ranks(1)
def test_a_parameter_that_is_frozen_while_its_stage_does_not_train_it_stays_frozen(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model = load_pretrained(tmp_path, init_mesh(), stage="dense")
    model.lm_head.requires_grad_(False)
    backward(model)
    model.model.norm.weight.requires_grad = False
    model.model.embed_tokens.requires_grad_(False).requires_grad_(True)
    set_stage(model, "sparse")
    backward(model)
    assert [name for name, p in model.named_parameters() if p.grad is None] == ["model.norm.weight", "lm_head.weight"]


@on_ranks(1)
def test_what_was_frozen_stays_frozen_however_often_that_was_said():
    for times in (1, 2, 3, 4):
        model = parallelize(tiny_model(), init_mesh(), stage="dense")
        for _ in range(times):
            model.lm_head.requires_grad_(False)
        for stage in ("sparse", "dense", "frozen", "sparse"):
            set_stage(model, stage)
        assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["lm_head.weight"]


@on_ranks(1)
def test_set_stage_refuses_if_all_that_it_would_unfreeze_was_frozen_again():
    model = parallelize(tiny_model(), init_mesh(), stage="frozen")
    flags = {parameter: parameter.requires_grad for parameter in model.parameters()}
    model.requires_grad_(False)
    for parameter, flag in flags.items():
        parameter.requires_grad = flag
    backward(model)
    for _ in range(2):
        with pytest.raises(ValueError, match="If that only restored saved flags"):
            set_stage(model, "sparse")
    assert parallel_state(model).stage == "frozen"
    assert [parameter.requires_grad for parameter in flags] == list(flags.values())
    model.requires_grad_(True)
    set_stage(model, "sparse")
    assert len(trainable(model)) == len(flags)


@on_ranks(1)
def test_all_indexers_can_be_frozen_in_a_stage_that_trains_them():
    model = parallelize(tiny_model(), init_mesh(), stage="sparse")
    for layer in model.model.layers:
        layer.self_attn.indexer.requires_grad_(False)
    for stage in ("frozen", "sparse"):
        set_stage(model, stage)
    assert all(parameter.requires_grad != ("indexer" in name) for name, parameter in model.named_parameters())


@on_ranks(1)
def test_resume_enters_the_saved_stage_unless_another_was_chosen(tmp_path):
    def checkpoints_of(first, *later):
        model = parallelize(tiny_model(), init_mesh(), stage=first)
        for stage in later:
            set_stage(model, stage)
        return parallel_state(model), Checkpoints(tmp_path, model, torch.optim.AdamW(model.parameters()))

    checkpoints_of("dense", "sparse")[1].save(1)
    for stages, expected in [(["dense"], "sparse"), (["frozen"], "frozen"), (["dense", "dense"], "dense")]:
        state, checkpoints = checkpoints_of(*stages)
        checkpoints.resume()
        assert state.stage == expected


@on_ranks(1)
def test_disabling_an_adapter_for_a_while_freezes_nothing():
    wrapped = get_peft_model(tiny_model(), LoraConfig(r=2, target_modules=["o_proj", "wk"]))
    model = parallelize(wrapped.get_base_model(), init_mesh(), stage="dense")
    with wrapped.disable_adapter():
        pass
    set_stage(model, "sparse")
    assert all(parameter.requires_grad == ("lora_" in name) for name, parameter in model.named_parameters())


@on_ranks(2)
def test_an_adapter_resumes_only_on_its_own_base(tmp_path):
    def checkpoints_of(change=lambda _moe: None, mesh=None, **options):
        base = tiny_model()
        change(base.model.layers[2].mlp.requires_grad_(False))
        on_first_rank(base.save_pretrained, tmp_path / "base")
        model = load_pretrained(tmp_path / "base", mesh or init_mesh(cp=2), lora=LoraConfig(r=2), **options)
        return Checkpoints(tmp_path / "saved", model, torch.optim.AdamW(model.parameters()))

    checkpoints_of().save(1)
    assert checkpoints_of(ep=2, dtype=torch.bfloat16).resume() == (1, {})
    assert checkpoints_of(mesh=init_mesh(dp_replicate=2)).resume() == (1, {})
    for change, dtype in [
        (lambda moe: moe.experts.down_proj[-1, -1, -1].add_(1e-6), torch.float32),
        (lambda moe: moe.gate.weight[1:].copy_(moe.gate.weight[1:].flip(0)), torch.bfloat16),
        (lambda moe: moe.gate.e_score_correction_bias[-1].add_(1), torch.float32),
    ]:
        with pytest.raises(ValueError, match="another base model"):
            checkpoints_of(change, dtype=dtype).resume()
