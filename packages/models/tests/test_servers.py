"""Converted folders, as vLLM 0.36, SGLang 1.0 and mlx-lm 0.32 read them."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DeepseekV3Config

from longshard.models import convert, from_pretrained
from tests.support.compare import relative_error
from tests.support.dense_models import IDS, SHAPES, TOPK, save_converted, save_dense
from tests.support.hf_models import GROUPED_TYPES, stored_weights
from tests.support.released_configs import RELEASES, save_small_release

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
SOURCES = {
    **dict.fromkeys(["DeepSeek-V3", "Kimi-K2", "GLM-4.7-Flash", "Youtu-LLM"]),
    "bare deepseek_v3": ("deepseek_v3", {}),
    "bare glm4_moe_lite": ("glm4_moe_lite", {}),
    "deepseek_v3 with the newer key": ("deepseek_v3", {"rope_parameters": YARN, "max_position_embeddings": 64}),
    "half-split glm4_moe_lite": ("glm4_moe_lite", {"rope_interleave": False, "mlp_layer_types": ["sparse", "dense"]}),
}

SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim"),
    *("qk_rope_head_dim", "v_head_dim", "index_topk", "index_n_heads", "index_head_dim", "max_position_embeddings"),
    *("n_routed_experts", "n_shared_experts", "num_experts_per_tok", "n_group", "topk_group", "norm_topk_prob"),
    *("routed_scaling_factor", "rms_norm_eps", "attention_bias", "tie_word_embeddings"),
)
"""The servers read these under transformers' names, with defaults of their own."""
REQUIRED = object()
DEFAULTS = {
    "vLLM": {"scoring_func": "softmax", "topk_method": None, "moe_layer_freq": 1, "indexer_rope_interleave": False},
    "SGLang": dict.fromkeys(["scoring_func", "topk_method", "moe_layer_freq"], REQUIRED)
    | {"indexer_rope_interleave": False, "rope_interleave": True},
}
"""The keys that transformers does not read, and each server's value for one that is missing."""


@pytest.fixture(scope="module", params=SOURCES)
def converted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    if request.param in RELEASES:
        save_small_release(folder / "dense", request.param, quantized=False)
    else:
        save_dense(
            folder / "dense",
            SOURCES[request.param][0],
            num_attention_heads=16,
            num_key_value_heads=16,
            **SOURCES[request.param][1],
        )
    convert(folder / "dense", folder / "sparse", topk=TOPK)
    return folder / "sparse"


@pytest.mark.parametrize("server", DEFAULTS)
def test_a_server_reads_the_model_that_transformers_runs(converted, server):
    stated, ours = json.loads((converted / "config.json").read_text()), AutoConfig.from_pretrained(converted)
    assert {key: stated.get(key) for key in SIZES} == {key: getattr(ours, key) for key in SIZES}
    read = {"rope_interleave": True} | {key: stated.get(key, default) for key, default in DEFAULTS[server].items()}
    assert (read["scoring_func"], read["topk_method"], read["rope_interleave"]) == ("sigmoid", "noaux_tc", True)
    assert read["indexer_rope_interleave"] == (ours.model_type == "glm_moe_dsa")
    has_experts = [n >= stated["first_k_dense_replace"] and n % read["moe_layer_freq"] == 0 for n in range(2)]
    assert has_experts == [kind == "sparse" for kind in ours.mlp_layer_types]
    if server == "SGLang" and ours.model_type == "deepseek_v32":  # it parses this type with DeepSeek-V3's class
        assert DeepseekV3Config.from_dict(stated).rope_parameters == ours.rope_parameters


@torch.no_grad()
def test_the_head_is_stored_and_stays_tied_if_it_was(converted):
    assert {"lm_head.weight", "model.embed_tokens.weight"} <= stored_weights(converted).keys()
    model = AutoModelForCausalLM.from_pretrained(converted)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings


@pytest.mark.parametrize("model_type", GROUPED_TYPES)
def test_a_server_reads_the_sources_own_config_of_a_grouped_query_model(tmp_path, model_type):
    stated = json.loads((save_converted(tmp_path, model_type) / "config.json").read_text())
    assert stated == {"model_type": model_type} | SHAPES[model_type]


@torch.no_grad()
def test_mlx_lm_gives_our_logits_beyond_topk(converted, record_property):
    """It needs `pip install "mlx[cpu]" mlx-lm`."""
    load_model, mx = pytest.importorskip("mlx_lm.utils").load_model, pytest.importorskip("mlx.core")
    theirs = load_model(converted)[0]
    theirs.set_dtype(mx.float32)
    found = torch.tensor(np.array(theirs(mx.array(IDS.numpy()))))[:, TOPK:]
    ours = from_pretrained(converted, dtype=torch.float32)
    errors = (found - (logits := ours(IDS).logits[:, TOPK:])).norm(dim=2) / logits.norm(dim=2)
    record_property("tokens that agree", share := float((errors < 1e-4).float().mean()))
    record_property("median error", float(errors.median()))
    assert share > 0.9

    # The rest chose between keys with nearly equal scores: mlx-lm has 1e-5 in its code, where transformers has 1e-6.
    for layer in ours.model.layers:
        layer.self_attn.indexer.k_norm.eps = 1e-5
    record_property("error with its epsilon", error := relative_error(found, ours(IDS).logits[:, TOPK:]))
    ours.config.index_topk = IDS.shape[1]
    record_property("error of dense attention", dense := relative_error(found, ours(IDS).logits[:, TOPK:]))
    assert error < 1e-4 < 0.1 < dense
