"""A model's dimensions, under names that are the same for every type."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

from transformers import PreTrainedConfig

from longshard.dtensor import UserError

from .rope import rope_settings

_POOL_SIZE = ("index_pool_size", "indexer_compress_ratio", "index_kpool")
"""What `convert`, Qwen and GLM call the size of a pool."""


class CommonSizes(TypedDict):
    """The fields of `Sizes` that all configs have under the same names."""

    layers: int
    hidden: int
    vocabulary: int
    max_positions: int


def common_sizes(config: PreTrainedConfig) -> CommonSizes:
    """Read the sizes that every type's config names alike, as keyword arguments for `Sizes`."""
    # Qwen's model cards say to add YaRN, and to leave `max_position_embeddings` as it is.
    scaled = (rope for rope in rope_settings(config) if isinstance(rope.get("factor"), int | float))
    yarns = (rope for rope in scaled if rope["rope_type"] == "yarn")
    reached = (round(rope["factor"] * rope["original_max_position_embeddings"]) for rope in yarns)
    return CommonSizes(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        vocabulary=config.vocab_size,
        max_positions=max([config.max_position_embeddings, *reached]),
    )


def ties_head(config: PreTrainedConfig) -> bool:
    """Whether the model's head shares the embedding's weight."""
    return bool(config.tie_word_embeddings)


def topk_of(config: PreTrainedConfig) -> int:
    """Read a model's top-k, in tokens. The user may change it at any time, so it is checked each time."""
    name, tokens = topk_setting(config)
    if name != "index_topk" and hasattr(config, "index_topk"):
        raise UserError(f"A {config.model_type} model ignores index_topk. Delete it, and set {name}.")
    if type(count := getattr(config, name, None)) is not int or count < 1:
        raise UserError(f"{name} must be a positive integer, not {count!r}.")
    _check_whole_blocks(config, count * tokens)
    return count * tokens


def set_topk(config: PreTrainedConfig, topk: int) -> None:
    """Change how many keys a model's indexers select, from its next call on."""
    name, tokens = topk_setting(config)
    if type(topk) is not int:
        raise UserError(f"index_topk must be a positive integer, not {topk!r}.")
    _check_whole_blocks(config, topk)
    setattr(config, name, topk // tokens)


def topk_setting(config: PreTrainedConfig) -> tuple[str, int]:
    """Return the name of the config's setting for top-k, and the tokens in its unit. MiniMax-M3 counts blocks."""
    if hasattr(config, "index_topk_blocks"):
        return "index_topk_blocks", config.index_block_size
    return "indexer_budget" if hasattr(config, "indexer_budget") else "index_topk", 1


def _first_setting(config: PreTrainedConfig, *names: str) -> Any:
    """Return the first of these settings that the config has, or `None`. The types differ in their names."""
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def _check_whole_blocks(config: PreTrainedConfig, topk: int) -> None:
    for name, unit in {"index_block_size": "block", **dict.fromkeys(_POOL_SIZE, "pool")}.items():
        if type(size := getattr(config, name, 1)) is not int or size < 1:
            raise UserError(f"{name} must be a positive integer, not {size!r}.")
        if topk % size:
            raise UserError(f"Top-k counts tokens, so it must be a multiple of the {unit} size {size}, not {topk}.")


class LinearSizes(NamedTuple):
    """The dimensions of a hybrid model's linear attention.

    Attributes:
        heads: The number of value heads, each of which has a state.
        key_heads: The number of query and key heads.
        key_dim: The width of a key.
        value_dim: The width of a value.
        convolution: The number of tokens that the convolution spans.
        decays_by_channel: Whether each channel of a key has its own decay, and not only each head.
    """

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    convolution: int
    decays_by_channel: bool = False

    @property
    def channels(self) -> int:
        """The width of all queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """A model's dimensions, as training and `longshard plan` use them.

    A width is a number of values for one token. For a new type, start from `grouped_sizes` or `latent_sizes`, and
    change what differs with `dataclasses.replace`.
    """

    layers: int
    """The number of decoder layers."""
    hidden: int
    """The hidden size."""
    vocabulary: int
    """The number of token ids."""
    max_positions: int
    """The longest sequence that the config allows: `max_position_embeddings`, or as far as its YaRN reaches."""
    mlp: int = 0
    """The intermediate size of a dense MLP. It is optional, since the plan measures the MLP."""

    heads: int
    """The number of query heads."""
    key_heads: int
    """The number of key and value heads. It is 1 in latent attention, where all query heads read one latent."""
    query: int
    """The width of all heads' queries together."""
    output: int
    """The width of all heads' outputs together."""
    keys: int
    """The width of everything that ranks exchange for attention: all heads' keys and values, or their latent."""
    rope: int
    """How many channels of a head RoPE rotates."""
    latent: int = 0
    """The width of the latent that keys and values are expanded from, or 0 without latent attention."""
    sinks: bool = False
    """Whether each head has a sink: one more logit in its softmax, for a key without a value."""
    streams: int = 1
    """The number of residual streams, each of `hidden` values. It is more than 1 with hyper-connections."""
    window: int = 0
    """The tokens in the sliding window, or 0 without one. A query sees earlier tokens only as compressed entries."""
    linear: LinearSizes | None = None
    """The sizes of linear attention, if the type has such layers. The fields above are those of the other layers."""

    topk: int = 0
    """The number of keys that an indexer selects for each query, or 0 if the model has no indexers."""
    index_heads: int = 0
    """The number of an indexer's query heads, or 0 without indexers."""
    index_dim: int = 0
    """The head dimension of an indexer, or 0 without indexers."""
    index_rate: int = 1
    """The tokens per key that an indexer scores. It is more than 1 if the indexers select compressed entries."""
    block_size: int = 0
    """The keys in a block, if each key head selects whole blocks. It is 0 if the indexers select single keys."""
    local_blocks: int = 0
    """How many of the latest blocks are always selected, counting the query's own."""
    pool_size: int = 0
    """The tokens in a pool, if the indexers select pools for all heads together. `topk` then counts their tokens."""

    experts: int = 0
    """The number of routed experts in one layer, or 0 if the type has none."""
    experts_per_token: int = 0
    """The number of routed experts that each token goes to."""
    expert_width: int = 0
    """The intermediate size of one routed expert."""
    shared_width: int = 0
    """The intermediate size of a layer's shared experts together. It is optional, since the plan measures them."""

    @property
    def unit(self) -> str:
        """What the indexers select, such as "pools of 4". It is empty for single keys."""
        if self.block_size:
            return f"blocks of {self.block_size}"
        return f"pools of {self.pool_size}" if self.pool_size else ""

    @property
    def keys_per_choice(self) -> int:
        """How many consecutive keys an indexer selects at once: a block, a pool, or 1."""
        return self.block_size or self.pool_size or 1

    @property
    def selection(self) -> str:
        """What a query selects, in words, such as "top-k 2048 in pools of 4"."""
        return f"top-k {self.topk} in {self.unit}" if self.unit else f"top-k {self.topk}"

    def with_indexers(self, config: PreTrainedConfig) -> "Sizes":
        """Add the indexers' sizes from a config.

        Args:
            config: A config that may have `index_topk`, `index_n_heads` and `index_head_dim`. For blocks it also has
                `index_block_size` and `index_local_blocks`. Qwen's and GLM's names for pools are read too.

        Returns:
            A copy with the indexers' sizes filled in, or these sizes if the config has no indexers.

        Raises:
            UserError: If `index_topk` is not a positive integer, or is set for a model without indexers.
        """
        if (heads := _first_setting(config, "index_n_heads", "indexer_n_heads")) is None:
            if getattr(config, "index_topk", None) is not None:
                raise UserError("index_topk gives a model no indexers. Delete it, and run longshard convert.")
            return self
        return replace(
            self,
            topk=topk_of(config),
            index_heads=heads,
            index_dim=_first_setting(config, "index_head_dim", "indexer_head_dim"),
            block_size=getattr(config, "index_block_size", 0),
            local_blocks=getattr(config, "index_local_blocks", 0),
            pool_size=_first_setting(config, *_POOL_SIZE) or 0,
        )

    def without_indexers(self) -> "Sizes":
        """Return the sizes of a model whose config has indexers' settings, although no layer has an indexer."""
        return replace(self, topk=0, index_heads=0, index_dim=0)
