"""Checkpointed layers that work on a chunk of their tokens at a time."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
from peft import LoraConfig

from longshard.collectives import start_fetch
from longshard.dsa.attention import visible
from longshard.dtensor import init_mesh
from longshard.fully_shard import MixedPrecisionPolicy, local_part
from longshard.kernels.latent import absorbed
from longshard.models import GroupedAttention, registry
from longshard.train import parallelize, set_stage, shard_batch
from tests.support.compare import assert_near, assert_same_gradients, relative_error, whole
from tests.support.events import dispatched
from tests.support.hf_models import one_process, packed, random_documents, tiny_model
from tests.support.ranks import on_ranks
from tests.support.stages import check_stages, share_of, use_chunks_of


def gradients_of(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("model_type", "ep", "offload"),
    [("qwen3_moe", 1, False), ("glm_moe_dsa", 2, False), ("glm_moe_dsa", 2, True)],
)
@on_ranks(2)
def test_ranks_with_unlike_numbers_of_chunks_equal_one_process(model_type, ep, offload):
    use_chunks_of(12)
    policy = MixedPrecisionPolicy(torch.float32)  # which gives the routers and the head weights FSDP units
    options = {"ep": ep, "mp_policy": policy, "activation_checkpointing": True, "offload_activations": offload}
    check_stages(tiny_model(model_type), init_mesh(), random_documents([25, 3, 9, 12]), **options)


@on_ranks(2)
def test_the_routers_count_each_token_once():
    use_chunks_of(4)
    mesh = init_mesh()
    micro = shard_batch(packed(share_of(random_documents([23, 3]), mesh)), mesh)
    plain, in_chunks = (parallelize(tiny_model(), mesh, activation_checkpointing=each) for each in (False, True))
    assert in_chunks(**micro).expert_load.tolist() == plain(**micro).expert_load.tolist()


@on_ranks(1)
def test_each_chunk_selects_and_computes_its_loss_once_and_keys_travel_once_a_pass():
    use_chunks_of(8)
    mesh = init_mesh()
    model, micro = tiny_model(num_hidden_layers=1), shard_batch(packed(random_documents([24])), mesh)
    parallelize(model, mesh, activation_checkpointing=True)
    mlp = model.model.layers[0].mlp
    mlp.forward = mock.Mock(wraps=mlp.forward)
    norm = model.model.layers[0].input_layernorm
    norm.forward = mock.Mock(wraps=norm.forward)
    kinds = ("lightning_indexer", "attention", "indexer_loss", "attention_backward")
    calls = {"base": [0, 6, 0, 3, 2], "dense": [0, 3, 3, 0, 2], "sparse": [3, 6, 3, 3, 3], "frozen": [3, 6, 0, 3, 3]}
    for stage, expected in calls.items():
        set_stage(model, stage)
        with dispatched("longshard") as kernels, mock.patch.object(visible, "start_fetch", wraps=start_fetch) as fetch:
            model(**micro).loss.backward()
        found = [sum(operator.name().endswith(kind) for operator, _ in kernels) for kind in kinds]
        assert [*found, fetch.call_count] == expected, (stage, found)
    assert norm.forward.call_count == 3 * (3 + 1 + 3 + 3), "three chunks, and stage dense recomputes nothing"
    assert {call.args[0].shape[1] for call in mlp.forward.call_args_list} == {8}


@on_ranks(2)
def test_a_hook_on_one_rank_sees_all_its_tokens_with_their_graph():
    use_chunks_of(4)
    mesh, model, documents, seen = init_mesh(cp=2), tiny_model(), random_documents([40]), []
    expected = one_process(model, documents, "sparse")
    parallelize(model, mesh, activation_checkpointing=True, mp_policy=MixedPrecisionPolicy(torch.float32))
    if mesh.get_rank() == 0:
        model.model.layers[1].mlp.register_forward_hook(lambda _module, _args, output: seen.append(output))
    with pytest.warns(UserWarning, match="has a hook"):
        loss = model(**shard_batch(packed(documents), mesh)).loss
    assert [(each.shape[1], each.requires_grad) for each in seen] == [(20, True)] * (mesh.get_rank() == 0)
    loss.backward()
    assert_same_gradients(model, expected.gradients)


@on_ranks(2)
def test_saved_tensor_hooks_on_one_rank_leave_the_gradients_right():
    use_chunks_of(4)
    mesh, model, documents = init_mesh(cp=2), tiny_model(), random_documents([40])
    expected = one_process(model, documents, "sparse")
    parallelize(model, mesh, activation_checkpointing=True, mp_policy=MixedPrecisionPolicy(torch.float32))
    with torch.autograd.graph.save_on_cpu() if mesh.get_rank() == 0 else nullcontext():
        loss = model(**shard_batch(packed(documents), mesh)).loss
    loss.backward()
    assert_same_gradients(model, expected.gradients)


@on_ranks(1)
def test_a_layers_other_arguments_get_their_gradients():
    use_chunks_of(4)
    mesh, found = init_mesh(), []
    for checkpointed in (False, True):
        model, gain = parallelize(tiny_model("llama"), mesh, activation_checkpointing=checkpointed), torch.ones(())
        gain.requires_grad_()
        model.model.rotary_emb.register_forward_hook(lambda *call, gain=gain: tuple(gain * each for each in call[2]))
        model(**shard_batch(packed(random_documents([20])), mesh)).lm_loss.backward()
        found.append(gain.grad)
    assert_near(*found)


class FusedSteps(GroupedAttention):
    """Its steps share parts of a graph, as they would with fused projections, and the indexer's run first of all."""

    def __init__(self, module, hidden, angles):
        super().__init__(module, hidden * torch.ones_like(hidden), angles)
        key, (query, weights) = super().index_key(), super().index_query()
        fused = torch.cat([key, query], 2)
        self.index = *(fused * torch.ones_like(fused)).split([1, query.shape[2]], 2), weights

    def index_key(self):
        return self.index[0]

    def index_query(self):
        return self.index[1:]


@pytest.mark.parametrize("chunk", [8, 99])
@on_ranks(1)
def test_steps_may_share_a_graph(chunk):
    use_chunks_of(chunk)
    registry._SPECS["llama"] = replace(registry._SPECS["llama"], attention=FusedSteps)
    documents = random_documents([25, 9])
    check_stages(tiny_model("llama"), init_mesh(), documents, ["dense", "sparse"], activation_checkpointing=True)


@on_ranks(1)
def test_offloaded_layers_run_attention_once():
    mesh, model, documents = init_mesh(), tiny_model(), random_documents([31])
    expected = one_process(model, documents, "sparse")
    parallelize(model, mesh, offload_activations=True)
    loss = model(**shard_batch(packed(documents), mesh)).loss
    with mock.patch.object(absorbed, "forward", side_effect=AssertionError("attention's forward ran again")):
        loss.backward(retain_graph=True)
        model.zero_grad()
        loss.backward()
    assert_same_gradients(model, expected.gradients)


@pytest.mark.parametrize(("ep", "offload"), [(1, False), (2, True)])
@on_ranks(2)
def test_backward_sees_the_dropout_masks_of_forward(ep, offload):
    """Chunks draw other masks than a whole layer, so the gradient is compared with a difference of losses."""
    use_chunks_of(5)
    # Every token takes all experts, so that the loss is continuous.
    mesh, model = init_mesh(cp=2), tiny_model(n_routed_experts=2, num_experts_per_tok=2)
    model.double().set_experts_implementation("eager")
    targets = ["q_a_proj", "kv_a_proj_with_mqa", "o_proj", "shared_experts.up_proj"]
    lora = LoraConfig(lora_dropout=0.3, target_modules=targets, init_lora_weights=False)
    options = {"activation_checkpointing": True, "offload_activations": offload}
    parallelize(model, mesh, stage="base", lora=lora, ep=ep, **options)
    micro = shard_batch(packed(random_documents([29, 8])), mesh)

    def loss():
        torch.manual_seed(3)
        return model(**micro).loss

    first, state = loss(), torch.get_rng_state()
    first.backward()
    assert torch.equal(torch.get_rng_state(), state)
    squared_norm = sum(gradient.square().sum() for gradient in gradients_of(model).values())

    def loss_after_moving(by):
        for parameter in model.parameters():
            if parameter.grad is not None:
                local_part(parameter).detach().add_(local_part(parameter.grad), alpha=by)
        return loss().detach()

    assert_near((loss_after_moving(1e-4) - loss_after_moving(-2e-4)) / 2e-4, squared_norm, 1e-2)


@pytest.mark.parametrize("stage", ["dense", "sparse"])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)]
)
@on_ranks(1)
def test_many_chunks_are_as_exact_as_one_in_half_precision(stage, dtype, autocast):
    use_chunks_of(4)
    mesh = init_mesh()
    # Equal documents add equal terms, which a sum in half precision would soon round away.
    micro = shard_batch(packed(random_documents([8]) * 24), mesh)

    def gradients(checkpointed):
        policy = MixedPrecisionPolicy() if autocast else MixedPrecisionPolicy(dtype, torch.float32)
        model = tiny_model(num_hidden_layers=1)
        parallelize(model, mesh, stage=stage, mp_policy=policy, activation_checkpointing=checkpointed)
        with torch.autocast("cpu", dtype, enabled=autocast):
            loss = model(**micro).loss
        (64 * loss).backward()
        return gradients_of(model)

    plain, in_chunks = gradients(False), gradients(True)
    assert in_chunks.keys() == plain.keys()
    for name, gradient in plain.items():
        assert relative_error(in_chunks[name], gradient) < 2 * torch.finfo(torch.bfloat16).eps, name
