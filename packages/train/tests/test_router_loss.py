"""The routers' load-balancing loss, against transformers' on the whole batch in one process."""

import copy

import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from longshard.dtensor import UserError, init_mesh
from longshard.train import parallelize, shard_batch, shard_microbatches
from tests.support.compare import assert_near, assert_same_gradients
from tests.support.hf_models import MINIMAX, padded, random_documents, tiny_dense_model, tiny_model
from tests.support.hybrid_models import tiny_hybrid_model
from tests.support.ranks import on_ranks
from tests.support.stages import share_of, use_chunks_of

DOCUMENTS = random_documents([23, 1, 9, 16])
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.7}


def masked(documents):
    batch = padded(documents)
    return batch | {"labels": batch["labels"].masked_fill(batch["attention_mask"] == 0, -100)}


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("build", "model_type", "stage", "sizes", "options"),
    [
        (tiny_dense_model, "qwen3_moe", "base", {"cp": 2}, {"ep": 4, "activation_checkpointing": True}),
        (tiny_dense_model, "qwen3_moe", "base", {"dp_replicate": 2}, {"offload_activations": True}),
        (tiny_model, "deepseek_v4", "frozen", {"cp": 2}, {"ep": 2}),
        (tiny_model, MINIMAX, "frozen", {"cp": 4}, {"activation_checkpointing": True}),
        (tiny_hybrid_model, "qwen3_next", "base", {"cp": 2}, {}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@on_ranks(4)
def test_it_follows_the_config_on_any_mesh(build, model_type, stage, sizes, options):
    use_chunks_of(3)
    model, mesh = build(model_type, **BALANCED), init_mesh(**sizes)
    (expected := (reference := copy.deepcopy(model))(**masked(DOCUMENTS))).loss.backward()
    out = parallelize(model, mesh, stage=stage, **options)(**shard_batch(masked(share_of(DOCUMENTS, mesh)), mesh))
    out.loss.backward()
    assert_near(out.aux_loss, expected.aux_loss)
    assert_near(out.loss, expected.loss)
    assert_same_gradients(model, gradients_of(reference), 2e-4)


@on_ranks(2)
def test_micro_batches_count_by_their_tokens_also_if_all_forwards_come_first():
    model, mesh, parts = tiny_dense_model("qwen3_moe"), init_mesh(cp=2), [DOCUMENTS[:1], DOCUMENTS[1:2], DOCUMENTS[2:]]
    reference, shares = copy.deepcopy(model), [23 / 49, 1 / 49, 0]
    losses = [reference(**masked(part), output_router_logits=True).aux_loss for part in parts]
    sum(share * loss for share, loss in zip(shares, losses, strict=True)).backward()
    parallelize(model, mesh, stage="base", router_loss_weight=1.0, activation_checkpointing=True)
    *balanced, last = shard_microbatches(map(masked, parts), mesh)
    outputs = [model(**last, output_router_logits=False), *(model(**micro) for micro in balanced)]
    assert outputs[0].aux_loss is None
    (0 * outputs[0].loss + sum(out.loss - out.lm_loss for out in outputs[1:])).backward()
    zeros = {name: torch.zeros_like(p) for name, p in reference.named_parameters()}
    assert_same_gradients(model, zeros | gradients_of(reference))


@on_ranks(1)
def test_the_option_overrides_the_config_and_needs_a_type_with_such_a_loss():
    model = parallelize(
        tiny_dense_model("qwen3_moe", **BALANCED), mesh := init_mesh(), stage="base", router_loss_weight=0
    )
    assert model(**shard_batch(masked(DOCUMENTS), mesh)).aux_loss is None
    with pytest.raises(UserError, match="llama model has none"):
        parallelize(tiny_dense_model("llama"), mesh, stage="base", router_loss_weight=0.01)


@on_ranks(2)
def test_per_layer_it_is_the_mean_of_each_routers_own():
    model, mesh, batch = tiny_dense_model("qwen3_moe", **BALANCED), init_mesh(cp=2), masked(DOCUMENTS)
    logits = (reference := copy.deepcopy(model))(**batch).router_logits
    expected = sum(load_balancing_loss_func((each,), 4, 2, batch["attention_mask"]) for each in logits) / len(logits)
    expected.backward()
    parallelize(model, mesh, stage="base", router_loss_per_layer=True, activation_checkpointing=True)
    (out := model(**shard_batch(batch, mesh))).aux_loss.backward()
    assert_near(out.aux_loss, expected)
    for name in ("model.layers.1.mlp.gate.weight", "model.layers.2.mlp.gate.weight", "model.embed_tokens.weight"):
        assert_near(model.get_parameter(name).grad, reference.get_parameter(name).grad)
