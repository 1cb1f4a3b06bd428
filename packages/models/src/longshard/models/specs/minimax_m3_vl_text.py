"""MiniMax-M3. Each key head selects blocks of keys, and layers without an indexer attend to everything."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

from torch import nn
from transformers import PreTrainedConfig
from typing_extensions import override

from longshard.dtensor import UserError

from ..attention.checks import check_layer_types, check_rotated_channels, check_shared_heads
from ..attention.grouped import NormedGroupedAttention, grouped_sizes
from ..layers.parts import LayerParts
from ..layers.prediction import PredictionLayout, stored_under
from ..layers.rms_norm import offset_rms_norm
from ..multimodal import Multimodal, TextModelSpec
from ..rope import rotated_channels
from ..sizes import Sizes
from ..spec import Layer

_LAYER_TYPES = _FULL, _INDEXED = "full_attention", "indexed_attention"
_SPARSE_SECTION = "sparse_attention_config"
_RELEASED_NAMES = {
    r"^": "language_model.",
    r"\.mlp\.gate\.e_score": ".block_sparse_moe.e_score",
    r"\.mlp\.(?=(experts|gate|shared_experts)\.)": ".block_sparse_moe.",
    r"\.indexer\.": ".index_",
    r"(?<=\d)\.gate_proj\.": ".w1.",
    r"(?<=\d)\.down_proj\.": ".w2.",
    r"(?<=\d)\.up_proj\.": ".w3.",
}
"""The substitutions that turn the text model's names into those of the release. They are applied in this order."""

_FIXED = {
    "attention_output_gate": False,
    "n_shared_experts": 1,
    "qk_norm_type": "per_head",
    "router_jitter_noise": 0,
    "scoring_func": "sigmoid",
    "swiglu_beta": 1,
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "use_routing_bias": True,
}
"""Options that servers follow, while transformers always computes as if they had these values."""
_FIXED_IN_SECTION = {"sparse_init_block": 0, "sparse_score_type": "max", "use_sparse_attention": True}


@lru_cache(maxsize=2**16)  # a load asks several times for each of the release's 23,000 names
def _released_name(name: str) -> str:
    for pattern, replacement in _RELEASED_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _sizes(config: PreTrainedConfig) -> Sizes:
    sizes = replace(grouped_sizes(config), rope=rotated_channels(config))  # transformers ignores `rotary_dim`
    if "sparse" in config.mlp_layer_types:
        experts, chosen = config.num_local_experts, config.num_experts_per_tok
        sizes = replace(sizes, experts=experts, experts_per_token=chosen, expert_width=config.intermediate_size)
    return sizes if _INDEXED in config.layer_types else sizes.without_indexers()


def _check_fixed(settings: Mapping[str, Any], fixed: Mapping[str, object]) -> None:
    for option, value in fixed.items():
        if settings.get(option, value) != value:
            raise UserError(
                f"longshard does not implement {option}={settings[option]!r}. transformers ignores it, and computes "
                f"as with {value!r}."
            )


def _check_config(config: PreTrainedConfig) -> None:
    _check_fixed(vars(config), _FIXED)
    check_layer_types(config.layer_types, _LAYER_TYPES)
    check_shared_heads(config, "num_key_value_heads", "num_attention_heads")
    if config.swiglu_limit <= 0:
        raise UserError(f"transformers clamps to swiglu_limit={config.swiglu_limit}. For no clamp, set a large number.")
    check_rotated_channels(config)
    if _INDEXED not in config.layer_types:
        return
    if config.index_n_heads != config.num_key_value_heads:
        raise UserError("Each key head has one head in the indexer, so index_n_heads must equal num_key_value_heads.")
    if config.index_head_dim < (rope := rotated_channels(config)):
        raise UserError(f"index_head_dim must be at least the {rope} channels that RoPE rotates.")
    if not 0 <= config.index_local_blocks <= config.index_topk_blocks:
        raise UserError(f"index_local_blocks must be from 0 to index_topk_blocks, {config.index_topk_blocks}.")


def _check_settings(settings: Mapping[str, Any]) -> None:
    _check_fixed(settings.get(_SPARSE_SECTION) or {}, _FIXED_IN_SECTION)
    if settings.get("hidden_act") != "silu":  # which transformers writes in its place
        _check_fixed(settings, {"hidden_act": "swigluoai"})


class _Spec(TextModelSpec):
    @override
    def layers(self, model: nn.Module) -> list[Layer]:
        """The block scales the routed experts' output, where in other types the router scales their weights."""
        layers = super().layers(model)
        for number, layer in enumerate(layers):
            if layer.moe is not None:
                scale = cast(float, layer.moe.block.routed_scaling_factor)
                layers[number] = layer._replace(moe=layer.moe._replace(routed_scale=scale))
        return layers


SPEC = _Spec(
    model_type="minimax_m3_vl_text",
    attention=NormedGroupedAttention,
    sizes=_sizes,
    lora_targets=("q_proj", "k_proj", "v_proj", "o_proj"),  # the first two are also the indexer's
    check_config=_check_config,
    check_settings=_check_settings,
    layer_parts={"MiniMaxM3VLDecoderLayer": LayerParts},
    unused_mask=lambda: dict.fromkeys(_LAYER_TYPES),
    routing_bias="e_score_correction_bias",
    fp32_modules=("mlp.gate",),
    forwards={"MiniMaxM3VLRMSNorm": offset_rms_norm},
    stores_experts_fused=True,
    prediction_prefixes=("mtp.", "model.mtp.", "language_model.mtp.", "language_model.model.mtp."),
    prediction=PredictionLayout(
        stored_prefixes=stored_under("{decoder}mtp.layers.0.", layer="transformer_layer.", norm="final_layernorm."),
        layer_settings={"layer_types": _INDEXED, "mlp_layer_types": "sparse"},
    ),
    nested_settings={
        "index_topk_blocks": (_SPARSE_SECTION, "sparse_topk_blocks"),
        "index_block_size": (_SPARSE_SECTION, "sparse_block_size"),
        "index_local_blocks": (_SPARSE_SECTION, "sparse_local_block"),
    },
    multimodal=Multimodal(
        model_type="minimax_m3_vl",
        stored_name=_released_name,
        split_keys={"gate_up_proj": ("gate_proj", "up_proj")},
    ),
)
