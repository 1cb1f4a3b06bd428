"""LoRA, through peft. Its layers wrap the model's projections, so the rest of training needs no change for them.

Indexers that `convert` has added get no adapters. They have not been pretrained, so all of their weights train.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from longshard.dtensor import UserError
from longshard.models import build_on_meta, is_indexer, spec_of
from longshard.models.internal import (
    SCORE_HEAD,
    added_heads,
    has_added_indexers,
    is_adapter,
    prediction_layer_of,
    ties_head,
)
from longshard.moe.internal import gate_of_experts, unwrapped

from ..state import parallel_state
from .saved_modules import added_indexer_modules, checked_saved_modules, wrapped_copies
from .token_rows import add_token_rows, modules_with_token_rows, token_ids_by_module

if TYPE_CHECKING:
    from peft import LoraConfig

_IMPLEMENTED = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout", "init_lora_weights"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "modules_to_tie"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
}


class LoraLinear(nn.Module):
    """The attributes of peft's wrapper of a projection, or of a single parameter, that are used here."""

    base_layer: nn.Module
    lora_A: nn.ModuleDict
    lora_B: nn.ModuleDict
    scaling: dict[str, float]
    merged_adapters: list[str]
    reset_lora_parameters: Callable[[str, object], None]


def add_lora(model: PreTrainedModel, config: "LoraConfig", *, initialize: bool = True) -> None:
    """Add adapters in place, and freeze all else but added indexers and what `config` names to train.

    Args:
        model: A model that is not parallelized yet. It may be on the meta device.
        config: peft's config. Without any targets, it gets the `lora_targets` of the model's spec.
        initialize: Whether the adapters of a model on the meta device get their first values, on the host.

    Raises:
        UserError: If the model has an adapter, or `config` asks for what is not implemented.
    """
    if adapter_of(model):
        raise UserError("This model has an adapter already. Leave `lora` out to train that one.")
    config = deepcopy(config)
    config.inference_mode = False  # as an exported config has it
    _check_config(config)
    spec = spec_of(model.config)
    if not (config.target_modules or config.target_parameters):
        config.target_modules = list(spec.lora_targets)
    if SCORE_HEAD in added_heads(model.config) and hasattr(model, SCORE_HEAD):  # as peft does for a classifier
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), SCORE_HEAD]))
    token_indices, config.trainable_token_indices = config.trainable_token_indices, None
    token_ids = token_ids_by_module(model, token_indices) if token_indices else {}
    _exclude(config, _indexer_suffixes(model))
    if config.target_modules == "all-linear":  # Qwen4 joins its streams with projections after the last layer
        linears = [name for name, each in model.named_modules() if isinstance(each, nn.Linear)]
        _exclude(config, [*(name for name in linears if not spec.is_in_layer(name)), *spec.block_diagonal_modules])
    # The adapter is tried on a meta copy first, so that a refusal leaves the model as it was. There peft also shows
    # which modules it takes `modules_to_save` to name.
    _inject(config, trial := build_on_meta(model.config, prediction=prediction_layer_of(model) is not None))
    check_adapter(trial)
    saved = checked_saved_modules(trial)
    if both := token_ids.keys() & saved:
        raise UserError(f"{min(both)} is in modules_to_save and in trainable_token_indices. Choose one.")
    _exclude(config, saved)
    config.modules_to_save, config.ensure_weight_tying = None, False
    trainable = [p for module in added_indexer_modules(model).values() for p in module.parameters() if p.requires_grad]
    _inject(config, model)
    for parameter in (*trainable, *(p for name in saved for p in model.get_submodule(name).parameters())):
        parameter.requires_grad_()
    own = cast("LoraConfig", next(iter(model.peft_config.values())))
    own.modules_to_save, own.trainable_token_indices = saved or None, token_indices
    add_token_rows(model, token_ids)
    for _, layer in adapted_layers(model) if initialize else ():
        if base_weight(layer).is_meta:  # no file will fill them
            for adapter in (layer.lora_A, layer.lora_B):
                cast(nn.Linear, adapter.to_empty(device="cpu").float()["default"]).reset_parameters()
            layer.reset_lora_parameters("default", config.init_lora_weights)


def _inject(config: "LoraConfig", model: PreTrainedModel) -> None:
    from peft import inject_adapter_in_model

    try:
        with torch.device("meta") if model.device.type == "meta" else nullcontext():
            inject_adapter_in_model(deepcopy(config), model)
    except ValueError as error:
        raise UserError(f"peft cannot add this adapter. {error}") from error


def _exclude(config: "LoraConfig", names: list[str]) -> None:
    """Keep the modules whose names end so from getting adapters."""
    if names:
        excluded = config.exclude_modules or []
        is_pattern = isinstance(excluded, str)
        config.exclude_modules = rf"{excluded}|(.*\.)?({'|'.join(names)})" if is_pattern else [*excluded, *names]


def adopt_adapter(model: PreTrainedModel) -> None:
    """Bring a model that peft has adapted into the form that `add_lora` gives.

    peft has frozen the added indexers, and has put wrappers around the modules and the rows that train in full.
    """
    if (adapter := adapter_of(model)) is None:
        return
    (adapter_name, config), spec = adapter, spec_of(model.config)
    config.modules_to_save, config.ensure_weight_tying = checked_saved_modules(model) or None, False
    token_ids = token_ids_by_module(model, config.trainable_token_indices) if config.trainable_token_indices else {}
    layers = {name: cast(Any, model.get_submodule(name)).token_adapter for name in token_ids}
    for name, module in (wrapped_copies(model) | {name: layer.base_layer for name, layer in layers.items()}).items():
        model.set_submodule(name, module)
    if ties_head(model.config):
        spec.head(model).weight = spec.embedding(model).weight
    add_token_rows(model, token_ids)
    for name, module in modules_with_token_rows(model):
        module.lora_tokens.detach().copy_(layers[name].trainable_tokens_delta[adapter_name].detach())
    for module in added_indexer_modules(model).values():
        module.requires_grad_()


def upcast_trained(model: PreTrainedModel) -> None:
    """Keep what trains under LoRA in at least fp32. In the base weights' bf16, most updates would be rounded away."""
    for _, layer in adapted_layers(model):
        for adapter in (layer.lora_A, layer.lora_B):
            adapter.to(torch.promote_types(base_weight(layer).dtype, torch.float32))
    for module in added_indexer_modules(model).values() if adapter_of(model) else ():
        module.to(torch.promote_types(next(module.parameters()).dtype, torch.float32))


def modules_to_save(model: PreTrainedModel) -> list[str] | None:
    """Return the value of peft's `modules_to_save` that makes it load all that trains in full with the adapter."""
    return [*_indexer_suffixes(model), *_saved_modules(model)] or None


def _indexer_suffixes(model: PreTrainedModel) -> list[str]:
    return sorted({".".join(name.split(".")[-2:]) for name in added_indexer_modules(model)})


def _saved_modules(model: nn.Module) -> list[str]:
    """List the full names of the modules that the adapter's config has named to train in full."""
    adapter = adapter_of(model)
    return list(adapter[1].modules_to_save or ()) if adapter else []


def trains_under_lora(model: nn.Module, parameter_name: str) -> bool:
    """Whether a parameter is part of an adapter, or trains in full beside it. LoRA's checkpoints hold these."""
    if is_adapter(parameter_name) or parameter_name.rpartition(".")[0] in _saved_modules(model):
        return True
    return has_added_indexers(cast(PreTrainedConfig, model.config)) and is_indexer(parameter_name)


def trained_base_weights(model: nn.Module) -> list[str]:
    """List the base weights of a model with an adapter that the user has unfrozen, and that a stage has trained."""
    names = parallel_state(model).freezer.ever_trainable() if adapter_of(model) else []
    return [name for name in names if not trains_under_lora(model, name)]


def adapter_of(model: nn.Module) -> "tuple[str, LoraConfig] | None":
    """Return the name and the config of the model's one adapter, or `None` if it has none."""
    return next(iter(getattr(model, "peft_config", {}).items()), None)


def adapted_layers(model: nn.Module) -> Iterator[tuple[str, LoraLinear]]:
    """Yield the name and peft's wrapper of each projection or parameter that has an adapter."""
    return ((name, cast(LoraLinear, each)) for name, each in model.named_modules() if hasattr(each, "lora_A"))


def base_weight(layer: LoraLinear) -> Tensor:
    """Return the parameter that one of peft's wrappers adapts."""
    return unwrapped(layer).get_parameter(getattr(layer, "parameter_name", "weight"))


def check_adapter(model: PreTrainedModel) -> None:
    """Raise `UserError` for an adapter that would train, or be exported, differently than under peft."""
    spec, configs = spec_of(model.config), getattr(model, "peft_config", {})
    if len(configs) > 1:
        raise UserError(f"longshard trains one adapter, and this model has {', '.join(configs)}.")
    moes = spec.moes(model)
    experts = {moe.experts for moe in moes if gate_of_experts(moe.experts) and "forward" not in vars(moe.experts)}
    by_parameter = experts | {unwrapped(moe.router) for moe in moes}
    for name, layer in adapted_layers(model):
        base = unwrapped(layer)
        is_taken = base in by_parameter if hasattr(layer, "parameter_name") else isinstance(base, nn.Linear)
        if not (is_taken and spec.is_in_layer(name)):
            raise UserError(
                f"{name} cannot have this adapter. target_modules takes the layers' linear projections, and "
                "target_parameters takes the weights of routers and of transformers' own routed experts."
            )
        if name.endswith(spec.block_diagonal_modules):
            raise UserError(f"{name} is block-diagonal, and an adapter is not. Leave it out of the targets.")
        if is_indexer(name) and has_added_indexers(model.config):
            raise UserError(f"{name} is part of an added indexer, which trains in full. Leave it out of the targets.")
        # A recomputed layer skips the indexer, which would shift every later dropout mask.
        if (name.endswith(spec.weight_only_modules) or is_indexer(name)) and any(
            config.lora_dropout for config in configs.values()
        ):
            raise UserError(f"The input of {name} cannot drop out. Use lora_dropout=0, or leave it out of the targets.")
        if layer.merged_adapters:
            raise UserError(f"The adapter of {name} is merged, so it would not train. Unmerge it.")
    for config in configs.values():
        _check_config(config)
    checked_saved_modules(model)


def _check_config(config: "LoraConfig") -> None:
    from peft import LoraConfig

    if not isinstance(config, LoraConfig):
        raise UserError(f"longshard takes a peft.LoraConfig, not {type(config).__name__}.")
    if config.inference_mode:
        raise UserError("The adapter was loaded for inference, so it would not train. Load it with is_trainable=True.")
    plain = vars(LoraConfig())
    refused = [name for name, value in vars(config).items() if name not in _IMPLEMENTED and value != plain.get(name)]
    # The other initialisations read the base weights, or change them.
    if config.init_lora_weights not in (True, False, "gaussian"):
        refused.append("init_lora_weights")
    if refused := [name for name in refused if getattr(config, name)]:
        raise UserError(f"longshard does not implement LoRA with {refused[0]}={getattr(config, refused[0])!r}.")
