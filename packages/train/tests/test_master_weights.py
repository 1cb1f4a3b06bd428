"""Weights that come in half precision, and are held in fp32 if they may train."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from longshard.dtensor import UserError, init_mesh
from longshard.fully_shard import MainGradOptimizer, MixedPrecisionPolicy
from longshard.train import Checkpoints, load_pretrained, parallel_state, parallelize, set_stage, shard_batch
from longshard.train.parallel import units
from tests.support.compare import relative_error, whole
from tests.support.hf_models import one_process, packed, random_documents, tiny_model
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.stages import share_of

DOCUMENTS = random_documents([20, 13])


def step(model, optimizer):
    mesh = parallel_state(model).mesh
    model(**shard_batch(packed(share_of(DOCUMENTS, mesh)), mesh)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def weights_of(model):
    return {name: whole(parameter).clone() for name, parameter in model.named_parameters()}


def held_in_fp32(model):
    return {name for name, parameter in model.named_parameters() if parameter.dtype == torch.float32}


@pytest.mark.parametrize(
    ("model_type", "dtype", "options", "computes_in"),
    [
        ("deepseek_v32", torch.bfloat16, {"ep": 2}, torch.bfloat16),
        ("llama", torch.float16, {"mp_policy": MixedPrecisionPolicy()}, torch.float16),
        ("llama", torch.bfloat16, {"mp_policy": MixedPrecisionPolicy(torch.float32)}, torch.float32),
    ],
    ids=["bf16", "fp16", "own policy"],
)
@on_ranks(2)
def test_small_updates_move_the_weights_that_a_later_stage_unfreezes(model_type, dtype, options, computes_in):
    model, seen = tiny_model(model_type, tie_word_embeddings=True).to(dtype), set()
    parallelize(model, init_mesh(), stage="dense", **options)
    for module in (model.lm_head, model.model.layers[1].self_attn.o_proj):
        module.register_forward_pre_hook(lambda module, args: seen.update([module.weight.dtype, args[0].dtype]))
    before, optimizer = weights_of(model), torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0)
    step(model, optimizer)
    set_stage(model, "sparse")
    step(model, optimizer)
    moved = torch.cat([(weight != before[name]).flatten() for name, weight in weights_of(model).items()])
    assert moved.float().mean() > 0.99
    assert (seen, held_in_fp32(model)) == ({computes_in}, before.keys())
    assert model.lm_head.weight is model.model.embed_tokens.weight


@on_ranks(2)
def test_gradients_are_as_near_to_fp32_as_those_of_one_process_in_bf16():
    mesh, model, documents = init_mesh(), tiny_model().bfloat16(), random_documents([90, 120, 70, 110, 100])
    found = [one_process(each, documents, "sparse").gradients for each in (copy.deepcopy(model).float(), model)]
    parallelize(model, mesh)(**shard_batch(packed(share_of(documents, mesh)), mesh)).loss.backward()
    found.append({name: parameter.grad for name, parameter in model.named_parameters()})
    exact, theirs, ours = (torch.cat([whole(each[name]).flatten().float() for name in found[0]]) for each in found)
    assert relative_error(ours, exact) <= 1.5 * relative_error(theirs, exact)


@on_ranks(2)
def test_frozen_weights_stay_in_half_precision_and_cannot_be_unfrozen():
    model = tiny_model().bfloat16()
    for module in (model.model.layers[0], model.model.layers[1].self_attn.o_proj):
        module.requires_grad_(False)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(parallelize(model, init_mesh(cp=2)).parameters())
    step(model, optimizer)
    assert held_in_fp32(model) == trained
    model.model.layers[1].requires_grad_()
    with pytest.raises(UserError, match=r"layers\.1\.self_attn\.o_proj\.weight was frozen before parallelize"):
        step(model, optimizer)


@on_ranks(2)
def test_a_base_weight_that_trains_beside_an_adapter_is_held_in_fp32():
    model = get_peft_model(tiny_model().bfloat16(), LoraConfig(target_modules=["o_proj"])).get_base_model()
    model.model.layers[1].input_layernorm.requires_grad_()
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    step(parallelize(model, init_mesh(cp=2)), torch.optim.AdamW(model.parameters()))
    assert held_in_fp32(model) == trained


@on_ranks(2)
def test_load_pretrained_holds_master_weights_unless_nothing_trains(tmp_path):
    mesh = init_mesh(cp=2)
    on_first_rank(tiny_model().save_pretrained, tmp_path)
    trained, frozen = (load_pretrained(tmp_path, mesh, dtype=torch.bfloat16, trainable=each) for each in (True, False))
    assert held_in_fp32(trained) == dict(trained.named_parameters()).keys()
    assert held_in_fp32(frozen) == set(filter(parallel_state(frozen).spec.is_fp32_parameter, held_in_fp32(trained)))
    with torch.no_grad():
        micro = shard_batch(packed(DOCUMENTS), mesh)
        assert torch.equal(trained(**micro).log_probs, frozen(**micro).log_probs)


@pytest.mark.parametrize("wrapped", [False, True], ids=["adamw", "main grad"])
@on_ranks(2)
def test_a_checkpoint_of_bf16_weights_resumes_into_master_weights(wrapped, tmp_path):
    def build():
        model = parallelize(tiny_model().bfloat16(), init_mesh(cp=2))
        optimizer = torch.optim.AdamW(model.parameters())
        return model, MainGradOptimizer(optimizer) if wrapped else optimizer

    with pytest.MonkeyPatch.context() as patch:  # as earlier releases trained
        patch.setattr(units, "_needs_master", lambda _: False)
        old, old_optimizer = build()
    for parameter in old.parameters():
        parameter.grad = torch.ones_like(parameter)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longshard.fully_shard.guards._refuse_half_precision", lambda *_: None)
        old_optimizer.step()
    Checkpoints(tmp_path, old, old_optimizer).save(1)

    model, optimizer = build()
    assert Checkpoints(tmp_path, model, optimizer).resume() == (1, {})
    for parameter, stored in zip(model.parameters(), old.parameters(), strict=True):
        state = old_optimizer.state[stored]
        pairs = [(parameter, state.get("master", stored)), (optimizer.state[parameter]["exp_avg"], state["exp_avg"])]
        assert stored.dtype == torch.bfloat16
        for found, expected in pairs:
            torch.testing.assert_close(whole(found), whole(expected).float(), rtol=0, atol=0)
    step(model, optimizer)
