"""Rewrite a grouped-query model that selects blocks as MiniMax-M3's text model.

MiniMax-M3 differs in three ways. Matrices make up for them only by powers of two, which round nothing in any dtype.

- Its norms store their gain minus 1, which in bf16 would round a small gain badly. So a gain keeps only its mantissa,
  from 1 to 2, and its sign and exponent move into the projections that read the norm.
- Its activation is `silu(gate) * (up + 1)`. `up` is made so large that the 1 vanishes, and `down` as much smaller.
- It normalizes each head's query and key. If the model does not, they are made so small that the norm's epsilon
  dominates. The norm is then linear, and its gain restores their size.
"""

from dataclasses import replace

import torch
from torch import Tensor
from transformers import MiniMaxM3VLTextConfig, PreTrainedConfig
from typing_extensions import override

from longshard.storage import Item

from .minimax import TOKEN_IDS, MiniMax
from .weights import Weights, joined, scaled, whole

_EXACT_TYPES = ("llama", "mistral", "qwen3")
_LACKING = {"qwen2": "biases", "qwen3_moe": "routers that take a softmax"}
_LARGE = 2.0**30
"""Beside this, 1 is lost even in fp32. The squares of activations that are this much larger still fit."""


class GroupedAsMiniMax(MiniMax):
    """A Llama, Mistral or Qwen3 that `convert` has given block indexers."""

    rewrites = True

    @override
    def obstacle(self) -> str | None:
        config = self.config
        lacking = _LACKING.get(config.model_type)
        if getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False):
            lacking = "biases"
        if lacking:
            return f"the only stock type that selects blocks is MiniMax-M3, which has no {lacking}"
        if config.model_type not in _EXACT_TYPES:
            return f"no stock sparse type is known to compute what {config.model_type} does"
        if config.hidden_act not in ("silu", "swish"):
            return f"the only stock type that selects blocks is MiniMax-M3, which has no {config.hidden_act} activation"
        if not self.sizes.block_size:
            return "no stock type selects single tokens for grouped queries. Convert with --block-size instead"
        return super().obstacle()

    @property
    @override
    def stream_scale(self) -> float:
        """mlx-lm's quantization flushes tiny weights to 0. With a large residual stream, no weight has to shrink."""
        return _LARGE if self.program == "mlx" else 1.0

    @property
    @override
    def _keeps_tie(self) -> bool:
        return super()._keeps_tie and self.stream_scale == 1

    @override
    def stock_config(self) -> PreTrainedConfig:
        config, sizes = self.config, self.sizes
        return MiniMaxM3VLTextConfig.from_dict(
            {key: getattr(config, key, None) for key in TOKEN_IDS}
            | dict.fromkeys(("intermediate_size", "dense_intermediate_size"), config.intermediate_size)
            | {
                "vocab_size": sizes.vocabulary,
                "hidden_size": sizes.hidden,
                "num_hidden_layers": sizes.layers,
                "num_attention_heads": sizes.heads,
                "num_key_value_heads": sizes.key_heads,
                "head_dim": sizes.rope,
                "rotary_dim": sizes.rope,
                "rope_parameters": dict(config.rope_parameters or {}) | {"partial_rotary_factor": 1.0},
                "max_position_embeddings": sizes.max_positions,
                "rms_norm_eps": config.rms_norm_eps * self.stream_scale**2,
                "tie_word_embeddings": self._keeps_tie,
                "mlp_layer_types": ["dense"] * sizes.layers,
                "swiglu_alpha": 1.0,
                "swiglu_limit": 1e30,
                "layer_types": ["indexed_attention"] * sizes.layers,
                "index_n_heads": sizes.index_heads,
                "index_head_dim": sizes.index_dim,
                "index_block_size": sizes.block_size,
                "index_topk_blocks": sizes.topk // sizes.block_size,
                "index_local_blocks": sizes.local_blocks,
            }
        )

    @override
    def rewrite(self, weights: Weights) -> Weights:
        embedding, norm, head = (weights[f"{name}.weight"] for name in ("model.embed_tokens", "model.norm", "lm_head"))
        items = [scaled(embedding, self.stream_scale)]
        for number in range(self.sizes.layers):
            items += self._layer(weights, f"model.layers.{number}.")
        if self._keeps_tie:  # the embedding cannot take this gain's exponents
            items.append(_norm(norm, whole(norm)))
        else:
            mantissas, powers = _split(norm)
            items += [mantissas, scaled(head, powers)]
        return {item.key: item for item in items}

    def _layer(self, weights: Weights, prefix: str) -> list[Item]:
        def weight(module: str) -> Item:
            return weights[f"{prefix}{module}.weight"]

        # The stream's scale is also in the epsilon that all norms share, so the input of each norm must have it.
        stream = self.stream_scale
        attention_norm, attention_powers = _split(weight("input_layernorm"))
        mlp_norm, mlp_powers = _split(weight("post_attention_layernorm"))
        head_norms = [f"{prefix}self_attn.{name}.weight" for name in ("q_norm", "k_norm")]
        if head_norms[0] in weights:
            head_scale, gains = stream, _balanced(*(whole(weights[key]) for key in head_norms))
        else:
            head_scale, gains = stream / _LARGE, _linear_gains(self.config.rms_norm_eps, self.sizes.rope)
        gate, up = scaled(weight("mlp.gate_proj"), mlp_powers), scaled(weight("mlp.up_proj"), mlp_powers * _LARGE)
        return [
            attention_norm,
            *(scaled(weight(f"self_attn.{side}_proj"), attention_powers * head_scale) for side in "qk"),
            *(_norm(replace(attention_norm, key=key), gain) for key, gain in zip(head_norms, gains, strict=True)),
            scaled(weight("self_attn.v_proj"), attention_powers),
            scaled(weight("self_attn.o_proj"), stream),
            *(scaled(weight(f"self_attn.indexer.{side}_proj"), attention_powers * stream) for side in "qk"),
            *(weight(f"self_attn.indexer.{side}_norm") for side in "qk"),
            mlp_norm,
            joined(f"{prefix}mlp.gate_up_proj.weight", [gate, up]),
            scaled(weight("mlp.down_proj"), stream / _LARGE),
        ]


def _norm(like: Item, gain: Tensor) -> Item:
    """Return the weight of a MiniMax norm with this gain, under the key and in the dtype of `like`."""
    return Item(like.key, tuple(gain.shape), like.dtype, (gain - 1).__getitem__)


def _split(norm: Item) -> tuple[Item, Tensor]:
    """Split a norm's gain into a norm with gains from 1 to 2, and factors that are 0 or signed powers of two."""
    gain = whole(norm)
    mantissas = 2 * gain.frexp().mantissa.abs().clamp_min(0.5)
    return _norm(norm, mantissas), gain / mantissas


def _in_bf16(gain: Tensor) -> Tensor:
    """Return the gain that a MiniMax norm has once its weight is rounded. A folder in fp32 may be loaded in bf16."""
    return (gain - 1).bfloat16().float() + 1


def _balanced(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Move a power of two between the gains of queries and keys, so that bf16 changes their products least.

    No projection follows these norms. The two channels that RoPE mixes must move together.
    """

    def products(left: Tensor, right: Tensor) -> Tensor:
        return left.view(len(left), 2, 1, -1) * right.view(len(right), 1, 2, -1)

    powers = torch.tensor([[2.0**exponent] for exponent in sorted(range(-10, 11), key=abs)])
    queries, keys = query * powers, key / powers
    errors = (products(_in_bf16(queries), _in_bf16(keys)) - products(queries, keys)).abs().sum((1, 2))
    best = powers[errors.argmin(0), 0].repeat(2)
    return query * best, key / best


def _linear_gains(eps: float, width: int) -> tuple[Tensor, Tensor]:
    """Return gains for the queries and the keys whose product undoes their shrinking, and survives bf16 best."""
    product = _LARGE**2 * eps
    queries = _in_bf16(product**0.5 * torch.linspace(1, 2, 256))
    keys = product / queries
    best = (_in_bf16(keys) / keys - 1).abs().argmin()
    return queries[best].repeat(width), keys[best].repeat(width)
