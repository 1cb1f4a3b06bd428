"""Qwen3: Llama's layers, with a norm on each head's query and key."""

from dataclasses import replace

from ..grouped import NormedGroupedAttention, grouped_spec, normed_grouped_sizes

SPEC = replace(grouped_spec("qwen3", NormedGroupedAttention, normed_grouped_sizes), rms_norm_class="Qwen3RMSNorm")
