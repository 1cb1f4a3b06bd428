"""Qwen3: Llama's layers, with a norm on each head's query and key."""

from dataclasses import replace

from ..attention.grouped import NormedGroupedAttention, grouped_sizes, grouped_spec
from ..layers.parts import LayerParts

SPEC = replace(
    grouped_spec("qwen3", NormedGroupedAttention, grouped_sizes),
    rms_norm_class="Qwen3RMSNorm",
    layer_parts={"Qwen3DecoderLayer": LayerParts},
)
