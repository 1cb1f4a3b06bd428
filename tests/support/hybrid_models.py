"""Tiny hybrid models. Their states decay slowly, or a lost state would be forgotten before it shows."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from longshard.models.attention.indexer import add_indexers
from longshard.models.causal_lm import causal_lm

LINEAR, FULL, INDEXED = "linear_attention", "full_attention", "indexed_attention"
CONVERTED_TYPES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
QWEN4_TYPES = ["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"]
KIMI, GLM = "kimi_linear", "glm5_next_text"
HYBRID_TYPES = [*CONVERTED_TYPES, *QWEN4_TYPES, KIMI, GLM]
ADDED_POOLS = {
    "index_topk": 8,
    "index_n_heads": 16,
    "index_head_dim": 12,
    "index_pool_size": 4,
    "added_indexers": True,
}
_COMMON = {
    "vocab_size": 61,
    "hidden_size": 24,
    "num_hidden_layers": 3,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 7,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_QWEN = {
    "layer_types": [LINEAR, FULL, LINEAR],
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]},
}
_DENSE = {"intermediate_size": 40}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 16}
_QWEN4 = _QWEN | {
    "hc_count": 2,
    "hc_lowrank": 5,
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 12,
    "indexer_budget": 6,
    "indexer_compress_ratio": 3,
}
_NGRAMS = {
    # Their gate takes a square root, which magnifies rounding near zero. The first layers have the least rounding.
    "ple_layer_ids": [1],
    "ple_embed_dim": 12,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 3,
}
_LATENT = _DENSE | {
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 10,
    "v_head_dim": 6,
    "moe_intermediate_size": 8,
    "num_experts_per_tok": 2,
    "linear_num_heads": 2,
    "linear_head_dim": 8,
}
SHAPES = {
    "qwen3_5_text": _QWEN | _DENSE,
    "qwen3_5_moe_text": _QWEN | _MOE,
    "qwen3_next": _QWEN | _DENSE | _MOE | {"rope_parameters": _ROPE},
    "qwen4_text": _QWEN4 | _DENSE,
    "qwen4_moe_text": _QWEN4
    | _MOE
    | _NGRAMS
    | {"layer_types": [LINEAR, LINEAR, FULL], "ple_layer_ids": [1, 2], "ngram_size": 4},
    "qwen4_exp_text": _QWEN4 | _MOE | _NGRAMS,
    KIMI: _LATENT | {"layer_types": [LINEAR, FULL, LINEAR], "qk_rope_head_dim": 4, "num_local_experts": 4},
    GLM: _LATENT
    | {
        "layer_types": [LINEAR, INDEXED, INDEXED],
        "indexer_types": ["full", "full", "shared"],
        "q_lora_rank": 20,
        "n_routed_experts": 4,
        "hc_mult": 2,
        "index_n_heads": 16,
        "index_head_dim": 12,
        "index_topk": 8,
        "index_kpool": 4,
    },
}


def hybrid_settings(model_type, **changes):
    return copy.deepcopy(_COMMON | SHAPES[model_type] | changes)


@torch.no_grad()
def randomized(model):
    """Leave no weight at a constant, and slow the decay down."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.uniform_(-1, 0)
        elif name.endswith("dt_bias"):
            tensor.uniform_(-7, -5)
        elif name.endswith("kpool_compress_gate"):
            tensor.normal_(0, 0.2)
        elif tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor += 0.2 * torch.randn_like(tensor)
    return model.train()


def tiny_hybrid_model(model_type, **changes):
    torch.manual_seed(1)
    model = causal_lm(AutoConfig.for_model(model_type, **hybrid_settings(model_type, **changes)))
    add_indexers(model)
    return randomized(model)


def save_release(folder, text_type, settings=None):
    """Save a type as it is released, which for most is inside a multimodal model. transformers names the weights."""
    torch.manual_seed(1)
    settings = settings or hybrid_settings(text_type)
    if text_type.endswith("_text"):
        model = AutoModelForImageTextToText.from_config(_multimodal_config(text_type, settings))
    else:
        model = causal_lm(AutoConfig.for_model(text_type, **settings))
    randomized(model).save_pretrained(folder)
    return folder


def load_release(folder):
    """Load such a folder with transformers alone, and assert that every weight has found its place."""
    is_multimodal = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    kind = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    model, report = kind.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()), report
    return model


def _multimodal_config(text_type, settings):
    outer = text_type.removesuffix("_text")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 24}
    if outer == "hy_v4_vl":
        vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        vision |= {"text_hidden_size": 24, "out_hidden_size": 24, "max_image_size": 64}
    if outer == "glm5_next":
        vision["projection_intermediate_size"] = 16
    tied = {"tie_word_embeddings": True} if settings.get("tie_word_embeddings") else {}
    return AutoConfig.for_model(outer, text_config=settings, vision_config=vision, **tied)
