"""Qwen3 with experts. It has no shared expert. Its router has no bias, and computes in the model's dtype."""

from dataclasses import replace

from transformers import PreTrainedConfig

from ..attention.grouped import NormedGroupedAttention, grouped_sizes, grouped_spec
from ..layers.parts import LayerParts
from ..sizes import Sizes


def _sizes(config: PreTrainedConfig) -> Sizes:
    return replace(
        grouped_sizes(config),
        experts=config.num_experts,
        experts_per_token=config.num_experts_per_tok,
        expert_width=config.moe_intermediate_size,
    )


SPEC = replace(
    grouped_spec("qwen3_moe", NormedGroupedAttention, _sizes),
    rms_norm_class="Qwen3MoeRMSNorm",
    layer_parts={"Qwen3MoeDecoderLayer": LayerParts},
)
