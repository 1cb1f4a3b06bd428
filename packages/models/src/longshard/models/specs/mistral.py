"""Mistral: Llama's layers. A model that uses its sliding window is refused."""

from dataclasses import replace

from ..grouped import GroupedAttention, grouped_sizes, grouped_spec

SPEC = replace(grouped_spec("mistral", GroupedAttention, grouped_sizes), rms_norm_class="MistralRMSNorm")
