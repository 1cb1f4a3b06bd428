"""Every use of transformers' private names in this package."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightRenaming
from transformers.utils.hub import cached_file


def requested_kernels(config: PreTrainedConfig) -> dict[str, str | None]:
    """Return the attention and expert implementations that a config names, by their keys in `config.json`."""
    return {
        "attn_implementation": config._attn_implementation,
        "experts_implementation": config._experts_implementation,
    }


def is_checkpointed(layer: nn.Module) -> bool:
    """Whether transformers would run a module's `forward` under a checkpoint, when gradients are enabled."""
    return bool(getattr(layer, "gradient_checkpointing", False)) and layer.training


@contextmanager
def without_checkpoint(layer: nn.Module) -> Iterator[None]:
    """Turn off a decoder layer's activation checkpointing inside the context."""
    was, vars(layer)["gradient_checkpointing"] = layer.gradient_checkpointing, False
    try:
        yield
    finally:
        vars(layer)["gradient_checkpointing"] = was


def checkpoint_function(layer: nn.Module) -> Callable[..., Any]:
    """Return the function that transformers would checkpoint a layer with, once checkpointing is on."""
    return cast(Callable[..., Any], layer._gradient_checkpointing_func)


def optional_hub_file(name: str, file: str) -> Path | None:
    """Fetch a file of a hub model into the cache, if the model has it."""
    found = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def key_renamings(model_type: str) -> list[WeightRenaming]:
    """Return the rules by which transformers renames a type's stored keys when it loads them, in order."""
    return [rule for rule in get_checkpoint_conversion_mapping(model_type) or () if isinstance(rule, WeightRenaming)]


def inner_key_renamings(model_type: str) -> list[WeightRenaming]:
    """Return the `key_renamings` that also apply to a model inside another, where its keys keep their prefix."""
    return [rule for rule in key_renamings(model_type) if not isinstance(rule, PrefixChange)]


def renamed(key: str, renamings: list[WeightRenaming]) -> str:
    """Apply the result of `key_renamings` to a key."""
    for rule in renamings:
        key = rule.rename_source_key(key)[0]
    return key


def model_from_config(kind: type[PreTrainedModel], config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """Build a model of this class, as the `from_config` of an auto class would."""
    return cast(PreTrainedModel, kind._from_config(config, **options))


def follow_implementations(model: PreTrainedModel, inner: type[PreTrainedModel]) -> None:
    """Make a model take the implementations of attention and experts that the class of the model inside it does."""
    for name in ("_supports_sdpa", "_can_set_experts_implementation"):
        vars(model)[name] = getattr(inner, name)


def has_own_loss_function(model: nn.Module) -> bool:
    """Whether `model.loss_function` has been assigned to."""
    return hasattr(model, "_loss_function")
