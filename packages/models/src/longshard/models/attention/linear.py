"""The linear attention of the hybrid models: Qwen's Gated DeltaNet, and Kimi's Delta Attention (KDA)."""

from abc import ABC, abstractmethod
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN
from typing_extensions import override

from ..layers.cache_blocks import in_cache_blocks
from ..layers.rms_norm import scaled_to_length
from ..sizes import LinearSizes

LINEAR = "linear_attention"
"""The name of such a layer in a config's `layer_types`."""
DECAY_PARAMETERS = ("A_log", "dt_bias")
"""These set how fast a state decays. They stay in fp32, since a rounding error in that adds up along a document."""


class LinearAttention(ABC):
    """The `longshard.dsa.LinearSteps` of one call of a linear attention module.

    The module must have the depthwise convolution `conv1d`, without a bias, and the name of its activation in
    `activation`. A subclass supplies the projections. The arguments are kept as attributes of the same names.

    Args:
        module: transformers' linear attention module.
        hidden: Its input, `[B, S, hidden size]`.
    """

    def __init__(self, module: nn.Module, hidden: Tensor) -> None:
        self.module = cast(Any, module)
        self.hidden = hidden

    @abstractmethod
    def head_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the number and the width of the key heads, and those of the value heads."""

    def convolution_weight(self) -> Tensor:
        """Return the weight of `conv1d`, `[C, width]`. The module itself is not called."""
        return cast(Tensor, self.module.conv1d.weight[:, 0])

    def heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Apply the activation, and normalize the queries and the keys.

        Args:
            convolved: The convolution's result, `[B, S, C]`.

        Returns:
            The query and the key, each `[B, S, G, D]`, and the value, `[B, S, N, V]`.
        """
        (key_heads, width), (heads, value_width) = self.head_shapes()
        sizes, activation = [key_heads * width, key_heads * width, heads * value_width], ACT2FN[self.module.activation]

        def chain(convolved: Tensor) -> list[Tensor]:
            query, key, value = activation(convolved).split(sizes, 2)
            return [
                scaled_to_length(query.unflatten(2, (key_heads, width)), width**-0.5),
                scaled_to_length(key.unflatten(2, (key_heads, width)), 1.0),
                value.unflatten(2, (heads, value_width)),
            ]

        query, key, value = in_cache_blocks(chain, [convolved])
        return query, key, value


class GatedDeltaNet(LinearAttention):
    """Qwen3.5's linear attention, in which each head has one decay."""

    @override
    def head_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        module = self.module
        return (module.num_k_heads, module.head_k_dim), (module.num_v_heads, module.head_v_dim)

    def projections(self) -> Tensor:
        """Return the queries, keys and values before the convolution, side by side."""
        return cast(Tensor, self.module.in_proj_qkv(self.hidden))

    def logits(self) -> tuple[Tensor, Tensor]:
        """Return the projections that the decay and beta are made from, each `[B, S, N]`."""
        return self.module.in_proj_a(self.hidden), self.module.in_proj_b(self.hidden)

    def log_decay_and_beta(self) -> tuple[Tensor, Tensor]:
        """Return both, each `[B, S, N]`."""
        module, (decay, beta) = self.module, self.logits()
        return -module.A_log.float().exp() * softplus(decay.float() + module.dt_bias), beta.sigmoid()

    def gate(self) -> Tensor:
        """Return the output's gate before its activation, `[B, S, N, V]`."""
        return cast(Tensor, self.module.in_proj_z(self.hidden).unflatten(2, self.head_shapes()[1]))

    def output(self, heads: Tensor, gate: Tensor) -> Tensor:
        """Normalize and gate the heads, `[B, S, N, V]`, and project them to `[B, S, hidden size]`."""
        return cast(Tensor, self.module.out_proj(self.module.norm(heads, gate).flatten(2)))


class DeltaAttention(LinearAttention):
    """Kimi's and GLM's linear attention, in which each channel of a key has its own decay."""

    @override
    def head_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        shape = self.module.num_heads, self.module.head_dim
        return shape, shape

    def projections(self) -> Tensor:
        """Return the queries, keys and values before the convolution, side by side."""
        module = self.module
        return torch.cat([each(self.hidden) for each in (module.q_proj, module.k_proj, module.v_proj)], 2)

    def log_decay_and_beta(self) -> tuple[Tensor, Tensor]:
        """Return the log decay, `[B, S, N, D]`, and beta, `[B, S, N]`."""
        return self.module.forget_gate(self.hidden), self.module.b_proj(self.hidden).sigmoid()

    def gate(self) -> Tensor:
        """Return the output's gate before its activation, `[B, S, N, V]`."""
        module = self.module
        return cast(Tensor, module.g_b_proj(module.g_a_proj(self.hidden)).unflatten(2, self.head_shapes()[1]))

    def output(self, heads: Tensor, gate: Tensor) -> Tensor:
        """Normalize and gate the heads, `[B, S, N, V]`, and project them to `[B, S, hidden size]`."""
        return cast(Tensor, self.module.o_proj(self.module.o_norm(heads, gate).flatten(2)))


DELTA_TARGETS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
"""The projections of `DeltaAttention` that get LoRA adapters, besides `o_proj`."""
DELTA_CONVOLUTIONS = {"self_attn.conv1d": ("q_conv1d", "k_conv1d", "v_conv1d")}
"""The releases store the convolution of `DeltaAttention` as three."""


def delta_sizes(config: PreTrainedConfig) -> LinearSizes:
    """Read the sizes of `DeltaAttention` from Kimi's or GLM's config."""
    heads, width = config.linear_num_heads, config.linear_head_dim
    return LinearSizes(heads, heads, width, width, config.linear_conv_kernel_dim, decays_by_channel=True)
