"""Tiny dense models of the types that `convert` takes, as folders."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from longshard.models import convert

TOPK = 6
IDS = torch.randint(2, 61, (2, 30), generator=torch.Generator().manual_seed(0))
_COMMON = {"vocab_size": 61, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
_COMMON |= {"num_attention_heads": 4, "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None}
_GROUPED = _COMMON | {"num_key_value_heads": 2, "head_dim": 16}
_LATENT = _COMMON | {"num_key_value_heads": 4, "q_lora_rank": 20, "kv_lora_rank": 24}
_LATENT |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 6}
_EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
SHAPES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "mistral": _GROUPED | {"sliding_window": None},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 4},
    "deepseek_v3": _LATENT
    | _EXPERTS
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
    "glm4_moe_lite": _LATENT | _EXPERTS | {"n_routed_experts": 4},
    "youtu": _LATENT,
}


def save_dense(folder, model_type="llama", shard_size="1GB", **changes):
    """Its config.json has only the keys given here, as a publisher's has only its own. No norm is the identity."""
    settings = SHAPES[model_type] | changes
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(settings)))
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder, max_shard_size=shard_size)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | settings))
    return folder


def save_converted(folder, model_type="llama", changes=None, **sizes):
    """Writes `folder/dense` and `folder/sparse`, and returns the second."""
    convert(save_dense(folder / "dense", model_type, **(changes or {})), folder / "sparse", **{"topk": TOPK} | sizes)
    return folder / "sparse"


def quantize(folder, parts=("self_attn",)):
    """Turns the matrices that have one of these parts in their keys into FP8, in blocks of 16 x 16."""
    weights = load_file(folder / "model.safetensors")
    for key in [key for key, tensor in weights.items() if any(part in key for part in parts) and tensor.ndim == 2]:
        rows, columns = weights[key].shape
        weights[f"{key}_scale_inv"] = scale = 0.01 + 0.01 * torch.rand(-(-rows // 16), -(-columns // 16))
        weights[key] = (weights[key] / scale.kron(torch.ones(16, 16))[:rows, :columns]).to(torch.float8_e4m3fn)
    save_file(weights, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    return folder


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
