"""Llama, and the models that reuse its type, such as SmolLM2."""

from dataclasses import replace

from ..grouped import GroupedAttention, grouped_sizes, grouped_spec

SPEC = replace(grouped_spec("llama", GroupedAttention, grouped_sizes), rms_norm_class="LlamaRMSNorm")
