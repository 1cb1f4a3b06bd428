"""Where the submodules of a model type are."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModulePaths:
    """The names of a model type's submodules, in the dotted form that `nn.Module.get_submodule` takes.

    The defaults are the names that most transformers models use. `print(model)` shows those of yours.
    """

    decoder: str = "model"
    """The path, from the causal LM, of the module that turns token ids into the last hidden states."""
    embedding: str = "model.embed_tokens"
    """The path, from the causal LM, of the token embedding."""
    rotary: str | None = "model.rotary_emb"
    """The path, from the causal LM, of the rotary embedding, or `None` in a type without RoPE."""
    layers: str = "model.layers"
    """The path, from the causal LM, of the list of decoder layers."""
    head: str = "lm_head"
    """The path, from the causal LM, of the language-model head. It must be an `nn.Linear` without a bias."""

    attention: str = "self_attn"
    """The path of the attention module inside a decoder layer."""
    linear_attention: str | None = None
    """The path that a layer's linear attention has instead, if it is not `attention`."""
    mlp: str = "mlp"
    """The path of the MLP, or of the mixture of experts, inside a decoder layer."""
    branch_starts: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    """The paths, inside a decoder layer, of the first module of each residual branch: usually the norms before
    attention and the MLP. `LayerParts` calls them."""

    ngrams: str | None = None
    """The name, inside a decoder layer, of Qwen4's module of n-gram embeddings. A layer may lack it."""

    indexer: str = "indexer"
    """The path of the indexer inside the attention module. Its last part must be "indexer". A layer may lack it."""

    router: str = "gate"
    """The path of the router inside a mixture of experts. The router must return its logits `[tokens, experts]`, and
    the weights and the indices of the chosen experts, each `[tokens, experts per token]`."""
    experts: str = "experts"
    """The name of the routed experts inside a mixture of experts. An MLP without this attribute counts as dense. The
    module is called with the tokens, the chosen experts' indices and their weights. Dimension 0 of each of its
    parameters must be the expert."""
    shared_experts: str = "shared_experts"
    """The name of the shared experts inside a mixture of experts, if it has any. Their output is added to that of the
    routed experts."""
    shared_gate: str | None = None
    """The name of the projection inside a mixture of experts whose sigmoid multiplies the shared experts' output."""
