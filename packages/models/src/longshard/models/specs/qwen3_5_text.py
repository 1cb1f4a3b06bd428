"""Qwen3.5, and the later dense models of that type. Three layers of linear attention come before each softmax layer."""

from ..attention.gated import inside_qwen, qwen_spec

SPEC = inside_qwen(qwen_spec("qwen3_5_text", "Qwen3_5", "Qwen3_5DecoderLayer"))
