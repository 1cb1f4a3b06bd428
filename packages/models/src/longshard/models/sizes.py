"""A model's dimensions, under names that are the same for every type."""

from dataclasses import dataclass, replace
from typing import TypedDict

from transformers import PreTrainedConfig

from longshard.dtensor import UserError

from .rope import rope_settings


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
    return ("index_topk_blocks", config.index_block_size) if hasattr(config, "index_topk_blocks") else ("index_topk", 1)


def _check_whole_blocks(config: PreTrainedConfig, topk: int) -> None:
    if type(size := getattr(config, "index_block_size", 1)) is not int or size < 1:
        raise UserError(f"index_block_size must be a positive integer, not {size!r}.")
    if topk % size:
        raise UserError(f"Top-k counts tokens, so it must be a multiple of the block size {size}, not {topk}.")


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

    experts: int = 0
    """The number of routed experts in one layer, or 0 if the type has none."""
    experts_per_token: int = 0
    """The number of routed experts that each token goes to."""
    expert_width: int = 0
    """The intermediate size of one routed expert."""
    shared_width: int = 0
    """The intermediate size of a layer's shared experts together. It is optional, since the plan measures them."""

    def with_indexers(self, config: PreTrainedConfig) -> "Sizes":
        """Add the indexers' sizes from a config.

        Args:
            config: A config that may have `index_topk`, `index_n_heads` and `index_head_dim`. For blocks it also has
                `index_block_size` and `index_local_blocks`.

        Returns:
            A copy with the indexers' sizes filled in, or these sizes if the config has no indexers.

        Raises:
            UserError: If `index_topk` is not a positive integer, or is set for a model without indexers.
        """
        if getattr(config, "index_n_heads", None) is None:
            if getattr(config, "index_topk", None) is not None:
                raise UserError("index_topk gives a model no indexers. Delete it, and run longshard convert.")
            return self
        return replace(
            self,
            topk=topk_of(config),
            index_heads=config.index_n_heads,
            index_dim=config.index_head_dim,
            block_size=getattr(config, "index_block_size", 0),
            local_blocks=getattr(config, "index_local_blocks", 0),
        )
