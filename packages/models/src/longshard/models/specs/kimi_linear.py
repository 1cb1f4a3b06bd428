"""Kimi-Linear: Kimi's Delta Attention, between layers of latent attention that have neither RoPE nor an indexer."""

import re
from dataclasses import replace

from transformers import PreTrainedConfig
from typing_extensions import override

from ..attention.latent import LatentAttention, QueryProjections, check_hybrid_config, latent_sizes, latent_spec
from ..attention.linear import DECAY_PARAMETERS, DELTA_CONVOLUTIONS, DELTA_TARGETS, LINEAR, DeltaAttention, delta_sizes
from ..layers.parts import LayerParts
from ..layers.paths import ModulePaths
from ..layers.rms_norm import gated_rms_norm
from ..rope import unrotated
from ..sizes import Sizes

_LAYER_TYPES = (LINEAR, "full_attention")


class _Attention(LatentAttention):
    @override
    def project_queries(self) -> QueryProjections:
        """The release projects its queries directly, without a latent."""
        if self.module.q_a_proj is not None:
            return super().project_queries()
        heads = self.module.get_submodule("q_proj")(self.hidden).unflatten(2, (self.module.num_heads, -1))
        return QueryProjections(self.hidden, heads)


def _sizes(config: PreTrainedConfig) -> Sizes:
    return replace(latent_sizes(config), linear=delta_sizes(config))


def _stored_name(name: str) -> str:
    name = name.replace(".forget_gate.", ".")
    return re.sub(r"\.mlp\.(?=(experts|gate|shared_experts)\.)", ".block_sparse_moe.", name)


SPEC = replace(
    latent_spec("kimi_linear", unrotated, _Attention),
    linear_attention=DeltaAttention,
    sizes=_sizes,
    lora_targets=(*DELTA_TARGETS, "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"),
    check_config=lambda config: check_hybrid_config(config, _LAYER_TYPES),
    layer_parts={"KimiLinearDecoderLayer": LayerParts},
    paths=ModulePaths(rotary=None),
    unused_mask=lambda: dict.fromkeys(_LAYER_TYPES),
    fp32_parameters=DECAY_PARAMETERS,
    rms_norm_class="KimiLinearRMSNorm",
    forwards={"KimiLinearRMSNormGated": gated_rms_norm},
    expert_keys={"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
    split_keys=lambda _config: DELTA_CONVOLUTIONS,
    stored_name=_stored_name,
)
