"""Qwen3.8-Flash-Next, the preview of Qwen4 with experts. It computes the same."""

from .qwen4_text import qwen4_spec

SPEC = qwen4_spec("qwen4_exp_text", "Qwen4ExpText")
