"""Llama's grouped-query attention, with the indexer that `convert` adds."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, cast

from torch import Tensor, nn
from transformers import PreTrainedConfig

from longshard.dsa import BlockQueries, GroupedQueries, Queries, SlidingWindow
from longshard.dtensor import UserError

from ..rope import Angles, rotate_halves
from ..sizes import Sizes, common_sizes
from ..spec import ModelSpec
from .block_indexer import block_index_key, block_index_query
from .checks import check_layer_types, check_shared_heads
from .indexer import Indexer


class _Attention(nn.Module):
    """The attributes of transformers' module that are used here."""

    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    o_proj: nn.Linear
    q_norm: nn.Module
    k_norm: nn.Module
    indexer: Indexer
    config: PreTrainedConfig
    layer_idx: int
    head_dim: int
    scaling: float


class GroupedAttention:
    """The `AttentionSteps` of one call of a grouped-query attention module, such as Llama's.

    The module must have the projections `q_proj`, `k_proj`, `v_proj` and `o_proj`, and the attributes `head_dim` and
    `scaling`. RoPE rotates the first half of each head's channels with the second. For a type that treats its queries
    or keys differently before RoPE, override `query_heads` and `key_heads`. The arguments are kept as attributes of the
    same names.

    In the shapes, `B` is the batch size (1 in training), `S` this rank's tokens, `N` the query heads, `G` the key and
    value heads, and `D` the head dimension.

    Args:
        module: transformers' attention module.
        hidden: Its input, `[B, S, hidden size]`.
        angles: The rotary embedding's cosines and sines for these tokens, each `[B, S, D]`.
    """

    def __init__(self, module: nn.Module, hidden: Tensor, angles: Angles) -> None:
        self.module = cast(_Attention, module)
        self.hidden = hidden
        self.angles = angles

    @property
    def block_size(self) -> int:
        """The keys in a block if the module's indexer selects blocks, and otherwise 0."""
        return getattr(getattr(self.module, "indexer", None), "block_size", 0)

    def query_heads(self) -> Tensor:
        """Return the queries before RoPE, `[B, S, N, D]`."""
        return self._heads(self.module.q_proj)

    def key_heads(self) -> Tensor:
        """Return the keys before RoPE, `[B, S, G, D]`."""
        return self._heads(self.module.k_proj)

    def index_key(self) -> Tensor:
        """Return the indexer's key, `[B, S, 1, index_dim]`, computed from the detached input."""
        if self.block_size:
            return block_index_key(self.module.indexer, self.hidden.detach(), self.angles)
        return self.module.indexer.key(self.hidden.detach(), self.angles)

    def keys(self) -> list[Tensor]:
        """Return the keys after RoPE and the values, each `[B, S, G, D]`."""
        key, value = rotate_halves(self.key_heads(), self.angles), self._heads(self.module.v_proj)
        return [key, value]

    def queries(self) -> Queries:
        """Return the queries after RoPE, `[B, S, N, D]`, together with the softmax scale."""
        return self.as_queries(rotate_halves(self.query_heads(), self.angles))

    def as_queries(self, query: Tensor) -> GroupedQueries | BlockQueries:
        """Join a query with the softmax scale, in the form that the indexer's selection needs.

        Args:
            query: The finished query, `[B, S, N, D]`.
        """
        scale = self.module.scaling
        return BlockQueries(query, scale, self.block_size) if self.block_size else GroupedQueries(query, scale)

    def index_query(self) -> tuple[Tensor, Tensor]:
        """Return the indexer's query `[B, S, index_heads, index_dim]` and its head weights `[B, S, index_heads]`."""
        if self.block_size:
            return block_index_query(self.module.indexer, self.hidden.detach(), self.angles)
        return self.module.indexer.query(self.hidden.detach(), self.angles)

    def output(self, heads: Tensor) -> Tensor:
        """Apply the output projection.

        Args:
            heads: The heads' outputs, `[B, S, N, D]`.

        Returns:
            The attention module's output, `[B, S, hidden size]`.
        """
        output: Tensor = self.module.o_proj(heads.flatten(2))
        return output

    def _heads(self, projection: nn.Module) -> Tensor:
        heads: Tensor = projection(self.hidden).unflatten(2, (-1, self.module.head_dim))
        return heads


class NormedGroupedAttention(GroupedAttention):
    """Grouped-query attention with an RMS norm on each head's query and key, as in Qwen3.

    It takes the arguments of `GroupedAttention`. The module must also have the norms `q_norm` and `k_norm`.
    """

    def query_heads(self) -> Tensor:
        """Return the queries after `q_norm` and before RoPE, `[B, S, N, D]`."""
        return normed(self.module.q_norm, super().query_heads())

    def key_heads(self) -> Tensor:
        """Return the keys after `k_norm` and before RoPE, `[B, S, G, D]`."""
        return normed(self.module.k_norm, super().key_heads())


def normed(norm: nn.Module, heads: Tensor) -> Tensor:
    """Apply a norm, and keep the dtype. Under autocast, its weight would upcast queries and keys, but not values."""
    return cast(Tensor, norm(heads)).to(heads.dtype)


def grouped_spec(
    model_type: str, attention: type[GroupedAttention], sizes: Callable[[PreTrainedConfig], Sizes]
) -> ModelSpec:
    """Make the spec of a type that has Llama's layers and module names.

    Args:
        model_type: The `model_type` of its config.
        attention: `GroupedAttention` or a subclass of it.
        sizes: Reads the model's `Sizes` from its config. For a type without experts, this is usually `grouped_sizes`.

    Returns:
        A spec that follows the config's sliding window, lets `convert` add indexers, and puts LoRA on attention's four
        projections. Change it with `dataclasses.replace` where the type differs.
    """
    return ModelSpec(
        model_type=model_type,
        attention=attention,
        sizes=sizes,
        lora_targets=("q_proj", "k_proj", "v_proj", "o_proj"),
        check_config=_check_config,
        key_pattern=_sliding_window,
        stores_indexers_apart=True,
    )


def grouped_sizes(config: PreTrainedConfig) -> Sizes:
    """Read the sizes of a model with grouped-query attention and no experts.

    Args:
        config: A config with Llama's field names.

    Returns:
        Its sizes, with those of the indexers if `convert` has added any.
    """
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return Sizes(
        **common_sizes(config),
        heads=heads,
        key_heads=key_heads,
        query=heads * head_dim,
        output=heads * head_dim,
        keys=2 * key_heads * head_dim,
        rope=head_dim,
    ).with_indexers(config)


def _declared(config: PreTrainedConfig, name: str) -> Any:
    """Return a setting, or `None` if the config's class does not declare it. transformers would then not read it."""
    return getattr(config, name) if any(field.name == name for field in fields(config)) else None


def configured_window(config: PreTrainedConfig) -> int | None:
    """Return the sliding window that a config gives any of its layers."""
    kinds = _declared(config, "layer_types")
    window: int | None = _declared(config, "sliding_window")
    return window if kinds is None or "sliding_attention" in kinds else None


def _sliding_window(module: nn.Module) -> SlidingWindow | None:
    attention = cast(_Attention, module)
    window, kinds = configured_window(attention.config), _declared(attention.config, "layer_types")
    if window is None or (kinds is not None and kinds[attention.layer_idx] != "sliding_attention"):
        return None
    return SlidingWindow(window)


def _check_config(config: PreTrainedConfig) -> None:
    window = configured_window(config)
    known = {"full_attention"} if window is None else {"full_attention", "sliding_attention"}
    check_layer_types(_declared(config, "layer_types") or (), known)
    if window is not None and window < 1:
        raise UserError(f"sliding_window must be positive, not {window}.")
    check_shared_heads(config, "num_key_value_heads", "num_attention_heads")
