"""Qwen3-Next: Qwen3.5's layers with experts. Linear attention has two fused projections, interleaved by key head."""

from dataclasses import replace

import torch
from torch import Tensor
from typing_extensions import override

from ..attention.gated import qwen_spec
from ..attention.linear import GatedDeltaNet


class _LinearAttention(GatedDeltaNet):
    @override
    def projections(self) -> Tensor:
        (key_heads, width), (heads, value_width) = self.head_shapes()
        values = heads // key_heads * value_width
        fused = self.module.in_proj_qkvz(self.hidden).unflatten(2, (key_heads, -1))
        *parts, gate = fused.split([width, width, values, values], 3)
        # The gate is copied, because a view would keep the other parts a second time.
        self._gate: Tensor = gate.contiguous().flatten(2).unflatten(2, (heads, value_width))
        return torch.cat([part.flatten(2) for part in parts], 2)

    @override
    def logits(self) -> tuple[Tensor, Tensor]:
        beta, decay = self.module.in_proj_ba(self.hidden).unflatten(2, (self.module.num_k_heads, 2, -1)).unbind(3)
        return decay.flatten(2), beta.flatten(2)

    @override
    def gate(self) -> Tensor:
        return self._gate


SPEC = replace(
    qwen_spec("qwen3_next", "Qwen3Next", "Qwen3NextDecoderLayer"),
    linear_attention=_LinearAttention,
    lora_targets=("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkvz", "out_proj"),
)
