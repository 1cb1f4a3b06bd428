"""`ModelSpec`, which describes everything that is specific to one model type."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from longshard.dsa import AttentionSteps, BlockSelector, LinearSteps, PoolSelector, Selector
from longshard.dsa.internal import Pattern
from longshard.dtensor import UserError
from longshard.moe import MoE
from longshard.moe.internal import adapters_of, unwrapped

from .layers.ngrams import NGrams
from .layers.parts import LayerParts
from .layers.paths import ModulePaths
from .layers.prediction import PREDICTION, PlainLayer, PredictionLayout, prediction_layer_of
from .sizes import Sizes

EXPERT_WEIGHTS = (".experts.gate_up_proj", ".experts.down_proj")
"""How the names of the routed experts' weights end, in every type. peft takes them as `target_parameters`."""


class Layer(NamedTuple):
    """The submodules of one decoder layer, as `ModelSpec.layers` finds them.

    Attributes:
        module: The decoder layer itself.
        attention: Its attention module, which may be one of linear attention.
        indexer: Its indexer, or `None` if the layer is dense or reuses an earlier layer's selection.
        moe: Its mixture of experts, or `None` if it has a dense MLP.
        pattern: Its sliding window, with or without compressed entries, or its pools. It is `None` if attention and
            the indexer have a key for every earlier token of a document.
        is_linear: Whether its attention is linear.
        ngrams: The n-gram embeddings that it adds to its input, or `None`.
    """

    module: nn.Module
    attention: nn.Module
    indexer: nn.Module | None
    moe: MoE | None
    pattern: Pattern = None
    is_linear: bool = False
    ngrams: NGrams | None = None


def is_indexer(name: str) -> bool:
    """Tell whether a parameter or a module belongs to an indexer.

    Args:
        name: Its dotted name, as `named_parameters` or `named_modules` gives it.

    Returns:
        Whether one part of the name is "indexer".
    """
    return "indexer" in name.split(".")


def is_head_weighting(name: str) -> bool:
    """Whether an indexer's parameter of this name computes the heads' weights, and not the query or the key."""
    return ".weights_proj." in name


def is_adapter(name: str) -> bool:
    """Whether a parameter of this name belongs to one of peft's LoRA adapters."""
    return ".lora_" in name


def plain_name(name: str) -> str:
    """Return the name that a module or a tensor has without peft's wrappers."""
    return name.replace(".base_layer", "")


def prepared_mask() -> Tensor:
    """Return an empty 4-D mask. transformers passes a 4-D mask on as it is, and so builds no `[S, S]` one."""
    return torch.empty(0, 0, 0, 0)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Describes how longshard runs, shards, adapts and stores one type of transformers model.

    Most specs start from `grouped_spec` or `latent_spec`, and change a few fields with `dataclasses.replace`. Pass the
    result to `register`.

    longshard replaces the `forward` of the causal LM, of attention, of the layers that have `layer_parts` and, under
    expert parallelism, of the mixtures of experts. Anything else that those methods do, such as scaling the logits, is
    left out, so refuse such options in `check_config`. The decoder and its layers must pass their extra keyword
    arguments on to attention.
    """

    model_type: str
    """The `model_type` in the model's `config.json`."""
    attention: Callable[[nn.Module, Tensor, Any], AttentionSteps]
    """Called as `attention(module, hidden, angles)` each time an attention module runs, and returns the
    `longshard.dsa.AttentionSteps` of that call. `module` is transformers' attention module, `hidden` is its input `[B,
    S, hidden size]`, and `angles` is the rotary embedding's output. It is usually a subclass of `GroupedAttention` or
    `LatentAttention`."""
    sizes: Callable[[PreTrainedConfig], Sizes]
    """Reads the model's `Sizes` from its config."""
    lora_targets: tuple[str, ...]
    """The suffixes of the names of the modules that get LoRA adapters by default."""
    check_config: Callable[[PreTrainedConfig], None] = lambda _config: None
    """Called with the model's config. It raises `UserError` for an option that this spec does not implement."""
    linear_attention: Callable[[nn.Module, Tensor], LinearSteps] | None = None
    """In a hybrid type, it takes the place of `attention` for the modules that have a `conv1d`. It is called as
    `linear_attention(module, hidden)`, and returns the `longshard.dsa.LinearSteps` of that call."""
    key_pattern: Callable[[nn.Module], Pattern] = lambda _attention: None
    """Returns an attention module's `SlidingWindow`, `KeyPattern` or `Pools`. With `None`, attention and the indexer
    have a key for every earlier token of a document."""
    selector: Callable[[int], Selector] = Selector
    """Called with top-k, and returns the `longshard.dsa.Selector` that chooses each query's keys. A model whose
    `Sizes` have a `block_size` or a `pool_size` uses `longshard.dsa.BlockSelector` or `PoolSelector` instead."""
    layer_parts: Mapping[str, type[LayerParts]] = field(default_factory=dict)
    """Maps the name of the decoder layers' class to `LayerParts` or a subclass of it, which splits their `forward` at
    attention. A layer of another class runs its own `forward`, and so cannot run in chunks."""

    paths: ModulePaths = field(default_factory=ModulePaths)
    """The names of the model's submodules."""
    unused_mask: Callable[[], object] = prepared_mask
    """Returns the `attention_mask` that the decoder is called with. longshard never reads it. It must be a value that
    the decoder passes on as it is, instead of building a mask of `[S, S]`."""
    shared_topk_argument: str | None = None
    """For a type whose layers reuse an earlier layer's top-k indices, the keyword argument in which attention receives
    them. Attention then also returns them, as its third result."""
    caches_latents: bool = False
    """Whether transformers' attention caches exactly the two tensors of `LatentAttention.keys`, and calls its indexer
    as DeepSeek-V3.2's does. `from_pretrained` then reads the selected latents alone."""
    routing_bias: str | None = None
    """The name of the routers' buffer, `[experts]`, that `update_routing_bias` updates. Routers without it are
    skipped."""
    routing_table: str | None = None
    """The name of the hash routers' buffer, `[vocabulary, experts per token]`, which lists the experts of each token
    id. Its values are checked when the model is loaded."""
    fp32_modules: tuple[str, ...] = ("indexer.weights_proj",)
    """The suffixes of the names of the modules that stay in fp32 under every precision policy and in exports. Except
    for the language-model head, they must upcast their own inputs."""
    fp32_parameters: tuple[str, ...] = ()
    """The suffixes of the names of single parameters inside attention that stay in fp32, such as sinks."""
    block_diagonal_modules: tuple[str, ...] = ()
    """The suffixes of the names of the `nn.Linear` subclasses that are not a plain matmul. LoRA is refused on them."""
    weight_only_modules: tuple[str, ...] = ()
    """The suffixes of the names of the projections that `attention` calls on an identity matrix, to get their weights,
    and not on tokens. LoRA's dropout is refused on them."""
    rms_norm_class: str | None = None
    """The name of the type's RMS norm class, if it computes exactly what `LlamaRMSNorm` does. Training then uses an
    implementation that saves less for backward."""
    forwards: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Maps the name of a module's class to a function that replaces its `forward` in training, to save time or memory.
    The function's first argument is the module."""

    stores_indexers_apart: bool = False
    """Whether transformers' model has no indexers, so that `convert` adds them and stores them in the subfolder
    `indexer/`. `convert` needs Llama's module names for that."""
    added_pool_size: int = 0
    """If `convert` adds Qwen4's indexers to this type, the tokens in their pools."""
    expert_keys: Mapping[str, tuple[str, ...]] = field(
        default_factory=lambda: {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    )
    """Maps each fused parameter of the routed experts to the projections that it is stored as. An expert's rows are
    split evenly among them, in this order, under the keys `<experts module>.<expert>.<projection>.weight`."""
    stores_experts_fused: bool = False
    """Whether exports keep the experts' parameters fused. Set it if transformers cannot load this type from one key for
    each expert."""
    split_keys: Callable[[PreTrainedConfig], Mapping[str, tuple[str, ...]]] = lambda _config: {}
    """Returns, by the suffix of a module's name, the modules beside it that its weight is stored as. The rows are split
    among them as `torch.chunk` does, in this order."""
    stored_name: Callable[[str], str] = lambda name: name
    """Turns a tensor's name in `state_dict()` into its key in the safetensors files. Loading also accepts the other
    spellings that transformers accepts."""
    prediction_prefixes: tuple[str, ...] = ()
    """The prefixes of the stored keys that belong to layers for multi-token prediction. Without any, such layers
    are expected to be numbered after the last decoder layer."""
    prediction: PredictionLayout | None = None
    """Describes the first of those layers, if the type has one that can train."""
    quantized_modules: tuple[str, ...] = (
        *("q_proj", "k_proj", "v_proj", "o_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"),
        *("wq_b", "wk", "mlp.gate_proj", "shared_experts.gate_proj", "shared_expert.gate_proj", "up_proj", "down_proj"),
    )
    """The suffixes of the names of the projections that an FP8 release quantizes, besides the routed experts."""
    factor_suffix: str = ".weight_scale_inv"
    """What takes the place of `.weight` in the key of a quantized weight's scale factors."""
    scale_format: str | None = None
    """The `scale_fmt` in an FP8 release's `quantization_config`. With "ue8m0", the factors are powers of two."""
    released_as: Literal["bf16", "fp8", "fp4"] = "bf16"
    """The format of the routed experts in the type's best-known release. With "fp4", its projections are in FP8, and
    servers expect that of every quantized folder whose `expert_dtype` does not say otherwise."""

    def decoder(self, model: nn.Module) -> nn.Module:
        """Return the module of a causal LM that turns token ids into the last hidden states."""
        return model.get_submodule(self.paths.decoder)

    def embedding(self, model: nn.Module) -> nn.Embedding:
        """Return the module at `paths.embedding`."""
        return cast(nn.Embedding, model.get_submodule(self.paths.embedding))

    def rotary(self, model: nn.Module) -> nn.Module | None:
        """Return the module at `paths.rotary`, if the type has one."""
        return None if self.paths.rotary is None else model.get_submodule(self.paths.rotary)

    def rotaries(self, model: nn.Module) -> list[nn.Module]:
        """Return the decoder's rotary embedding, and any others of its class inside the layers."""
        kind = type(self.rotary(model))
        return [module for module in model.modules() if type(module) is kind]

    def head(self, model: nn.Module) -> nn.Linear:
        """Return the module at `paths.head`."""
        return cast(nn.Linear, model.get_submodule(self.paths.head))

    def layers(self, model: nn.Module) -> list[Layer]:
        """Return each decoder layer with its submodules, in order. That of a prediction layer comes last."""
        layers = list(model.get_submodule(self.paths.layers).children())
        if (prediction := prediction_layer_of(model)) is not None:
            layers.append(prediction.layer)
        return [self._submodules(layer) for layer in layers]

    def is_in_layer(self, name: str) -> bool:
        """Tell whether the module or the tensor of this dotted name lies in one of `layers`."""
        return name.startswith((f"{self.paths.layers}.", f"{PREDICTION}.layer."))

    def attention_of(self, layer: nn.Module) -> nn.Module:
        """Return a decoder layer's attention module, of either kind."""
        linear = self.paths.linear_attention
        return layer.get_submodule(linear if linear and hasattr(layer, linear) else self.paths.attention)

    def moes(self, model: nn.Module) -> list[MoE]:
        """Return the mixture of experts of each layer that has one, in order."""
        return [layer.moe for layer in self.layers(model) if layer.moe is not None]

    def parts(self, layer: nn.Module) -> LayerParts | None:
        """Return a decoder layer's parts, or `None` if it has none or other code has replaced its `forward`."""
        if isinstance(layer, PlainLayer):
            return LayerParts(layer, replace(self.paths, branch_starts=ModulePaths.branch_starts))
        kind, forward = type(layer), type(layer).forward
        is_replaced = "forward" in vars(layer) or forward.__module__ != kind.__module__
        parts = self.layer_parts.get(kind.__name__)
        return None if parts is None or is_replaced else parts(layer, self.paths)

    def make_selector(self, sizes: Sizes) -> Selector:
        """Return the selector of a model with these sizes."""
        if not (sizes.block_size or sizes.pool_size):
            return self.selector(sizes.topk)
        if self.selector is not Selector:
            raise UserError(f"The selector of this {self.model_type} spec takes single keys, not blocks or pools.")
        if sizes.pool_size:
            return PoolSelector(sizes.topk, sizes.pool_size)
        return BlockSelector(sizes.topk, sizes.block_size, sizes.local_blocks)

    def stays_fp32(self, name: str) -> bool:
        """Tell whether the module of this dotted name matches `fp32_modules`."""
        return name.endswith(self.fp32_modules)

    def fp32_parts(self, model: nn.Module) -> set[nn.Module]:
        """Return the modules that match `fp32_modules`, except for a tied head, which has the embedding's dtype."""
        found = {module for name, module in model.named_modules() if self.stays_fp32(name)}
        head = self.head(model)
        return found - {head} if head.weight is self.embedding(model).weight else found

    def is_fp32_parameter(self, name: str) -> bool:
        """Tell whether the parameter of this dotted name matches `fp32_parameters`, or its module `fp32_modules`."""
        return name.endswith(self.fp32_parameters) or self.stays_fp32(name.rpartition(".")[0])

    def expert_projections(self, name: str) -> tuple[str, ...] | None:
        """Return the `expert_keys` of the parameter of this dotted name, or `None` if it is no routed experts'."""
        module, _, own_name = name.rpartition(".")
        return self.expert_keys.get(own_name) if module.endswith(f".{self.paths.experts}") else None

    def _submodules(self, layer: nn.Module) -> Layer:
        paths, moe = self.paths, None
        attention, mlp = self.attention_of(layer), layer.get_submodule(paths.mlp)
        if (experts := getattr(mlp, paths.experts, None)) is not None:
            shared, gate = (getattr(mlp, name or "", None) for name in (paths.shared_experts, paths.shared_gate))
            router, adapters = mlp.get_submodule(paths.router), adapters_of(experts)
            moe = MoE(mlp, router, unwrapped(experts), shared, shared_gate=gate, adapters=adapters)
        indexer = reduce(
            lambda module, name: getattr(module, name, None), paths.indexer.split("."), cast(Any, attention)
        )
        is_linear = self.linear_attention is not None and hasattr(attention, "conv1d")
        pattern, ngrams = None if is_linear else self.key_pattern(attention), getattr(layer, paths.ngrams or "", None)
        return Layer(layer, attention, indexer, moe, pattern, is_linear, None if ngrams is None else NGrams(ngrams))
