"""Write a LoRA adapter as a folder that peft loads, and read such a folder back."""

from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longshard.collectives import failing_together
from longshard.dtensor import UserError
from longshard.fully_shard import load_into_param, local_part
from longshard.fully_shard.boxes import boxes_of
from longshard.models.exporting import local_folder, write_base_config, write_generation_config, write_tokenizer
from longshard.models.folders import ADAPTER_WEIGHTS, export_folder
from longshard.models.parallel_writer import ShardedItem, write_together
from longshard.models.stored_tensors import named_tensors

from ..meshes import gathered
from ..parallel.lora import LoraLinear, adapter_of, modules_to_save, trained_base_weights, trains_under_lora
from ..parallel.state import parallel_state
from .pieces import Piece, holders_of
from .values import WeightValues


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

    peft's format cannot hold a change of RoPE, such as that of `extend_context`. After one, the subfolder
    `base_config/` gets the config with which the base model must be loaded, and the adapter names no base model, so
    that no loader puts it on the unchanged one by itself.

    Args:
        model: A parallelized model with an adapter.
        folder: Where to write; only the first rank's value is used. If the process is killed, the folder holds the old
            adapter, the new one, or no config.
        tokenizer: A tokenizer to save beside the adapter, with the base model's generation settings.
        overwrite: Whether to replace an adapter in `folder`. Its other files are left alone.
        stop_at_end_of_turn: Whether generation also stops on the tokens with which the chat template ends an answer.

    Raises:
        UserError: On every rank, if the model has no adapter, more than the adapter has changed, or the folder is not
            empty or not writable.
    """
    if adapter_of(model) is None:
        raise UserError("This model has no adapter. Use export_pretrained.")
    moved = parallel_state(model).routing_bias_moved
    if changed := "the routing bias" if moved else next(iter(trained_base_weights(model)), None):
        raise UserError(
            f"Training has changed {changed}, which an adapter cannot hold: on the base model, it would compute "
            "something else. Use export_pretrained, which merges the adapter."
        )
    values = WeightValues.of(model)
    write_adapter(model, values, folder, tokenizer=tokenizer, overwrite=overwrite, add_stops=stop_at_end_of_turn)


def write_adapter(
    model: PreTrainedModel,
    values: WeightValues,
    folder: str | Path,
    *,
    tokenizer: PreTrainedTokenizerBase | None,
    overwrite: bool,
    add_stops: bool,
) -> None:
    """Do the work of `export_adapter`, with the weights that `values` reads. The model need not be parallelized."""
    group, base = values.group, local_folder(model.name_or_path)
    adapter = adapter_of(model)
    assert adapter is not None
    config = deepcopy(adapter[1])
    config.inference_mode, config.task_type, config.modules_to_save = True, "CAUSAL_LM", modules_to_save(model)
    with export_folder(group, folder, overwrite, adapter=True) as hidden:
        with failing_together(group):
            if group.rank() == 0:
                needs_other_config = base is not None and write_base_config(model.config, hidden, base)
                config.base_model_name_or_path = None if needs_other_config else model.name_or_path or None
                config.save_pretrained(str(hidden))
                if tokenizer is not None:
                    write_tokenizer(tokenizer, hidden)
                    write_generation_config(model.config, hidden, base, tokenizer if add_stops else None)
        items = [_item(values, key, *named) for key, named in _stored_parameters(model).items()]
        # peft reads only one file.
        write_together(group, values.device, hidden, [], {ADAPTER_WEIGHTS: items})


def _item(values: WeightValues, key: str, name: str, parameter: Tensor) -> ShardedItem:
    boxes, shape = boxes_of(parameter), tuple(parameter.shape)
    piece = Piece(key, name, shape, parameter, boxes.own, holders_of(boxes, None, 0, shape[0]))
    return ShardedItem(key, shape, parameter.dtype, piece.replicas, partial(values.read, piece))


def read_adapter(model: PreTrainedModel, folder: Path) -> None:
    """Load what `export_adapter` wrote into a parallelized model that has such an adapter."""
    stored = load_file(folder / ADAPTER_WEIGHTS)
    for key, (_, parameter) in _stored_parameters(model).items():
        sharded = cast(DTensor, parameter)
        load_into_param(sharded, distribute_tensor(stored[key], sharded.device_mesh, sharded.placements))


def _stored_parameters(model: PreTrainedModel) -> dict[str, tuple[str, Tensor]]:
    """Map each key of peft's file to the name and the parameter that it holds."""
    adapter = next(iter(model.peft_config))
    return {
        f"base_model.model.{name.replace(f'.{adapter}.weight', '.weight')}": (name, tensor)
        for name, tensor in named_tensors(model)
        if trains_under_lora(model, name) and isinstance(tensor, nn.Parameter)
    }


def lora_factors(layer: LoraLinear) -> tuple[Tensor, Tensor]:
    """Return this rank's rows of an adapter's scaled B, and all of its A, on the host. Merging adds `B @ A`."""
    ((name, scaling),) = layer.scaling.items()
    up, down = (cast(Tensor, half[name].weight).detach() for half in (layer.lora_B, layer.lora_A))
    dtype = torch.promote_types(up.dtype, torch.float32)
    whole_down = gathered(down) if isinstance(down, DTensor) else down
    return local_part(up).to("cpu", dtype) * scaling, whole_down.to("cpu", dtype)
