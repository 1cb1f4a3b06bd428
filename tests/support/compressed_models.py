"""A tiny DeepSeek-V4, built by transformers."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SLIDING, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [SPARSE, HEAVY], "mlp_layer_types": ["hash_moe", "moe"]}
_SHAPE = {
    "vocab_size": 61,
    "hidden_size": 24,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, SPARSE, HEAVY, SPARSE],
    "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
    "compress_rates": {SPARSE: 4, HEAVY: 9},
    "sliding_window": 6,
    "num_attention_heads": 4,
    "head_dim": 16,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 20,
    "o_groups": 2,
    "o_lora_rank": 10,
    "hc_mult": 2,
    "hc_sinkhorn_iters": 3,
    "moe_intermediate_size": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "index_n_heads": 32,
    "index_head_dim": 12,
    "index_topk": 3,
    "initializer_range": 0.2,
}


@torch.no_grad()
def tiny_compressed_model(**changes):
    """The same weights in every process. No sink, bias, norm or hash table is left constant."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v4", **copy.deepcopy(_SHAPE | changes)))
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).argsort(1)[:, : tensor.shape[1]])
        elif tensor.numel() and tensor.min() == tensor.max():
            tensor += (1 if name.endswith(("sinks", "position_bias")) else 0.2) * torch.randn_like(tensor)
    return model.train()
