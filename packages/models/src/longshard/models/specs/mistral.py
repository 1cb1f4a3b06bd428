"""Mistral: Llama's layers, in some models with a sliding window."""

from dataclasses import replace

from ..attention.grouped import GroupedAttention, grouped_sizes, grouped_spec
from ..layers.parts import LayerParts

SPEC = replace(
    grouped_spec("mistral", GroupedAttention, grouped_sizes),
    rms_norm_class="MistralRMSNorm",
    layer_parts={"MistralDecoderLayer": LayerParts},
)
