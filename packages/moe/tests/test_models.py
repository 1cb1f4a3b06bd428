"""A model of transformers, with its experts split or its routers hooked, against the same model as it is."""

import pytest
import torch
import torch.distributed as dist
from transformers import Qwen3MoeConfig, Qwen3MoeModel
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from longshard.dtensor import UserError
from longshard.moe import ExpertParallel, LoadCounter, MoE, RouterLoss
from tests.support.ranks import on_ranks

TOKENS = torch.arange(24).view(2, 12)


def build(experts=4):
    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "hidden_size": 32, "moe_intermediate_size": 7, "num_attention_heads": 4}
    model = Qwen3MoeModel(Qwen3MoeConfig(**sizes, num_hidden_layers=2, num_experts=experts, num_experts_per_tok=2))
    return model, [MoE(layer.mlp, layer.mlp.gate, layer.mlp.experts, None) for layer in model.layers]


def whole_batch():
    model, moes = build()
    model.set_experts_implementation("eager")
    output = model(TOKENS, output_router_logits=True)
    return moes, output


@on_ranks(2)
def test_split_experts_give_the_same_gradients_and_load():
    (expected_moes, expected), (model, moes), rank = whole_batch(), build(), dist.get_rank()
    expected.last_hidden_state[..., 0].sum().backward()
    parallel = ExpertParallel(model, dist.group.WORLD)
    for moe in moes:
        parallel.split(moe)
    with LoadCounter(moes, 4).counting(torch.ones(12, dtype=torch.int64)) as load:
        model(TOKENS[rank : rank + 1]).last_hidden_state[..., 0].sum().backward()
    for ours, theirs, counts, logits in zip(moes, expected_moes, load, expected.router_logits, strict=True):
        torch.testing.assert_close(ours.experts.down_proj.grad, theirs.experts.down_proj.grad.chunk(2)[rank])
        assert counts.tolist() == logits.chunk(2)[rank].topk(2).indices.flatten().bincount(minlength=4).tolist()


@on_ranks(2)
def test_experts_that_do_not_split_evenly_are_refused():
    model, moes = build(experts=3)
    with pytest.raises(UserError, match="3 experts cannot be split evenly over 2 ranks"):
        ExpertParallel(model, dist.group.WORLD).split(moes[0])


@on_ranks(2)
def test_the_routers_loss_is_transformers_own():
    (expected_moes, expected), (model, moes), rank = whole_batch(), build(), dist.get_rank()
    (expected_loss := load_balancing_loss_func(expected.router_logits, 4, 2)).backward()
    model.set_experts_implementation("eager")
    router_loss = RouterLoss([moe.router for moe in moes], 4, dist.group.WORLD)
    with router_loss.measuring(torch.ones(())):
        hidden = model(TOKENS[rank : rank + 1]).last_hidden_state
    _, loss = router_loss.attach(hidden)
    loss.backward()
    torch.testing.assert_close(loss, expected_loss)
    for ours, theirs in zip(moes, expected_moes, strict=True):
        dist.all_reduce(ours.router.weight.grad)
        torch.testing.assert_close(ours.router.weight.grad, theirs.router.weight.grad)
