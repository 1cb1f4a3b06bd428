"""LoRA, through peft. Its layers wrap the stock projections, and so work under everything else as they are."""

from collections.abc import Iterator
from copy import deepcopy
from typing import TYPE_CHECKING, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from . import stock

if TYPE_CHECKING:
    from peft import LoraConfig

ATTENTION = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
INDEXER = ("wq_b", "wk", "weights_proj")

_IMPLEMENTED = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
}


def add_lora(model: PreTrainedModel, config: "LoraConfig") -> None:
    """Freezes all else. Without `target_modules`, every projection of attention and of the indexers gets an adapter."""
    from peft import inject_adapter_in_model

    if adapter_of(model):
        raise ValueError("This model has an adapter already. Leave `lora` out to train that one.")
    config = deepcopy(config)
    config.inference_mode = False  # as an exported config has it
    _check_config(config)
    config.target_modules = config.target_modules or [*ATTENTION, *INDEXER]
    with torch.device("meta"):
        rehearsal = type(model)(model.config)  # so that a refusal leaves the model as it was
    for each in (rehearsal, model):
        inject_adapter_in_model(deepcopy(config), each)
        check_adapter(each)
    for _, layer in adapted_layers(model):
        if layer.base_layer.weight.is_meta:  # no file will fill them
            for adapter in (layer.lora_A, layer.lora_B):
                cast(nn.Linear, adapter.to_empty(device="cpu").float()["default"]).reset_parameters()
            layer.reset_lora_parameters("default", config.init_lora_weights)


def widen_adapters(model: nn.Module) -> None:
    """peft makes them in the base weights' dtype, and in bf16 most updates would be rounded away."""
    for _, layer in adapted_layers(model):
        for adapter in (layer.lora_A, layer.lora_B):
            adapter.to(torch.promote_types(layer.base_layer.weight.dtype, torch.float32))


def adapter_of(model: nn.Module) -> "tuple[str, LoraConfig] | None":
    """The name and the config of the model's one adapter."""
    return next(iter(getattr(model, "peft_config", {}).items()), None)


def adapted_layers(model: nn.Module) -> Iterator[tuple[str, stock.LoraLinear]]:
    return ((name, cast(stock.LoraLinear, each)) for name, each in model.named_modules() if hasattr(each, "lora_A"))


def is_adapter(parameter_name: str) -> bool:
    return ".lora_" in parameter_name


def check_adapter(model: nn.Module) -> None:
    """Refuses what would train, or be exported, differently than under peft."""
    configs = getattr(model, "peft_config", {})
    if len(configs) > 1:
        raise ValueError(f"longshard trains one adapter, and this model has {', '.join(configs)}.")
    for name, layer in adapted_layers(model):
        if not isinstance(layer.base_layer, nn.Linear) or not name.startswith("model.layers."):
            raise ValueError(
                f"{name} cannot have an adapter: only the layers' linear projections can, and no router or routed "
                'expert. Name the other MLPs in full, as in ["mlp.down_proj", "shared_experts.down_proj"].'
            )
        # One is called on the identity, and a recomputed layer skips the others, which would shift every later mask.
        if name.endswith(("kv_b_proj", *INDEXER)) and any(config.lora_dropout for config in configs.values()):
            raise ValueError(
                f"The input of {name} cannot drop out. Use lora_dropout=0, or leave it out of the targets."
            )
        if layer.merged_adapters:
            raise ValueError(f"The adapter of {name} is merged, so it would not train. Unmerge it.")
    for config in configs.values():
        _check_config(config)


def _check_config(config: "LoraConfig") -> None:
    from peft import LoraConfig

    if not isinstance(config, LoraConfig):
        raise ValueError(f"longshard takes a peft.LoraConfig, not {type(config).__name__}.")
    if config.inference_mode:
        raise ValueError("The adapter was loaded for inference, so it would not train. Load it with is_trainable=True.")
    plain = vars(LoraConfig())
    refused = [name for name, value in vars(config).items() if name not in _IMPLEMENTED and value != plain.get(name)]
    # The other ways to begin read the base weights, or change them.
    refused += ["init_lora_weights"] * (config.init_lora_weights not in (True, False, "gaussian"))
    if refused := [name for name in refused if getattr(config, name)]:
        raise ValueError(f"longshard does not implement LoRA with {refused[0]}={getattr(config, refused[0])!r}.")
