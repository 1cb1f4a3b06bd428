"""Turn the LoRA flags into peft's config, and check it against the model."""

from copy import copy
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig, PreTrainedModel

from longshard.dtensor import UserError
from longshard.models import build_on_meta, spec_of
from longshard.models.internal import EXPERT_WEIGHTS, has_added_indexers, plain_name, ties_head
from longshard.train.internal import adapted_layers, add_lora
from longshard.train.stages import Stage

from .options import NO_PEFT

if TYPE_CHECKING:
    from peft import LoraConfig

_ALL_LINEAR = "all-linear"


def lora_config(rank: int | None, alpha: float | None, targets: str | None) -> "LoraConfig | None":
    """Return peft's config for the LoRA flags, or `None` without a rank."""
    if rank is None:
        return None
    if find_spec("peft") is None:
        raise UserError(NO_PEFT)
    from peft import LoraConfig

    names, settings = target_names(targets), dict[str, Any](r=rank, lora_alpha=alpha or 2 * rank)
    if names == [_ALL_LINEAR]:
        return LoraConfig(**settings, target_modules=_ALL_LINEAR)
    if _ALL_LINEAR in names:
        raise UserError(f"--lora-targets {_ALL_LINEAR} cannot be combined with other targets.")
    parameters = [name for name in names if f".{name}".endswith(EXPERT_WEIGHTS)]
    modules = [name for name in names if name not in parameters] if names else None
    return LoraConfig(**settings, target_modules=modules, target_parameters=parameters or None)


def target_names(targets: str | None) -> list[str]:
    """List the names in `--lora-targets`, sorted and each once."""
    return sorted({name for name in map(str.strip, (targets or "").split(",")) if name})


def with_token_rows(lora: "LoraConfig | None", config: PreTrainedConfig, ids: list[int]) -> "LoraConfig | None":
    """Return the adapter's config with these tokens' rows of the embedding and the head to train too."""
    if lora is None or not ids:
        return lora
    paths, lora = spec_of(config).paths, copy(lora)
    lora.trainable_token_indices = ids if ties_head(config) else {paths.embedding: ids, paths.head: ids}
    return lora


def check_lora(lora: "LoraConfig", config: PreTrainedConfig, stages: list[Stage]) -> PreTrainedModel:
    """Build the model on the meta device, add the adapters, and return it.

    Raises:
        UserError: If a stage would train nothing, or a target matches no module. peft ignores such a target, as long as
            another one matches.
    """
    add_lora(model := build_on_meta(config), lora, initialize=False)
    names = [f".{plain_name(name)}" for name, _ in adapted_layers(model)]
    for name, layer in adapted_layers(model):
        if own := getattr(layer, "parameter_name", None):  # peft also takes the names of the projections that it joins
            names += [f".{plain_name(name)}.{each}" for each in (own, *spec_of(config).expert_keys.get(own, ()))]
    targets = (
        [] if lora.target_modules == _ALL_LINEAR else [*(lora.target_modules or ()), *(lora.target_parameters or ())]
    )
    if unused := [target for target in targets if not any(name.endswith(f".{target}") for name in names)]:
        raise UserError(
            f"--lora-targets names {', '.join(sorted(unused))}, which this model does not have"
            + (
                " outside its added indexers. Those train in full, without adapters."
                if has_added_indexers(config)
                else "."
            )
        )
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    for stage in stages:
        if not any(map(stage.trains, trainable)):
            defaults = ", ".join(spec_of(config).lora_targets)
            raise UserError(f"Stage {stage} would train none of --lora-targets. The default targets are {defaults}.")
    return model
