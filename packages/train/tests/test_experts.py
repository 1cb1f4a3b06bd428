"""Expert parallelism, and the routers' load."""

import pytest
import torch

from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy, clip_grad_norm_, local_part
from longshard.kernels import grouped_matmul
from longshard.moe import matmuls
from longshard.train import parallelize, shard_batch, update_routing_bias
from longshard.train.checkpoints import state
from longshard.train.meshes import ParameterMeshes
from tests.support import npu_stand_in
from tests.support.compare import assert_near, assert_same_gradients, relative_error, whole
from tests.support.events import recorded_events
from tests.support.experts import limit_chunks
from tests.support.hf_models import one_process, packed, random_documents, tiny_model
from tests.support.ranks import on_ranks
from tests.support.stages import check_stages, share_of


def routers(model):
    return [layer.mlp.gate for layer in model.model.layers[1:]]


@pytest.mark.parametrize(("ep", "implementation"), [(2, "eager"), (4, "grouped_mm")])
@on_ranks(4)
def test_gradients_match_when_experts_and_whole_ranks_get_no_tokens(ep, implementation):
    model = tiny_model()
    model.set_experts_implementation(implementation)
    for router, unused in zip(routers(model), ([0, 1], [2]), strict=True):
        router.e_score_correction_bias[unused] = -9
    check_stages(model, init_mesh(cp=2), random_documents([1, 13]), ["sparse"], ep=ep)


SPLITS = [(4, 4), (4, 2), (6, 2), (3, 1)]
"""Numbers of experts, and values of `ep`, for 4 ranks."""


@on_ranks(4)
def test_the_experts_shards_are_equal_and_have_no_padding():
    mesh = init_mesh(cp=4)
    for experts, ep in SPLITS:
        model = parallelize(tiny_model(n_routed_experts=experts, num_hidden_layers=2), mesh, ep=ep)
        for parameter in model.model.layers[1].mlp.experts.parameters():
            assert parameter.shape[0] == experts
            assert local_part(parameter).untyped_storage().nbytes() == parameter.numel() * parameter.itemsize / 4


@on_ranks(4)
def test_clipping_takes_the_norm_over_split_experts_and_all_other_gradients():
    mesh, documents = init_mesh(cp=4), random_documents([21])
    for experts, ep in SPLITS:
        model = tiny_model(n_routed_experts=experts, num_hidden_layers=2)
        norm = torch.cat([g.flatten() for g in one_process(model, documents, "sparse").gradients.values()]).norm()
        parallelize(model, mesh, ep=ep)(**shard_batch(packed(documents), mesh)).loss.backward()
        assert_near(clip_grad_norm_(model.parameters(), 0.01), norm, name=f"With {experts} experts and {ep=}, the norm")
        assert_near(torch.cat([whole(p.grad).flatten() for p in model.parameters()]).norm(), torch.tensor(0.01))


@on_ranks(2)
def test_the_shared_expert_computes_while_tokens_travel():
    mesh = init_mesh(cp=2)
    model, micro = parallelize(tiny_model(), mesh, ep=2), shard_batch(packed(random_documents([30])), mesh)
    with recorded_events() as events:
        model(**micro).loss.backward()
    starts, waits = (
        [n for n, name in enumerate(events) if name == f"longshard::experts.{w}"] for w in ("start", "wait")
    )
    hidden = ["aten::mm" in events[a:b] for a, b in zip(starts, waits, strict=True)]
    assert hidden == [True, False] * 2 + [False, True] * 2


@on_ranks(2)
def test_splitting_skewed_experts_changes_bf16_gradients_only_by_rounding():
    limit_chunks(16)
    mesh, documents, found = init_mesh(), random_documents([40, 3]), []
    for ep, checkpointing in ((1, False), (2, False), (2, True)):
        model, policy = tiny_model(first_k_dense_replace=2), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model.model.layers[2].mlp.gate.e_score_correction_bias[0] = 9
        parallelize(model, mesh, stage="base", mp_policy=policy, ep=ep, activation_checkpointing=checkpointing)
        model(**shard_batch(packed(share_of(documents, mesh)), mesh)).loss.backward()
        found.append([whole(p.grad) for p in model.parameters() if p.requires_grad])
    for expected, *split in zip(*found, strict=True):
        assert all(relative_error(each, expected) < 3 * torch.finfo(torch.bfloat16).eps for each in split)


@pytest.mark.parametrize("ep", [1, 2])
@on_ranks(2)
def test_experts_of_any_width_train(ep):
    mesh, documents = init_mesh(cp=2), random_documents([40, 21])
    reference = tiny_model(moe_intermediate_size=7)
    reference.set_experts_implementation("eager")
    expected = one_process(reference, documents, "frozen")
    micro = shard_batch(packed(documents), mesh)
    model = parallelize(tiny_model(moe_intermediate_size=7), mesh, stage="frozen", ep=ep)
    model(**micro).loss.backward()
    assert_same_gradients(model, expected.gradients)
    half = parallelize(tiny_model(moe_intermediate_size=7).bfloat16(), mesh, stage="frozen", ep=ep)(**micro).loss
    half.backward()
    assert_near(half, expected.lm_loss, 0.02)


def test_ascend_takes_its_grouped_matmul_without_ep_too(monkeypatch):
    npu_stand_in.install()
    monkeypatch.setattr(npu_stand_in, "CALLS", [])
    for module in (grouped_matmul, matmuls):
        monkeypatch.setattr(module, "has_ascend_kernel", lambda _: True)
    experts, found = tiny_model().model.layers[1].mlp.experts.bfloat16(), []
    tokens = torch.randn(9, experts.gate_up_proj.shape[2]).bfloat16().requires_grad_()
    weights, chosen = torch.rand(9, 4).topk(2)
    for forward in (matmuls.experts_forward(experts, "npu"), experts.forward):
        loss = forward(tokens, chosen, weights).square().sum()
        found.append(torch.autograd.grad(loss, [tokens, *experts.parameters()]))
    assert [name for name, *_ in npu_stand_in.CALLS] == ["npu_grouped_matmul"] * 6
    for ours, theirs in zip(*found, strict=True):
        assert relative_error(ours, theirs) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 4), (4, 2)])
@on_ranks(4)
def test_a_checkpoint_opens_under_another_ep(before, after, tmp_path):
    mesh, results = init_mesh(cp=2), []
    micro = shard_batch(packed(random_documents([15])), mesh)
    for ep in (before, after):
        model = parallelize(tiny_model(n_routed_experts=4 if 4 in (before, after) else 6), mesh, ep=ep)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        if results:
            state.restore(tmp_path, model, optimizer, "cpu")
        else:
            model(**micro).loss.backward()
            optimizer.step()
            torch.distributed.checkpoint.save(state.collect(model, optimizer), checkpoint_id=tmp_path)
        results.append({key: whole(tensor) for key, tensor in state.collect(model, optimizer).items()})
    torch.testing.assert_close(*results, rtol=0, atol=0)


@on_ranks(4)
def test_the_load_counts_each_token_once():
    mesh, reference, documents, chosen = init_mesh(cp=2), tiny_model(), random_documents([1, 22]), []
    for router in routers(reference):
        router.register_forward_hook(lambda _router, _args, results: chosen.append(results[2].flatten()))
    for document in documents:
        reference(input_ids=document["input_ids"][None])
    expected = torch.stack([torch.cat(chosen[layer::2]).bincount(minlength=4) for layer in range(2)])

    model = parallelize(tiny_model(), mesh, ep=2, activation_checkpointing=True)
    out = model(**shard_batch(packed(share_of(documents, mesh)), mesh))
    out.loss.backward()
    assert torch.equal(out.expert_load, expected)


@on_ranks(2)
def test_the_routing_bias_moves_against_the_load():
    model = parallelize(tiny_model(), init_mesh(cp=2), ep=2)
    before = torch.stack([router.e_score_correction_bias for router in routers(model)])
    update_routing_bias(model, torch.tensor([[9, 4, 3, 0], [1, 1, 1, 13]]), 0.01)
    after = torch.stack([router.e_score_correction_bias for router in routers(model)])
    torch.testing.assert_close(after, before + 0.01 * torch.tensor([[-1, 0, 1, 1], [1, 1, 1, -1]]))


def test_a_load_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"\[2, 4\]"):
        update_routing_bias(tiny_model(), torch.zeros(4))


@on_ranks(2)
def test_an_ep_that_does_not_divide_is_refused():
    for experts, sizes, ep in ((3, {}, 2), (4, {}, 4), (4, {"dp_replicate": 2}, 2), (4, {}, 0)):
        with pytest.raises(ValueError, match="ep must divide"):
            parallelize(tiny_model(n_routed_experts=experts), init_mesh(**sizes), ep=ep)


@on_ranks(2)
def test_tokens_do_not_queue_behind_parameters_when_ep_spans_all_ranks():
    meshes = ParameterMeshes.of(init_mesh(), ep=2)
    assert meshes.ep.get_group() is not meshes.dense.get_group()
