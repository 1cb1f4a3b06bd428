"""Qwen2 and Qwen2.5: Llama's layers, with biases on the queries, keys and values."""

from dataclasses import replace

from ..grouped import GroupedAttention, grouped_sizes, grouped_spec

SPEC = replace(grouped_spec("qwen2", GroupedAttention, grouped_sizes), rms_norm_class="Qwen2RMSNorm")
