import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from longshard.context_parallel import ContextParallel, check_model
from longshard.dtensor import SequenceLayout, init_mesh, join_dims
from longshard.fully_shard import MixedPrecisionPolicy, fully_shard
from tests.support.meshes import cp_mesh
from tests.support.ranks import on_ranks


class Attention(nn.Module):
    def forward(self, query, key, value, layout):
        heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return scaled_dot_product_attention(*heads_first, is_causal=True, dropout_p=0.1).transpose(1, 2)


class Model(nn.Module):
    def __init__(self, positions=lambda layout: layout.position_ids, loss=torch.sum):
        super().__init__()
        self.positions, self.loss = positions, loss
        self.embed, self.out = nn.Embedding(11, 16), nn.Linear(32, 16)
        self.query, self.key, self.value = (nn.Linear(16, 32) for _ in range(3))
        self.attention, self.dropout = Attention(), nn.Dropout(0.2)

    def block(self, hidden, layout):
        query, key, value = (project(hidden).unflatten(2, (-1, 8)) for project in (self.query, self.key, self.value))
        turn = (self.positions(layout)[:, None, None] / torch.arange(1, 9)).cos().to(query.dtype)
        return self.dropout(self.out(self.attention(query * turn, key * turn, value, layout).flatten(2)))

    def forward(self, tokens, layout):
        output = checkpoint(self.block, self.embed(tokens), layout, use_reentrant=False)
        return output, self.loss(output.float().square())


def models(mesh, **options):
    model = Model(**options)
    reference = copy.deepcopy(model)
    ContextParallel().apply(model.attention, mesh)
    return model, reference


TOKENS = torch.arange(50).view(2, 25) % 11


@on_ranks(2)
def test_a_right_model_passes_and_is_left_as_it_was():
    mesh = cp_mesh()
    (model, reference), layout = models(mesh), SequenceLayout.balanced(25, mesh, [16, 0, 9])
    model.out.bias.grad, state = torch.ones(16), torch.get_rng_state()
    errors = check_model(model, reference, TOKENS, layout)
    assert list(errors)[:3] == ["output 0", "output 1", "the gradient of embed.weight"]
    assert max(errors.values()) < 1e-4
    assert torch.equal(torch.get_rng_state(), state)
    gradients = [p.grad for p in (*model.parameters(), *reference.parameters()) if p.grad is not None]
    assert [gradient.tolist() for gradient in gradients] == [[1.0] * 16]


@on_ranks(2)
def test_mistakes_outside_the_styled_modules_are_found():
    mesh = cp_mesh()
    layout = SequenceLayout.contiguous(25, mesh)
    with pytest.raises(ValueError, match=r"output 0 by .*Look for positions"):
        check_model(*models(mesh, positions=lambda layout: torch.arange(len(layout.positions))), TOKENS, layout)
    with pytest.raises(ValueError, match="one process: output 1 by"):
        check_model(*models(mesh, loss=torch.mean), TOKENS, layout)
    model, reference = models(mesh)
    with pytest.raises(ValueError, match=r'embed.weight by 50.0%.*gradient_reduction="sum"'):
        check_model(fully_shard(model, mesh=mesh), reference, TOKENS, layout)


@on_ranks(2)
def test_a_wrong_reference_and_outputs_without_tokens_are_refused():
    mesh = cp_mesh()
    (model, reference), layout = models(mesh), SequenceLayout.contiguous(25, mesh)
    with pytest.raises(ValueError, match=r"embed\.weight is not the reference's"):
        check_model(model, Model(), TOKENS, layout)
    with pytest.raises(ValueError, match="must be a copy"):
        check_model(model, model, TOKENS, layout)
    with pytest.raises(ValueError, match="Select some with forward="):
        check_model(model, reference, TOKENS, layout, forward=lambda model, layout, x: model(x, layout)[0].sum(1))


@on_ranks(4)
def test_a_model_with_data_parallelism_and_main_gradients_passes():
    mesh = init_mesh(cp=2)
    (model, reference), layout = models(mesh), SequenceLayout.balanced(25, mesh["cp"], [16, 9])
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, apply_grad_on_fp32_main_grad=True)
    fully_shard(model, mesh=join_dims(mesh, "dp_shard", "cp"), mp_policy=policy, gradient_reduction="sum")
    assert 1e-4 < max(check_model(model, reference, TOKENS, layout).values()) < 0.03
    assert all(p.main_grad is None and p.grad is None for p in model.parameters())


@on_ranks(4)
def test_a_model_with_tensor_parallelism_passes():
    mesh = init_mesh(cp=2, tp=2)
    (model, reference), layout = models(mesh), SequenceLayout.balanced(25, mesh["cp"], [16, 9])
    plan = {"query": ColwiseParallel(), "key": ColwiseParallel(), "value": ColwiseParallel(), "out": RowwiseParallel()}
    parallelize_module(model, mesh["tp"], plan)
    assert max(check_model(model, reference, TOKENS, layout).values()) < 1e-4
    fully_shard(model, mesh=mesh["cp"], gradient_reduction="sum")
    assert max(check_model(model, reference, TOKENS, layout).values()) < 1e-4
