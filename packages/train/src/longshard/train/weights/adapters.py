"""A LoRA adapter on its way out: as peft's folder, or as what merging adds to a weight."""

from copy import deepcopy
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longshard.collectives import failing_together
from longshard.dtensor import UserError, mesh_device
from longshard.fully_shard import load_into_param, local_part
from longshard.fully_shard.boxes import boxes_of
from longshard.models.exporting import local_folder, write_generation_config, write_tokenizer
from longshard.models.folders import ADAPTER_WEIGHTS, export_folder
from longshard.models.parallel_writer import ShardedItem, write_together
from longshard.models.stored_tensors import named_tensors

from ..meshes import gathered
from ..parallel.lora import LoraLinear, adapter_of, modules_to_save, trained_base_weights, trains_under_lora
from ..parallel.state import parallel_state
from .pieces import Piece, holders_of


def export_adapter(
    model: PreTrainedModel,
    folder: str | Path,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    overwrite: bool = False,
    stop_at_end_of_turn: bool = True,
) -> None:
    """Write a parallelized model's adapter so that `PeftModel.from_pretrained` loads it. Every rank calls this.

    Indexers that `convert` has added are written whole, as peft's `modules_to_save`. vLLM ignores an adapter on
    `kv_b_proj`, which is a default target, so give it the merged model from `export_pretrained`.

    Args:
        model: A parallelized model with an adapter.
        folder: The first rank's counts. A kill leaves the old adapter, the new one, or a folder without a config.
        tokenizer: Saved beside the adapter, with the base model's generation settings.
        overwrite: Replace an adapter in `folder`, and leave its other files alone.
        stop_at_end_of_turn: Make generation stop on the tokens with which the tokenizer's chat template ends an answer.

    Raises:
        UserError: On every rank, if the model has no adapter, more than the adapter has changed, or the folder is not
            empty or not writable.
    """
    if (adapter := adapter_of(model)) is None:
        raise UserError("This model has no adapter. Use export_pretrained.")
    state = parallel_state(model)
    if changed := "the routing bias" if state.routing_bias_moved else next(iter(trained_base_weights(model)), None):
        raise UserError(
            f"Training has changed {changed}, which an adapter cannot hold: on the base model, it would compute "
            "something else. Use export_pretrained, which merges the adapter."
        )
    config = deepcopy(adapter[1])
    config.base_model_name_or_path, config.inference_mode = model.name_or_path or None, True
    config.task_type, config.modules_to_save = "CAUSAL_LM", modules_to_save(model)
    with export_folder(state.group, folder, overwrite, adapter=True) as hidden:
        with failing_together(state.group):
            if state.group.rank() == 0:
                config.save_pretrained(str(hidden))
                if tokenizer is not None:
                    write_tokenizer(tokenizer, hidden)
                    template = tokenizer if stop_at_end_of_turn else None
                    write_generation_config(model.config, hidden, local_folder(model.name_or_path), template)
        items = [_item(key, parameter) for key, parameter in _stored_parameters(model).items()]
        # peft reads only one file.
        write_together(state.group, mesh_device(state.mesh), hidden, [], {ADAPTER_WEIGHTS: items})


def _item(key: str, parameter: DTensor) -> ShardedItem:
    boxes, shape = boxes_of(parameter), tuple(parameter.shape)
    piece = Piece(key, key, shape, parameter, boxes.own, holders_of(boxes, None, 0, shape[0]))
    return ShardedItem(key, shape, parameter.dtype, piece.replicas, piece.local)


def read_adapter(model: PreTrainedModel, folder: Path) -> None:
    """Load what `export_adapter` wrote into a parallelized model that has such an adapter."""
    stored = load_file(folder / ADAPTER_WEIGHTS)
    for key, parameter in _stored_parameters(model).items():
        load_into_param(parameter, distribute_tensor(stored[key], parameter.device_mesh, parameter.placements))


def _stored_parameters(model: PreTrainedModel) -> dict[str, DTensor]:
    """What trains under LoRA, by its key in peft's file."""
    adapter = next(iter(model.peft_config))
    return {
        f"base_model.model.{name.replace(f'.{adapter}.weight', '.weight')}": tensor
        for name, tensor in named_tensors(model)
        if trains_under_lora(model, name) and isinstance(tensor, DTensor)
    }


def factors(layer: LoraLinear) -> tuple[Tensor, Tensor]:
    """This rank's rows of an adapter's B, scaled, and all of its A, on the host. Merging adds their product."""
    ((name, scaling),) = layer.scaling.items()
    up, down = (cast(Tensor, half[name].weight).detach() for half in (layer.lora_B, layer.lora_A))
    dtype = torch.promote_types(up.dtype, torch.float32)
    return local_part(up).to("cpu", dtype) * scaling, gathered(down).to("cpu", dtype)
