"""A model's dimensions, under names that are the same for every type."""

from dataclasses import dataclass, replace

from transformers import PreTrainedConfig


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What training and `longshard plan` need to know of a config. Widths count values for one token."""

    layers: int
    hidden: int
    vocabulary: int
    max_positions: int
    mlp: int
    """The inner width of a layer's MLP, where that has no experts."""

    heads: int
    key_heads: int
    """1 in latent attention, where all heads read one latent."""
    query: int
    """The width of all heads' queries together."""
    output: int
    """The width of all heads' outputs together."""
    keys: int
    """The width of all that a layer gathers for attention."""
    rope: int
    """How many channels of a head RoPE rotates."""
    norms: tuple[int, ...] = ()
    """The widths of the RMS norms inside attention."""
    latent: int = 0
    """The width of the compressed key and value; 0 without latent attention."""
    query_latent: int = 0
    output_latent: int = 0
    """The width between the two output projections, if there are two."""
    output_gate: bool = False
    """Whether a sigmoid gate multiplies each channel of the heads' outputs."""
    sinks: bool = False
    """Whether each head's softmax has one more logit, for a key without a value."""
    gated_norms: bool = False
    """Whether a sigmoid gate, in fp32, follows the norms before attention and before the experts."""
    fp32_head: bool = False
    """Whether the language-model head computes in fp32."""
    streams: int = 1
    """How many residual streams of `hidden` values pass from layer to layer."""
    mixes_streams: bool = False
    """Whether a matrix mixes them after each branch."""
    fp32_stream_sums: bool = False
    """Whether a branch's output is added to several streams in fp32."""
    window: int = 0
    """If not 0, a query sees only so many tokens, and earlier ones as compressed entries."""
    compress_rates: tuple[int, ...] = ()
    """With a window, for each layer: the tokens that make one entry, or 0 if it has no entries."""

    topk: int = 0
    """0, as are the next two, if the model has no indexers."""
    index_heads: int = 0
    index_dim: int = 0
    index_rate: int = 1
    """The tokens for each key that an indexer scores."""

    experts: int = 0
    """The routed experts of one layer; 0, as are the next three, if the type has none."""
    experts_per_token: int = 0
    expert_width: int = 0
    shared_width: int = 0
    """The inner width of a layer's shared experts together."""
    clamped_experts: bool = False
    """Whether the routed experts clamp both inputs of their activation."""

    def with_indexers(self, config: PreTrainedConfig) -> "Sizes":
        """These sizes, with the indexer settings that `config` has, if any."""
        if getattr(config, "index_topk", None) is None:
            return self
        return replace(self, topk=config.index_topk, index_heads=config.index_n_heads, index_dim=config.index_head_dim)
