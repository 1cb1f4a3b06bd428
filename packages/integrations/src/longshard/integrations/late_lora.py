"""Add LoRA to a model that is already sharded, for TRL's argument `peft_config`."""

from copy import copy
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PreTrainedModel, TrainingArguments, set_seed

from longshard.dtensor import UserError
from longshard.fully_shard import load_into_param
from longshard.models.internal import named_tensors, packings_in, plain_name
from longshard.train import ParallelOptions, parallel_state
from longshard.train.internal import adapter_of, build, distribute, pack_frozen, reset_token_rows

from .settings import check_arguments, checked_model

if TYPE_CHECKING:
    from peft import LoraConfig


def prepared(model: nn.Module, args: TrainingArguments | None, lora: "LoraConfig | None") -> PreTrainedModel:
    """Return the model to train. The arguments are checked first, because an adapter makes `model` unusable."""
    checked = checked_model(model)
    if lora is None:
        return checked
    if args is not None:
        check_arguments(args, parallel_state(checked))
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as PEFT_TARGETS

    # As under TRL. For a type that peft lacks, the spec's targets serve.
    if not (getattr(lora, "target_modules", True) or lora.target_parameters):
        lora = copy(lora)
        lora.target_modules = list(PEFT_TARGETS.get(checked.config.model_type, ())) or None
    set_seed(TrainingArguments.seed if args is None else args.seed)  # as TRL does before it draws an adapter
    return with_adapter(checked, lora)


def with_adapter(model: PreTrainedModel, config: "LoraConfig") -> PreTrainedModel:
    """Return a new model with an adapter, which takes over the shards of `model` without copying them.

    FSDP cannot add parameters to its units, so the model is built and parallelized again. Every rank calls this.

    Args:
        model: A parallelized model without an adapter. It refuses all use afterwards.
        config: The adapter's settings.

    Raises:
        UserError: If the model has an adapter, or `parallelize` refuses this one.
    """
    state = parallel_state(model)
    if adapter_of(model):
        raise UserError("This model has an adapter already. Leave peft_config out to train that one.")
    changes: dict[str, Any] = {"activation_checkpointing": model.is_activation_checkpointing, "lora": config}
    options, packings = ParallelOptions(**state.keywords() | changes), packings_in(model)
    adapted = build(model.config, state.mesh, state.dtype, options)
    pack_frozen(adapted, packings)
    if trained := packings.keys() - packings_in(adapted).keys():
        raise UserError(
            f"{min(trained)} is quantized, so it cannot train. Pass the adapter to load_pretrained as lora."
        )
    distribute(adapted, state.mesh, options)
    tensors, buffers = dict(named_tensors(model)), dict(adapted.named_buffers())
    for name, tensor in named_tensors(adapted):
        if name in buffers:
            path, _, attribute = name.rpartition(".")
            setattr(adapted.get_submodule(path), attribute, tensors[plain_name(name)])
        elif tensor.is_meta:  # an adapter is not
            load_into_param(tensor, tensors[plain_name(name)])
    reset_token_rows(adapted)
    adapted.generation_config = model.generation_config
    new_state = parallel_state(adapted)
    new_state.freezer.hold(state.stage)  # to watch the parameters that have just left the meta device
    new_state.snapshot = state.snapshot
    new_state.routing_bias_moved, state.replaced = state.routing_bias_moved, True
    return adapted
