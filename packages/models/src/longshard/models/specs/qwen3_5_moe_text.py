"""Qwen3.5 with experts. The shared expert has a gate, and the router has no bias."""

from ..attention.gated import inside_qwen, qwen_spec

SPEC = inside_qwen(qwen_spec("qwen3_5_moe_text", "Qwen3_5Moe", "Qwen3_5MoeDecoderLayer"))
