"""A tiny DeepSeek-V4 in the format of DeepSeek's releases. It is written without longshard or transformers."""

import json

import torch
from safetensors.torch import save_file

BLOCK = 16
FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "attention_bias": False,
    "attention_dropout": 0.0,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "expert_dtype": "fp4",
    "hc_eps": 1e-06,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "head_dim": 512,
    "hidden_act": "silu",
    "hidden_size": 4096,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 512,
    "initializer_range": 0.02,
    "max_position_embeddings": 1048576,
    "model_type": "deepseek_v4",
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 64,
    "num_experts_per_tok": 6,
    "num_hidden_layers": 43,
    "num_hash_layers": 3,
    "num_key_value_heads": 1,
    "num_nextn_predict_layers": 1,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "q_lora_rank": 1024,
    "qk_rope_head_dim": 64,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
    "rms_norm_eps": 1e-06,
    "rope_scaling": {
        "beta_fast": 32,
        "beta_slow": 1,
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "type": "yarn",
    },
    "rope_theta": 10000,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "sliding_window": 128,
    "swiglu_limit": 10.0,
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "torch_dtype": "bfloat16",
    "transformers_version": "4.57.1",
    "use_cache": True,
    "vocab_size": 129280,
    "compress_rope_theta": 160000,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
}
"""The config.json of DeepSeek-V4-Flash."""
TINY = FLASH | {
    "vocab_size": 257,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_hash_layers": 1,
    "compress_ratios": [0, 4, 128, 0],
    "sliding_window": 6,
    "num_attention_heads": 4,
    "head_dim": 16,
    "qk_rope_head_dim": 4,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "hc_mult": 2,
    "hc_sinkhorn_iters": 3,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "index_n_heads": 32,
    "index_head_dim": 8,
    "index_topk": 3,
    "quantization_config": FLASH["quantization_config"] | {"weight_block_size": [BLOCK, BLOCK]},
}


def released_tensors(c):
    """Yield the key, the shape and the format of each tensor that a release with the config `c` holds."""
    hidden, streams, heads, width = c["hidden_size"], c["hc_mult"], c["num_attention_heads"], c["head_dim"]
    latent, inner, output = c["q_lora_rank"], c["moe_intermediate_size"], c["o_groups"] * c["o_lora_rank"]

    def mixer(name, rows, scales):
        yield f"{name}_fn", (rows, streams * hidden), "fp32"
        yield f"{name}_base", (rows,), "fp32"
        yield f"{name}_scale", (scales,), "fp32"

    def compressor(name, ratio, size):
        wide = size * (2 if ratio == 4 else 1)
        yield f"{name}.ape", (ratio, wide), "fp32"
        yield f"{name}.wkv.weight", (wide, hidden), "bf16"
        yield f"{name}.wgate.weight", (wide, hidden), "bf16"
        yield f"{name}.norm.weight", (size,), "bf16"

    def mlp(name, kind):
        for matrix, shape in (("w1", (inner, hidden)), ("w2", (hidden, inner)), ("w3", (inner, hidden))):
            yield f"{name}.{matrix}.weight", shape, kind

    for number, ratio in enumerate(c["compress_ratios"]):
        layer = f"layers.{number}" if number < c["num_hidden_layers"] else "mtp.0"
        for part in ("attn", "ffn"):
            yield f"{layer}.{part}_norm.weight", (hidden,), "bf16"
            yield from mixer(f"{layer}.hc_{part}", (2 + streams) * streams, 3)
        yield f"{layer}.attn.attn_sink", (heads,), "fp32"
        yield f"{layer}.attn.q_norm.weight", (latent,), "bf16"
        yield f"{layer}.attn.kv_norm.weight", (width,), "bf16"
        yield f"{layer}.attn.wq_a.weight", (latent, hidden), "fp8"
        yield f"{layer}.attn.wq_b.weight", (heads * width, latent), "fp8"
        yield f"{layer}.attn.wkv.weight", (width, hidden), "fp8"
        yield f"{layer}.attn.wo_a.weight", (output, heads * width // c["o_groups"]), "fp8"
        yield f"{layer}.attn.wo_b.weight", (hidden, output), "fp8"
        if ratio:
            yield from compressor(f"{layer}.attn.compressor", ratio, width)
        if ratio == 4:
            yield from compressor(f"{layer}.attn.indexer.compressor", ratio, c["index_head_dim"])
            yield f"{layer}.attn.indexer.wq_b.weight", (c["index_n_heads"] * c["index_head_dim"], latent), "fp8"
            yield f"{layer}.attn.indexer.weights_proj.weight", (c["index_n_heads"], hidden), "bf16"
        yield f"{layer}.ffn.gate.weight", (c["n_routed_experts"], hidden), "bf16"
        if number < c["num_hash_layers"]:
            yield f"{layer}.ffn.gate.tid2eid", (c["vocab_size"], c["num_experts_per_tok"]), "table"
        else:
            yield f"{layer}.ffn.gate.bias", (c["n_routed_experts"],), "fp32"
        yield from mlp(f"{layer}.ffn.shared_experts", "fp8")
        for expert in range(c["n_routed_experts"]):
            yield from mlp(f"{layer}.ffn.experts.{expert}", c["expert_dtype"])
    for prefix in ("", "mtp.0."):
        yield f"{prefix}norm.weight", (hidden,), "bf16"
        yield from mixer(f"{prefix}hc_head", streams, 1)
    for letter in "eh":
        yield f"mtp.0.{letter}_proj.weight", (hidden, hidden), "fp8"
        yield f"mtp.0.{letter}norm.weight", (hidden,), "bf16"
    yield "embed.weight", (c["vocab_size"], hidden), "bf16"
    yield "head.weight", (c["vocab_size"], hidden), "bf16"


def save_release(folder, change=lambda stored: None, factor_dtype=torch.float8_e8m0fnu, **settings):
    """Write the folder, after `change` has edited its tensors. Returns the values that they stand for, by key."""
    config, stored, values = TINY | settings, {}, {}
    generator = torch.Generator().manual_seed(0)
    for key, shape, kind in released_tensors(config):
        if kind == "table":
            order = torch.rand(shape[0], config["n_routed_experts"], generator=generator).argsort(1)
            values[key] = stored[key] = order[:, : shape[1]].contiguous()
        elif kind in ("fp8", "fp4"):
            stored[key], exponents, values[key] = _random_quantized(shape, kind, generator)
            factors = (exponents + 127).byte().view(factor_dtype) if factor_dtype.itemsize == 1 else 2.0**exponents
            stored[key.removesuffix("weight") + "scale"] = factors
        else:
            drawn = 0.2 * torch.randn(shape, generator=generator) + key.endswith("norm.weight")
            values[key] = stored[key] = drawn.bfloat16() if kind == "bf16" else drawn
    change(stored)
    # Sorted, a weight follows its factors, so they go to different files.
    places = {key: f"model-{1 + n % 2:05}-of-00002.safetensors" for n, key in enumerate(sorted(stored))}
    folder.mkdir(exist_ok=True)
    for name in set(places.values()):
        save_file({key: stored[key] for key in stored if places[key] == name}, folder / name, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    return values


def _random_quantized(shape, kind, generator):
    """Draw the bits, and work out their values by the formats' definitions."""
    exponent_bits, mantissa_bits, block, power = (4, 3, (BLOCK, BLOCK), -9) if kind == "fp8" else (2, 1, (1, 32), -5)
    sign, exponent, mantissa = (
        torch.randint(2**bits, shape, generator=generator) for bits in (1, exponent_bits, mantissa_bits)
    )
    exponent = exponent.clamp_max(14)  # E4M3's NaN has the exponent 15
    bias = 2 ** (exponent_bits - 1) - 1
    numbers = (1 - 2 * sign) * ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (exponent.clamp_min(1) - bias)
    codes = (sign << exponent_bits | exponent) << mantissa_bits | mantissa
    if kind == "fp8":
        stored = codes.byte().view(torch.float8_e4m3fn)
    else:
        stored = (codes[:, 0::2] | codes[:, 1::2] << 4).byte().view(torch.int8)
    exponents = power + torch.randint(3, (shape[0] // block[0], shape[1] // block[1]), generator=generator)
    return stored, exponents, numbers * torch.kron(2.0**exponents, torch.ones(block))
