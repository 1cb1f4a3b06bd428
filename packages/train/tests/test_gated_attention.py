"""hy_v4 and axk2 against transformers' own models, which run one document at a time."""

from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM

from longshard import models
from longshard.dsa.attention.merging import Merged
from longshard.dtensor import init_mesh
from longshard.train import export_adapter, export_pretrained, load_pretrained, parallelize, shard_batch, unshard
from longshard.train.options import BF16
from tests.support.compare import assert_near, assert_same_gradients, relative_error, whole
from tests.support.hf_models import GATED_TYPES, one_process, packed, random_documents, stored_weights, tiny_model
from tests.support.ranks import on_first_rank, on_ranks
from tests.support.stages import check_stages

RELEASED_KEYS = {
    "hy_v4": [
        "model.hc_head.hc_head_scale",
        "model.layers.0.hc_attn_layer.hc_pre.hc_fn",
        "model.layers.0.hc_mlp_layer.hc_pre.hc_base",
        "model.layers.0.self_attn.linear_gate.weight",
        "model.layers.0.self_attn.learnable_sink_param",
        "model.layers.0.mlp.gate_proj.weight",
        "model.layers.1.mlp.experts.gate_up_proj",
    ],
    "axk2": [
        "model.layers.0.self_attn.q_b_proj.weight",
        "model.layers.0.input_layernorm.W_down.weight",
        "model.layers.1.post_attention_layernorm.W_up.weight",
        "model.layers.1.mlp.experts.3.up_proj.weight",
    ],
}


@pytest.mark.parametrize("stage", ["dense", "sparse"])
@on_ranks(1)
def test_the_comparison_catches_an_indexer_target_without_the_sinks(stage):
    with (
        mock.patch.object(Merged, "head_weights", return_value=None),
        pytest.raises(AssertionError, match="is off by"),
    ):
        check_stages(tiny_model("hy_v4"), init_mesh(), random_documents([20]), [stage])


@pytest.mark.parametrize(("model_type", "tied"), [("hy_v4", False), ("hy_v4", True), ("axk2", False)])
@on_ranks(2)
def test_bf16_keeps_the_same_modules_in_fp32_as_transformers_and_is_as_accurate(model_type, tied, tmp_path):
    mesh, documents = init_mesh(cp=2), random_documents([90, 120, 70, 110])
    model = tiny_model(model_type, tie_word_embeddings=tied)
    on_first_rank(model.save_pretrained, tmp_path)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    in_fp32 = {name for name, p in reference.named_parameters() if p.dtype == torch.float32 or "weights_proj" in name}
    exact, theirs = (one_process(each, documents, "sparse").gradients for each in (model, reference))

    def error(gradients):
        return relative_error(*(torch.cat([whole(g[n]).flatten().float() for n in exact]) for g in (gradients, exact)))

    for ours in (parallelize(model, mesh, mp_policy=BF16), load_pretrained(tmp_path, mesh, dtype=torch.bfloat16)):
        computed_in = {}
        for prefix, module in ours.named_modules():
            module.register_forward_pre_hook(
                lambda module, _args, prefix=prefix, seen=computed_in: seen.update(
                    {name: p.dtype for name, p in module.named_parameters(prefix, recurse=False)}
                )
            )
        ours(**shard_batch(packed(documents), mesh)).loss.backward()
        assert {name for name, dtype in computed_in.items() if dtype == torch.float32} == in_fp32
        assert error({name: p.grad for name, p in ours.named_parameters()}) <= 1.5 * error(theirs)


@pytest.mark.parametrize(
    ("model_type", "experts", "ep"),
    [("hy_v4", 6, 2), ("hy_v4", 4, 1), ("axk2", 4, 2)],
    ids=["rows of fused experts", "whole fused experts", "axk2"],
)
@on_ranks(4)
def test_a_loaded_and_trained_model_exports_under_the_released_keys(model_type, experts, ep, tmp_path):
    mesh, documents = init_mesh(cp=4), random_documents([25])
    reference, input_ids = tiny_model(model_type, n_routed_experts=experts), documents[0]["input_ids"][None]
    on_first_rank(reference.save_pretrained, tmp_path / "in")
    model = load_pretrained(tmp_path / "in", mesh, ep=ep)
    model(**shard_batch(packed(documents), mesh)).loss.backward()
    assert_same_gradients(model, one_process(reference, documents, "sparse").gradients)

    torch.optim.SGD(model.parameters(), lr=0.1).step()
    export_pretrained(model, tmp_path / "out")
    assert set(RELEASED_KEYS[model_type]) <= stored_weights(tmp_path / "out").keys()
    exported, report = models.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    micro = shard_batch({"input_ids": input_ids}, mesh)
    for each in (model, load_pretrained(tmp_path / "out", mesh)):
        assert_near(unshard(each(**micro).logits, micro), exported(input_ids).logits, 1e-5)


@pytest.mark.parametrize("model_type", GATED_TYPES)
@on_ranks(2)
def test_an_adapter_loads_in_peft_and_merges(model_type, tmp_path):
    mesh, input_ids = init_mesh(cp=2), random_documents([25])[0]["input_ids"][None]
    on_first_rank(tiny_model(model_type).save_pretrained, tmp_path / "in")
    model = load_pretrained(tmp_path / "in", mesh, lora=LoraConfig(r=3, init_lora_weights=False))
    assert any("gate_proj.lora_A" in name for name in model.state_dict())
    micro = shard_batch({"input_ids": input_ids}, mesh)
    logits = unshard(model(**micro).logits, micro)
    export_adapter(model, tmp_path / "adapter")
    export_pretrained(model, tmp_path / "merged")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "in"), tmp_path / "adapter")
    for each in (adapted, AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        assert_near(each(input_ids).logits, logits, 1e-5)
