"""Qwen4 with experts, and with n-gram embeddings before some layers."""

from .qwen4_text import qwen4_spec

SPEC = qwen4_spec("qwen4_moe_text", "Qwen4MoeText")
