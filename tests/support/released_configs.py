"""Models with the keys and the settings of a release's config.json. Only sizes and token ids are made small."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.dense_models import quantize

_ALL = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_ALL |= {"hidden_act": "silu", "attention_dropout": 0.0, "use_cache": True, "initializer_range": 0.2}
_ALL |= {"bos_token_id": 256, "eos_token_id": 256, "tie_word_embeddings": False}
_OLD = _ALL | {"torch_dtype": "bfloat16", "rms_norm_eps": 1e-6, "rope_scaling": None}
_NEW = _ALL | {"dtype": "bfloat16", "rms_norm_eps": 1e-5}

_GROUPED = _OLD | {"num_key_value_heads": 2}
_LLAMA = _GROUPED | {"model_type": "llama", "attention_bias": False, "pretraining_tp": 1, "rms_norm_eps": 1e-5}
_LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 8192}
_MISTRAL = _GROUPED | {"model_type": "mistral", "max_position_embeddings": 32768, "rms_norm_eps": 1e-5}
_QWEN = _GROUPED | {"rope_theta": 1e6, "use_sliding_window": False, "max_window_layers": 2}
_QWEN3 = _QWEN | {"max_position_embeddings": 40960, "head_dim": 16, "sliding_window": None, "attention_bias": False}

# A new indexer imitates attention's heads. With few, its ReLU makes ties, which each program breaks in its own way.
_LATENT = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 32, "kv_lora_rank": 16}
_LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 8, "attention_bias": False}
_EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_EXPERTS |= {"n_group": 1, "topk_group": 1, "norm_topk_prob": True, "first_k_dense_replace": 1}
_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_INDEXERS = {"index_topk": 6, "index_n_heads": 16, "index_head_dim": 16}
_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
_FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [16, 16]}
_DEEPSEEK = _OLD | _LATENT | _EXPERTS | _ROUTING | {"n_group": 2, "routed_scaling_factor": 2.5, "ep_size": 1}
_DEEPSEEK |= {"max_position_embeddings": 163840, "rope_theta": 10000, "rope_scaling": _YARN}
_DEEPSEEK |= {"num_nextn_predict_layers": 1, "quantization_config": _FP8}
_REMOTE = {"auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
_GLM = _NEW | _LATENT | _EXPERTS | {"max_position_embeddings": 202752, "num_nextn_predict_layers": 1}
_GLM |= {"pad_token_id": 256, "eos_token_id": [256, 257, 258]}


def _plain_rope(theta):
    return {"rope_parameters": {"rope_theta": theta, "rope_type": "default"}}


RELEASES = {
    "DeepSeek-V3.2": _DEEPSEEK | _INDEXERS | {"model_type": "deepseek_v32"},
    "GLM-5": _GLM
    | _ROUTING
    | _INDEXERS
    | _plain_rope(1000000)
    | {"model_type": "glm_moe_dsa", "head_dim": 8, "qk_head_dim": 24, "routed_scaling_factor": 2.5}
    | {"rope_interleave": True, "indexer_rope_interleave": True, "ep_size": 1, "pretraining_tp": 1},
    "Hy4": _NEW
    | _LATENT
    | _EXPERTS
    | _INDEXERS
    | _plain_rope(10000000)
    | {"model_type": "hy_v4", "num_key_value_heads": 2, "max_position_embeddings": 1048576, "pad_token_id": 257}
    | {"hc_mult": 4, "hc_eps": 1e-6, "hc_magnitude": 2.0, "swiglu_limit": 10.0, "routed_scaling_factor": 2.827}
    | {"enable_ihc": True, "gated_mla": True, "learnable_sink": True, "enable_lm_head_fp32": True}
    | {"indexer_types": ["full", "shared"], "mlp_layer_types": ["dense", "sparse"]}
    | {"layer_types": ["deepseek_sparse_attention"] * 2},
    "A.X-K2": _NEW | _LATENT | _EXPERTS | _INDEXERS | {"model_type": "axk2", "gated_norm_rank": 4, "moe_layer_freq": 1},
    "Llama-3.2": _LLAMA
    | {"max_position_embeddings": 131072, "rope_theta": 500000.0, "rope_scaling": _LLAMA3}
    | {"head_dim": 8, "mlp_bias": False, "tie_word_embeddings": True},
    "SmolLM2": _LLAMA
    | {"max_position_embeddings": 8192, "rope_theta": 100000, "rope_interleaved": False, "is_llama_config": True}
    | {"tie_word_embeddings": True},
    "Mistral-7B-v0.1": _MISTRAL | {"rope_theta": 10000.0, "sliding_window": 4096},
    "Mistral-7B-v0.3": _MISTRAL | {"rope_theta": 1e6, "sliding_window": None},
    "Qwen2.5": _QWEN | {"model_type": "qwen2", "max_position_embeddings": 32768, "sliding_window": 8},
    "Qwen3": _QWEN3 | {"model_type": "qwen3"},
    "Qwen3-MoE": _QWEN3
    | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
    | {"output_router_logits": False, "router_aux_loss_coef": 0.001},
    "DeepSeek-V3": _DEEPSEEK | _REMOTE | {"model_type": "deepseek_v3"},
    "Kimi-K2": _DEEPSEEK
    | _REMOTE
    | {"model_type": "kimi_k2", "n_group": 1, "routed_scaling_factor": 2.827, "num_nextn_predict_layers": 0}
    | {"max_position_embeddings": 131072, "rope_theta": 50000.0, "aux_loss_alpha": 0.001, "seq_aux": True}
    | {"rope_scaling": _YARN | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0}},
    "GLM-4.7-Flash": _GLM
    | {"model_type": "glm4_moe_lite", "topk_method": "noaux_tc", "routed_scaling_factor": 1.8}
    | {"partial_rotary_factor": 1.0, "rope_scaling": None, "rope_theta": 1000000},
    "Youtu-LLM": _NEW
    | _LATENT
    | _plain_rope(1600000)
    | {"model_type": "youtu", "qk_head_dim": 24, "rope_interleave": True, "tie_word_embeddings": True}
    | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-6},
}


def save_small_release(folder, name, *, quantized=True):
    """Write a folder in bf16, with a prediction layer and with FP8 projections if the release has them."""
    settings = {key: value for key, value in RELEASES[name].items() if quantized or key != "quantization_config"}
    built = {key: value for key, value in settings.items() if key not in ("auto_map", "quantization_config")}
    built["model_type"] = {"kimi_k2": "deepseek_v3"}.get(built["model_type"], built["model_type"])
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(built)), dtype=torch.bfloat16)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    if settings.get("num_nextn_predict_layers"):
        weights = load_file(file := folder / "model.safetensors")
        last = {key: tensor for key, tensor in weights.items() if key.startswith("model.layers.1.")}
        weights |= {key.replace("layers.1.", "layers.2."): tensor.clone() for key, tensor in last.items()}
        save_file(weights | {"model.layers.2.eh_proj.weight": torch.ones(32, 64).bfloat16()}, file, {"format": "pt"})
    if "quantization_config" in settings:
        quantize(folder)
    (folder / "config.json").write_text(json.dumps(settings | {"architectures": [type(model).__name__]}))
    return folder
