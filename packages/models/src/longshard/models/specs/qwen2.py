"""Qwen2 and Qwen2.5: Llama's layers, with biases on the queries, keys and values."""

from dataclasses import replace

from ..attention.grouped import GroupedAttention, grouped_sizes, grouped_spec
from ..layers.parts import LayerParts

SPEC = replace(
    grouped_spec("qwen2", GroupedAttention, grouped_sizes),
    rms_norm_class="Qwen2RMSNorm",
    layer_parts={"Qwen2DecoderLayer": LayerParts},
)
