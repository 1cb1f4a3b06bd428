"""DeepSeek-V4. Its hyper-connections and hash routers work on each token separately, so they need no collective."""

import re
from functools import lru_cache, partial

from transformers import PreTrainedConfig

from longshard.dtensor import UserError

from ..attention.compressed import CompressedAttention, key_pattern
from ..layers.hyper_connections import hyper_connection, hyper_head
from ..layers.parts import HashRoutedParts
from ..layers.paths import ModulePaths
from ..layers.prediction import PredictionLayout, stored_under
from ..layers.rms_norm import rms_norm
from ..sizes import Sizes, common_sizes
from ..spec import ModelSpec

_SPARSE = "compressed_sparse_attention"
_RELEASED_NAMES = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^lm_head\.": "head.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.(attn|ffn)_hc\.": r".hc_\1_",
    r"\.input_layernorm\.": ".attn_norm.",
    r"\.post_attention_layernorm\.": ".ffn_norm.",
    r"\.self_attn\.": ".attn.",
    r"\.mlp\.": ".ffn.",
    # The release has a compressor inside the indexer, where transformers has the indexer inside a compressor.
    r"\.compressor\.indexer\.(?:scorer\.)?(q_b_proj|weights_proj)\.": r".indexer.\1.",
    r"\.compressor\.indexer\.": ".indexer.compressor.",
    r"\.compressor\.kv_norm\.": ".compressor.norm.",
    r"\.compressor\.gate_proj\.": ".compressor.wgate.",
    r"\.position_bias$": ".ape",
    r"\.([qo]_[ab]|kv)_proj\.": r".w\1.",
    r"\.q_a_norm\.": ".q_norm.",
    r"\.sinks$": ".attn_sink",
    r"\.e_score_correction_bias$": ".bias",
    r"\.gate_proj\.": ".w1.",
    r"\.down_proj\.": ".w2.",
    r"\.up_proj\.": ".w3.",
}
"""The substitutions that turn transformers' names into those of DeepSeek's release. They are applied in this order."""


@lru_cache(maxsize=2**17)  # a load asks several times for each of V4-Pro's 70,000 names
def _stored_name(name: str) -> str:
    for pattern, replacement in _RELEASED_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _sizes(config: PreTrainedConfig) -> Sizes:
    heads, width = config.num_attention_heads, config.head_dim
    return Sizes(
        **common_sizes(config),
        heads=heads,
        key_heads=1,
        query=heads * width,
        output=heads * width,
        keys=width,
        rope=config.qk_rope_head_dim,
        streams=config.hc_mult,
        window=config.sliding_window,
        index_rate=config.compress_rates.get(_SPARSE, 1),
        experts=config.n_routed_experts,
        experts_per_token=config.num_experts_per_tok,
        expert_width=config.moe_intermediate_size,
    ).with_indexers(config)


def _check_config(config: PreTrainedConfig) -> None:
    if config.index_topk < 1:
        raise UserError(f"index_topk must be positive, not {config.index_topk}. Stage base attends to all entries.")
    if config.sliding_window < 1:
        raise UserError(f"sliding_window must be positive, not {config.sliding_window}.")
    for kind in set(config.layer_types) - {"sliding_attention"}:
        if config.compress_rates.get(kind, 0) < 1:
            raise UserError(f"compress_rates needs a positive number for {kind}.")
    if not 0 < config.qk_rope_head_dim <= config.index_head_dim or config.qk_rope_head_dim % 2:
        raise UserError(
            f"RoPE rotates {config.qk_rope_head_dim} channels. Set partial_rotary_factor so that they are an even "
            "number from 2 to index_head_dim."
        )


SPEC = ModelSpec(
    model_type="deepseek_v4",
    attention=CompressedAttention,
    key_pattern=key_pattern,
    sizes=_sizes,
    lora_targets=(
        *("q_a_proj", "q_b_proj", "kv_proj", "o_b_proj"),
        *("compressor.gate_proj", "indexer.gate_proj", "weights_proj"),
    ),
    check_config=_check_config,
    paths=ModulePaths(indexer="compressor.indexer", branch_starts=("attn_hc", "ffn_hc")),
    layer_parts={"DeepseekV4DecoderLayer": HashRoutedParts},
    unused_mask=dict,
    routing_bias="e_score_correction_bias",
    routing_table="tid2eid",
    fp32_modules=("attn_hc", "ffn_hc", "hc_head", "scorer.weights_proj"),
    fp32_parameters=("sinks", "position_bias"),
    forwards={
        "DeepseekV4HyperConnection": hyper_connection,
        "DeepseekV4HyperHead": hyper_head,
        "DeepseekV4RMSNorm": partial(rms_norm, downcasts_last=True),
    },
    block_diagonal_modules=("o_a_proj",),
    stored_name=_stored_name,
    prediction_prefixes=("mtp.", "model.mtp."),
    prediction=PredictionLayout(
        stored_prefixes=stored_under("mtp.0.", e_proj="e_proj.", h_proj="h_proj.", norm="norm.")
        | {"hc_head.hc_": "mtp.0.hc_head_"},
        layer_settings={"layer_types": "sliding_attention", "mlp_layer_types": "moe"},
        join="hc_head",
    ),
    quantized_modules=(
        *("q_a_proj", "q_b_proj", "self_attn.kv_proj", "o_a_proj", "o_b_proj"),
        *("shared_experts.gate_proj", "up_proj", "down_proj"),
    ),
    factor_suffix=".scale",
    scale_format="ue8m0",
    released_as="fp4",
)
