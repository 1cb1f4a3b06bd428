"""The models that the whole-model parts run."""

from transformers import AutoConfig, PreTrainedConfig

from longshard import kernels

from .report import Report

# Two layers, of which the second has experts if the model has any.
# The vocabulary is cut alike, so that the head keeps its share of a step.
_CUT = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16, "vocab_size": 4096}
_QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
_CONFIGS = {
    "glm": ("glm_moe_dsa", _CUT),
    "deepseek": ("deepseek_v32", _CUT | {"n_group": 1, "topk_group": 1}),
    "qwen3": ("qwen3", _QWEN3_8B | {"num_hidden_layers": 2, "vocab_size": 8192, "max_position_embeddings": 40960}),
}
_TINY = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 264}
_TINY_GROUPED = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_TINY_LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 32}
_TINY_LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16}
_TINY_LATENT |= {
    "first_k_dense_replace": 0,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}
_ADDED_INDEXERS = {"added_indexers": True, "index_n_heads": 8, "index_head_dim": 128, "index_topk": 2048}
_TINY_INDEXERS = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 4}


def config_of(model: str, *, tiny: bool, with_indexers: bool = True) -> PreTrainedConfig:
    """Return a model's config at its real widths, or at tiny ones. Only Qwen3 comes without indexers too."""
    model_type, changes = _CONFIGS[model]
    if model == "qwen3" and with_indexers:
        changes = changes | _ADDED_INDEXERS
    if tiny:
        changes = changes | _TINY | (_TINY_GROUPED if model == "qwen3" else _TINY_LATENT)
        changes |= _TINY_INDEXERS if with_indexers else {}
    return AutoConfig.for_model(model_type, **changes, use_cache=False)


def check_backends(name: str, report: Report) -> None:
    """Record which backends have run in this process. Each call must have had the device's best."""
    choices = kernels.backend_choices()
    others = [f"{each.operator} ran on {each.backend}: {each.reason}" for each in choices if "not " in each.reason]
    used = sorted({f"{each.operator} on {each.backend}" for each in choices})
    report.add(name, failure="; ".join(dict.fromkeys(others)), used=used)
