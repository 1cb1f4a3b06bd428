"""`ModelSpec`: all that is particular to one model type."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from longshard.dsa import AttentionSteps, KeyPattern

from .sizes import Sizes


@dataclass(frozen=True, kw_only=True)
class ModulePaths:
    """Where a type keeps its modules. The defaults are the names that most of transformers uses."""

    decoder: str = "model"
    embedding: str = "model.embed_tokens"
    rotary: str = "model.rotary_emb"
    layers: str = "model.layers"
    head: str = "lm_head"

    attention: str = "self_attn"
    """Inside a layer, as are the next two."""
    mlp: str = "mlp"
    branch_starts: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    """The first module of each residual branch. While only the indexers train, backward stops at their inputs."""

    indexer: str = "indexer"
    """Inside attention. Its last part must be "indexer". A layer need not have one."""

    router: str = "gate"
    """Inside an MLP with experts, as are the next two. It returns its logits, its weights and the chosen experts."""
    experts: str = "experts"
    """Called with the tokens, the chosen experts and their weights. Its parameters' first dimension is the expert."""
    shared_experts: str = "shared_experts"


class MoE(NamedTuple):
    """The parts of a mixture of experts."""

    block: nn.Module
    router: nn.Module
    experts: nn.Module
    shared: nn.Module | None

    def route(self, hidden: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor, Tensor]:
        """Call the router with those of the block's arguments that it takes. A hash router takes the token ids."""
        taken = _parameter_names(type(self.router).forward)
        results = self.router(hidden, *args, **{name: value for name, value in kwargs.items() if name in taken})
        return cast(tuple[Tensor, Tensor, Tensor], results)

    def set_expert_count(self, count: int) -> None:
        """Tell the experts' module that its parameters now hold `count` experts, numbered from 0."""
        vars(self.experts)["num_experts"] = count


class Layer(NamedTuple):
    """The parts of a decoder layer."""

    module: nn.Module
    attention: nn.Module
    indexer: nn.Module | None
    moe: MoE | None
    pattern: KeyPattern | None = None


@cache
def _parameter_names(function: Callable[..., object]) -> set[str]:
    return set(inspect.signature(function).parameters)


def is_indexer(name: str) -> bool:
    """Whether a parameter or a module of this name belongs to an indexer."""
    return "indexer" in name.split(".")


def is_adapter(name: str) -> bool:
    """Whether a parameter of this name belongs to one of peft's LoRA adapters."""
    return ".lora_" in name


def prepared_mask() -> Tensor:
    """A mask of four dimensions, which transformers takes as prepared. It would otherwise build a square one."""
    return torch.empty(0, 0, 0, 0)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """How longshard runs, shards, adapts and stores one type of transformers model. `register` makes it known."""

    model_type: str
    """The `model_type` of its config."""
    attention: Callable[[nn.Module, Tensor, Any], AttentionSteps]
    """Makes one call's steps from an attention module, its input `[1, S, hidden]` and the rotary embedding's output."""
    sizes: Callable[[PreTrainedConfig], Sizes]
    lora_targets: tuple[str, ...]
    """The modules that get adapters by default, by the ends of their names."""
    check_config: Callable[[PreTrainedConfig], None] = lambda _config: None
    """Raises `UserError` for an option of this type that `attention` does not implement."""
    key_pattern: Callable[[nn.Module], KeyPattern | None] = lambda _attention: None
    """The window and the entries of an attention module. Without them, a query may see all of its document so far."""

    paths: ModulePaths = field(default_factory=ModulePaths)
    unused_mask: Callable[[], object] = prepared_mask
    """Makes an `attention_mask` that the decoder hands to its layers without building one."""
    shared_topk_argument: str | None = None
    """If layers share a selection: the keyword under which attention gets it. Attention then also returns it."""
    routing_bias: str | None = None
    """The name of the routers' buffer that `update_routing_bias` moves. A router may lack it."""
    routing_table: str | None = None
    """The name of the hash routers' buffer, `[vocabulary, experts per token]`, which lists each token's experts."""
    fp32_modules: tuple[str, ...] = ("indexer.weights_proj",)
    """The modules that no precision policy downcasts, by the ends of their names. They must cast their own inputs."""
    fp32_parameters: tuple[str, ...] = ()
    """Likewise, for the parameters that attention, or a module inside it, holds beside other modules."""
    block_diagonal_modules: tuple[str, ...] = ()
    """The subclasses of `nn.Linear` that are no plain matrix, and so cannot have LoRA's adapters."""
    weight_only_modules: tuple[str, ...] = ()
    """The projections that `attention` calls on the identity rather than on tokens, so LoRA's dropout cannot apply."""
    rms_norm_class: str | None = None
    """The name of its RMS norm's class, if that computes just what Llama's does. Training then keeps less for it."""
    forwards: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """By the name of a module's class: a cheaper `forward` for training, which takes the module first."""

    stores_indexers_apart: bool = False
    """Whether `convert` adds the indexers, which are then stored in the subfolder `indexer/`."""
    expert_keys: Mapping[str, tuple[str, ...]] = field(
        default_factory=lambda: {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    )
    """For each fused parameter of the experts, the projections that its rows become in each expert's own keys."""
    stores_experts_fused: bool = False
    """Whether exports keep those parameters whole, because transformers reads no key of one expert for this type."""
    stored_name: Callable[[str], str] = lambda name: name
    """Turns a tensor's name in memory into its key on disk. Other keys that transformers reads as it are read too."""
    prediction_prefixes: tuple[str, ...] = ()
    """How the keys of the layers for multi-token prediction begin. By default, those are numbered after the last."""

    def decoder(self, model: nn.Module) -> nn.Module:
        """The module that turns token ids into the last hidden states."""
        return model.get_submodule(self.paths.decoder)

    def embedding(self, model: nn.Module) -> nn.Embedding:
        return cast(nn.Embedding, model.get_submodule(self.paths.embedding))

    def rotary(self, model: nn.Module) -> nn.Module:
        return model.get_submodule(self.paths.rotary)

    def rotaries(self, model: nn.Module) -> list[nn.Module]:
        """The decoder's rotary embedding, and any that the layers have of their own."""
        kind = type(self.rotary(model))
        return [module for module in model.modules() if type(module) is kind]

    def head(self, model: nn.Module) -> nn.Linear:
        return cast(nn.Linear, model.get_submodule(self.paths.head))

    def layers(self, model: nn.Module) -> list[Layer]:
        """The decoder's layers, in order, each with its parts."""
        return [self._parts(layer) for layer in model.get_submodule(self.paths.layers).children()]

    def moes(self, model: nn.Module) -> list[MoE]:
        """The mixtures of experts, in the order of their layers."""
        return [layer.moe for layer in self.layers(model) if layer.moe is not None]

    def stays_fp32(self, module_name: str) -> bool:
        """Whether the module of this name is one of `fp32_modules`."""
        return module_name.endswith(self.fp32_modules)

    def fp32_parts(self, model: nn.Module) -> set[nn.Module]:
        """The model's `fp32_modules`. A tied head is none of them, since it has the embedding's dtype."""
        found = {module for name, module in model.named_modules() if self.stays_fp32(name)}
        head = self.head(model)
        return found - {head} if head.weight is self.embedding(model).weight else found

    def is_fp32_parameter(self, name: str) -> bool:
        """Whether the parameter of this name is one of `fp32_parameters`, or belongs to one of `fp32_modules`."""
        return name.endswith(self.fp32_parameters) or self.stays_fp32(name.rpartition(".")[0])

    def expert_projections(self, parameter_name: str) -> tuple[str, ...] | None:
        """The entry of `expert_keys` for a fused parameter of the routed experts; `None` for any other."""
        module, _, name = parameter_name.rpartition(".")
        return self.expert_keys.get(name) if module.endswith(f".{self.paths.experts}") else None

    def _parts(self, layer: nn.Module) -> Layer:
        paths, moe = self.paths, None
        attention, mlp = layer.get_submodule(paths.attention), layer.get_submodule(paths.mlp)
        if (experts := getattr(mlp, paths.experts, None)) is not None:
            moe = MoE(mlp, mlp.get_submodule(paths.router), experts, getattr(mlp, paths.shared_experts, None))
        indexer = reduce(
            lambda module, name: getattr(module, name, None), paths.indexer.split("."), cast(Any, attention)
        )
        return Layer(layer, attention, indexer, moe, self.key_pattern(attention))
