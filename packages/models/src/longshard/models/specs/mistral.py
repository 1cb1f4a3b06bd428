"""Mistral: Llama's layers. With a sliding window, documents must fit into it."""

from dataclasses import replace

from ..grouped import GroupedAttention, grouped_sizes, grouped_spec

SPEC = replace(grouped_spec("mistral", GroupedAttention, grouped_sizes), rms_norm_class="MistralRMSNorm")
