"""Llama, and the models that reuse its type, such as SmolLM2."""

from dataclasses import replace

from ..attention.grouped import GroupedAttention, grouped_sizes, grouped_spec
from ..layers.parts import LayerParts

SPEC = replace(
    grouped_spec("llama", GroupedAttention, grouped_sizes),
    rms_norm_class="LlamaRMSNorm",
    layer_parts={"LlamaDecoderLayer": LayerParts},
)
