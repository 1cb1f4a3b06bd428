"""DeepSeek's latent attention (MLA) with its indexer. Ranks exchange the latents, and only the kernels expand them."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from longshard.dsa import LatentQueries
from longshard.dtensor import UserError

from ..rope import Angles, rotate_pairs
from ..sizes import Sizes, common_sizes
from ..spec import ModelSpec
from .checks import check_layer_types

Rotation = Callable[[Tensor, Angles], Tensor]


class _Indexer(nn.Module):
    """The attributes of transformers' module that are used here."""

    wq_b: nn.Linear
    wk: nn.Linear
    k_norm: nn.LayerNorm
    weights_proj: nn.Linear
    n_heads: int
    softmax_scale: float


class _Attention(nn.Module):
    """The attributes of transformers' module that are used here."""

    q_a_proj: nn.Linear
    q_a_layernorm: nn.Module
    q_b_proj: nn.Linear
    kv_a_proj_with_mqa: nn.Linear
    kv_a_layernorm: nn.Module
    kv_b_proj: nn.Linear
    o_proj: nn.Linear
    indexer: _Indexer
    num_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    scaling: float


class QueryProjections(NamedTuple):
    """The result of `LatentAttention.project_queries`. The letters in the shapes are as in `LatentAttention`."""

    latent: Tensor
    """The query latent after its norm, `[B, S, q_lora_rank]`. The indexer's queries are projected from it too."""
    heads: Tensor
    """The queries before RoPE, `[B, S, N, D + R]`. RoPE rotates the last `R` channels."""
    gate: Tensor | None = None
    """The logits of an output gate, `[B, S, N, V]`, or `None`. Their sigmoid multiplies the heads' outputs."""


class LatentAttention:
    """The `AttentionSteps` of one call of a latent attention module, such as DeepSeek-V3.2's.

    The module and its indexer must have DeepSeek-V3.2's attribute names. A subclass can override `project_queries` to
    compute the queries differently or to add an output gate, and `queries` to add sinks. The first three arguments are
    kept as attributes of the same names.

    In the shapes, `B` is the batch size (1 in training), `S` this rank's tokens, `N` the heads, `D` is
    `qk_nope_head_dim`, `R` is `qk_rope_head_dim`, and `V` is `v_head_dim`.

    Args:
        module: transformers' attention module.
        hidden: Its input, `[B, S, hidden size]`.
        angles: The rotary embedding's cosines and sines for these tokens, each `[B, S, R]`. A type without
            RoPE has `None`.
        rotate_indexer: Applies RoPE to the indexer's query or key. See `latent_spec`.
    """

    def __init__(self, module: nn.Module, hidden: Tensor, angles: Angles, rotate_indexer: Rotation) -> None:
        self.module = cast(_Attention, module)
        self.hidden = hidden
        self.angles = angles
        self._rotate_indexer = rotate_indexer

    def index_key(self) -> Tensor:
        """Return the indexer's key, `[B, S, 1, index_dim]`, computed from the detached input."""
        indexer = self.module.indexer
        key = indexer.wk(self.hidden.detach())
        key = indexer.k_norm(key.to(indexer.k_norm.weight.dtype)).to(key.dtype)  # a type may keep this norm in fp32
        return self._rotate_indexer(key[:, :, None], self.angles)

    def keys(self) -> list[Tensor]:
        """Return the normed latent `[B, S, 1, kv_lora_rank]`, and the rotary key `[B, S, 1, R]` after RoPE."""
        module = self.module
        joined = module.kv_a_proj_with_mqa(self.hidden)[:, :, None]
        latent, rope = joined.split([module.kv_lora_rank, module.qk_rope_head_dim], -1)
        return [module.kv_a_layernorm(latent).to(joined.dtype), self._rotate(rope)]

    def project_queries(self) -> QueryProjections:
        """Return the query latent and the queries before RoPE."""
        module = self.module
        latent = module.q_a_layernorm(module.q_a_proj(self.hidden))
        return QueryProjections(latent, module.q_b_proj(latent).unflatten(2, (module.num_heads, -1)))

    def queries(self) -> LatentQueries:
        """Return the queries after RoPE, with the matrices that expand the latent into each head's key and value."""
        module = self.module
        self.query_latent, heads, gate = self.project_queries()
        self._gate = None if gate is None else gate.sigmoid()
        query, query_rope = heads.split([module.qk_nope_head_dim, module.qk_rope_head_dim], -1)
        # The query is copied, because a view would make backward keep the unrotated rotary channels too.
        query, query_rope = query.contiguous(), self._rotate(query_rope)
        # The projection is called on an identity matrix to get its weight, so that adapters and hooks take effect.
        identity = torch.eye(module.kv_lora_rank, dtype=self.query_latent.dtype, device=query.device)
        expansions = module.kv_b_proj(identity).unflatten(1, (module.num_heads, -1))
        to_key, to_value = expansions.split([module.qk_nope_head_dim, module.v_head_dim], 2)
        return LatentQueries(query, query_rope, to_key, to_value, module.scaling)

    def index_query(self) -> tuple[Tensor, Tensor]:
        """Return the indexer's query `[B, S, index_heads, index_dim]` and its head weights `[B, S, index_heads]`."""
        indexer = self.module.indexer
        heads = indexer.wq_b(self.query_latent.detach()).unflatten(2, (indexer.n_heads, -1))
        query = self._rotate_indexer(heads, self.angles)
        weights = indexer.weights_proj(self.hidden.detach().to(indexer.weights_proj.weight.dtype))
        weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
        return query, weights * (indexer.softmax_scale * indexer.n_heads**-0.5)

    def output(self, heads: Tensor) -> Tensor:
        """Apply the output gate, if there is one, and the output projection.

        Args:
            heads: The heads' outputs, `[B, S, N, V]`.

        Returns:
            The attention module's output, `[B, S, hidden size]`.
        """
        gated = heads if self._gate is None else heads * self._gate
        output: Tensor = self.module.o_proj(gated.flatten(2))
        return output

    def _rotate(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous() if self.angles is None else rotate_pairs(tensor, self.angles)


def latent_spec(model_type: str, rotate_indexer: Rotation, steps: type[LatentAttention] = LatentAttention) -> ModelSpec:
    """Make the spec of a type that has DeepSeek-V3.2's layers and module names.

    Args:
        model_type: The `model_type` of its config.
        rotate_indexer: Called with the indexer's query or key, `[B, S, heads, index_dim]`, and the rotary embedding's
            output. It returns that tensor after RoPE. The usual ones are `rotate_halves` and `rotate_pairs`.
        steps: `LatentAttention` or a subclass of it.

    Returns:
        A spec with fp32 routers that have a routing bias, and with LoRA on the projections of attention and the
        indexer. Change it with `dataclasses.replace` where the type differs.
    """
    attention = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
    return ModelSpec(
        model_type=model_type,
        attention=partial(steps, rotate_indexer=rotate_indexer),
        sizes=latent_sizes,
        lora_targets=(*attention, "wq_b", "wk", "weights_proj"),
        check_config=_check_config,
        unused_mask=lambda: {"indexed_attention": None},
        routing_bias="e_score_correction_bias",
        fp32_modules=("mlp.gate", "indexer.weights_proj"),
        weight_only_modules=("kv_b_proj",),
    )


def latent_sizes(config: PreTrainedConfig) -> Sizes:
    """Read the sizes of a model with latent attention and experts.

    Args:
        config: A config with DeepSeek-V3.2's field names.

    Returns:
        Its sizes, with those of its indexers.
    """
    heads = config.num_attention_heads
    return Sizes(
        **common_sizes(config),
        heads=heads,
        key_heads=1,
        query=heads * (config.qk_nope_head_dim + config.qk_rope_head_dim),
        output=heads * config.v_head_dim,
        keys=config.kv_lora_rank + config.qk_rope_head_dim,
        rope=config.qk_rope_head_dim,
        latent=config.kv_lora_rank,
        experts=config.n_routed_experts if hasattr(config, "n_routed_experts") else config.num_local_experts,
        experts_per_token=config.num_experts_per_tok,
        expert_width=config.moe_intermediate_size,
    ).with_indexers(config)


def check_hybrid_config(config: PreTrainedConfig, layer_types: Collection[str]) -> None:
    """Check the config of a type that has latent attention between layers of linear attention."""
    check_layer_types(config.layer_types, layer_types)
    _check_heads(config)


def _check_heads(config: PreTrainedConfig) -> None:
    if config.num_key_value_heads != config.num_attention_heads:
        raise UserError("In latent attention, num_key_value_heads must equal num_attention_heads.")


def _check_config(config: PreTrainedConfig) -> None:
    _check_heads(config)
    if config.index_topk < 1:
        raise UserError(f"index_topk must be positive, not {config.index_topk}. Stage base attends to all keys.")
    if config.index_head_dim < config.qk_rope_head_dim:
        raise UserError(f"index_head_dim must be at least the {config.qk_rope_head_dim} channels that RoPE rotates.")
    if config.n_routed_experts < 1:
        raise UserError("n_routed_experts must be positive, also if no layer has experts.")
    if getattr(config, "indexer_types", ["full"])[0] != "full":
        raise UserError('The first layer has no earlier top-k to share: indexer_types must begin with "full".')
