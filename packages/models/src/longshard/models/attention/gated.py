"""What Qwen's hybrids share: Gated DeltaNet, and grouped-query attention with an output gate that may select pools."""

from dataclasses import replace
from typing import cast

from torch import Tensor, nn
from transformers import PreTrainedConfig
from typing_extensions import override

from longshard.dsa import GroupedQueries, PooledQueries, Pools

from ..layers.parts import LayerParts
from ..layers.paths import ModulePaths
from ..layers.prediction import PredictionLayout, stored_under
from ..layers.rms_norm import gated_rms_norm, offset_rms_norm
from ..multimodal import Multimodal, TextModelSpec, inside
from ..rope import rotate_halves, rotated_channels
from ..sizes import LinearSizes, Sizes
from ..spec import ModelSpec
from .checks import check_layer_types, check_rotated_channels, check_shared_heads
from .grouped import NormedGroupedAttention, grouped_sizes, normed
from .linear import DECAY_PARAMETERS, LINEAR, GatedDeltaNet
from .pool_indexer import pool_index_heads, pool_index_key, pool_index_query, pool_index_rows

_LAYER_TYPES = (LINEAR, "full_attention", "indexed_attention")
QWEN_PREDICTION_NAMES = {"layer": "layers.0.", "enorm": "pre_fc_norm_embedding.", "hnorm": "pre_fc_norm_hidden."}
QWEN_PATHS = ModulePaths(
    linear_attention="linear_attn", shared_experts="shared_expert", shared_gate="shared_expert_gate"
)


class GatedAttention(NormedGroupedAttention):
    """Each head's rows of `q_proj` are its query, and then the logits of a gate on its output."""

    @override
    def query_heads(self) -> Tensor:
        query, gate = self.module.q_proj(self.hidden).unflatten(2, (-1, 2, self.module.head_dim)).unbind(3)
        self._gate: Tensor = gate.sigmoid()
        # The query is copied, because a view would make backward keep the gate's logits too.
        return normed(self.module.q_norm, query.contiguous())

    @override
    def queries(self) -> GroupedQueries | PooledQueries:
        queries = GroupedQueries(rotate_halves(self.query_heads(), self.angles), self.module.scaling)
        return PooledQueries(queries, pools.size) if (pools := _pools(self.module)) else queries

    @override
    def index_key(self) -> Tensor:
        self._index_heads = pool_index_heads(self.module.indexer, self.hidden.detach())
        return pool_index_rows(self._index_heads, self.angles)

    def pool_index(self, groups: Tensor, _positions: Tensor) -> Tensor:
        """Turn groups of the rows from `index_key` into one key for each pool."""
        return pool_index_key(self.module.indexer, groups)

    @override
    def index_query(self) -> tuple[Tensor, Tensor]:
        return pool_index_query(self.module.indexer, self._index_heads, self.angles)

    @override
    def output(self, heads: Tensor) -> Tensor:
        return super().output(heads * self._gate)


def qwen_spec(model_type: str, class_prefix: str, layer_class: str) -> ModelSpec:
    """Make the spec of a hybrid with Qwen3.5's layers. `class_prefix` begins the names of its norms' classes."""
    return ModelSpec(
        model_type=model_type,
        attention=GatedAttention,
        linear_attention=GatedDeltaNet,
        sizes=qwen_sizes,
        lora_targets=("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj"),
        check_config=_check_config,
        key_pattern=_pools,
        layer_parts={layer_class: LayerParts},
        paths=QWEN_PATHS,
        unused_mask=lambda: dict.fromkeys(_LAYER_TYPES),
        fp32_parameters=DECAY_PARAMETERS,
        forwards={f"{class_prefix}RMSNorm": offset_rms_norm, f"{class_prefix}RMSNormGated": gated_rms_norm},
        stores_indexers_apart=True,
        added_pool_size=4,
        prediction_prefixes=("mtp.",),
        prediction=PredictionLayout(
            stored_prefixes=stored_under("mtp.", **QWEN_PREDICTION_NAMES, eh_proj="fc.", norm="norm."),
            layer_settings={"layer_types": "full_attention"},
        ),
    )


def inside_qwen(spec: ModelSpec) -> TextModelSpec:
    """Describe the multimodal folder in which Qwen releases a text model. Its experts are stored fused."""
    outer = spec.model_type.removesuffix("_text")
    return inside(spec, Multimodal(model_type=outer, stores_experts_fused=True))


def qwen_sizes(config: PreTrainedConfig) -> Sizes:
    """Read the sizes of any of Qwen's hybrids."""
    heads = config.linear_num_value_heads, config.linear_num_key_heads
    linear = LinearSizes(
        *heads, config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    )
    sizes = replace(grouped_sizes(config), rope=rotated_channels(config), linear=linear)
    if experts := getattr(config, "num_experts", 0):
        chosen, width = config.num_experts_per_tok, config.moe_intermediate_size
        sizes = replace(sizes, experts=experts, experts_per_token=chosen, expert_width=width)
    return sizes.without_indexers() if set(config.layer_types) == {LINEAR} else sizes


def _pools(attention: nn.Module) -> Pools | None:
    indexer = getattr(attention, "indexer", None)
    return None if indexer is None else Pools(cast(int, indexer.compress_ratio))


def _check_config(config: PreTrainedConfig) -> None:
    check_layer_types(config.layer_types, _LAYER_TYPES)
    check_shared_heads(config, "num_key_value_heads", "num_attention_heads")
    check_shared_heads(config, "linear_num_key_heads", "linear_num_value_heads")
    check_rotated_channels(config)
