"""The built-in specs against transformers' modules, and the registry."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from longshard.dtensor import UserError
from longshard.models import model_types, register, spec_of, transformers_private
from longshard.moe.transformers_private import asks_for_grouped_matmuls, gate_of_experts
from tests.support.hf_models import (
    GATED_TYPES,
    GROUPED_TYPES,
    HY_VL,
    LATENT_TYPES,
    MINIMAX,
    TOPK,
    tiny_dense_model,
    tiny_model,
)
from tests.support.hybrid_models import HYBRID_TYPES


def test_every_built_in_type_is_tested():
    families = {*LATENT_TYPES, *GATED_TYPES, *GROUPED_TYPES, *HYBRID_TYPES}
    assert set(model_types()) == {"deepseek_v4", MINIMAX, HY_VL, *families}


@pytest.mark.parametrize("model_type", [*LATENT_TYPES, *GATED_TYPES, *GROUPED_TYPES, MINIMAX])
def test_the_sizes_are_those_of_the_tensors(model_type):
    model = tiny_model(model_type)
    spec = spec_of(model.config)
    sizes, layer = spec.sizes(model.config), spec.layers(model)[1]
    hidden = spec.embedding(model).weight[None, :5]
    steps = spec.attention(layer.attention, hidden, spec.rotary(model)(hidden, hidden.new_ones(1, 5)))
    index_key, keys, queries = steps.index_key(), steps.keys(), steps.queries()
    assert sizes.keys == sum(key[0, 0].numel() for key in keys)
    assert (sizes.heads, sizes.key_heads) == (queries.query.shape[2], keys[0].shape[2])
    assert (sizes.index_heads, sizes.index_dim) == steps.index_query()[0].shape[2:]
    assert (sizes.topk, sizes.index_dim) == (TOPK, index_key.shape[3])
    assert (sizes.vocabulary, sizes.hidden) == spec.head(model).weight.shape
    assert sizes.output == layer.attention.o_proj.in_features
    assert sizes.experts == (len(layer.moe.experts.down_proj) if layer.moe else 0)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("hy_v4", {"swiglu_limit": 0.0}, "transformers clamps"),
        ("hy_v4", {"hc_mult": 0}, "hc_mult"),
        ("hy_v4", {"num_hidden_layers": 2, "indexer_types": ["shared", "full"]}, "no earlier top-k"),
        ("axk2", {"index_head_dim": 16}, "channels that RoPE rotates"),
        ("axk2", {"num_key_value_heads": 4}, "num_key_value_heads"),
    ],
)
def test_a_latent_config_that_would_not_train_exactly_is_refused(model_type, changes, message):
    with pytest.raises(UserError, match=message):
        spec_of(AutoConfig.for_model(model_type, **changes))


def test_a_dense_model_has_no_top_k():
    config = tiny_dense_model("llama").config
    assert spec_of(config).sizes(config).topk == 0


def test_a_type_is_registered_once():
    spec = spec_of(AutoConfig.for_model("llama"))
    register(spec)
    with pytest.raises(UserError, match="registered already"):
        register(replace(spec, lora_targets=("o_proj",)))
    assert spec_of(AutoConfig.for_model("llama")) is spec


def test_a_layers_checkpoint_is_detected():
    model = tiny_dense_model("llama")
    assert not transformers_private.is_checkpointed(model.model.layers[0])
    model.activation_checkpointing_enable()
    assert transformers_private.is_checkpointed(model.model.layers[0])


def test_a_layers_checkpoint_is_turned_off_only_inside_the_context():
    model = tiny_dense_model("llama")
    model.activation_checkpointing_enable()
    with transformers_private.without_checkpoint(layer := model.model.layers[0]):
        assert not transformers_private.is_checkpointed(layer)
    assert transformers_private.is_checkpointed(layer)


@pytest.mark.parametrize("model_type", [*LATENT_TYPES, "qwen3_moe"])
def test_transformers_experts_are_two_grouped_matmuls_unless_another_kernel_is_chosen(model_type):
    model = tiny_model(model_type)
    experts = spec_of(model.config).moes(model)[0].experts
    gate, up = torch.randn(2, 5, 3)
    assert asks_for_grouped_matmuls(experts)
    found = gate_of_experts(experts)(torch.cat([gate, up], 1))
    torch.testing.assert_close(found, torch.nn.functional.silu(gate) * up)
    model.set_experts_implementation("eager")
    assert not asks_for_grouped_matmuls(experts)


def test_a_missing_optional_file_is_no_error(tmp_path):
    assert transformers_private.optional_hub_file(str(tmp_path), "absent.json") is None


def test_the_requested_kernels_are_read_from_the_config():
    model = tiny_dense_model("qwen3_moe")
    model.set_attn_implementation("eager")
    model.set_experts_implementation("batched_mm")
    kernels = transformers_private.requested_kernels(model.config)
    assert kernels == {"attn_implementation": "eager", "experts_implementation": "batched_mm"}


def test_an_assigned_loss_function_is_detected():
    model = tiny_dense_model("llama")
    assert not transformers_private.has_own_loss_function(model)
    model.loss_function = print
    assert transformers_private.has_own_loss_function(model)
