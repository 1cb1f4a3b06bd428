"""A LoRA adapter on its way out: as peft's folder, or as what merging adds to a weight."""

from copy import deepcopy
from pathlib import Path
from typing import cast

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from ..meshes import gathered
from ..models import stock
from ..models.lora import adapter_of, is_adapter
from .folders import written_whole


def export_adapter(model: PreTrainedModel, folder: str | Path, *, overwrite: bool = False) -> None:
    """Write a parallelized model's adapter so that `PeftModel.from_pretrained` loads it. Every rank calls this."""
    if (adapter := adapter_of(model)) is None:
        raise ValueError("This model has no adapter. Use export_pretrained.")
    name, config = adapter[0], deepcopy(adapter[1])
    config.base_model_name_or_path, config.inference_mode = model.name_or_path or None, True
    config.task_type = "CAUSAL_LM"
    with written_whole(model, folder, overwrite) as (group, partial):
        tensors = {}
        for key, parameter in model.named_parameters():
            if is_adapter(key):
                whole = gathered(parameter)
                if group.rank() == 0:
                    tensors[f"base_model.model.{key.replace(f'.{name}.weight', '.weight')}"] = whole.cpu()
        if group.rank() == 0:
            config.save_pretrained(str(partial))
            try:
                save_file(tensors, partial / "adapter_model.safetensors", {"format": "pt"})
            except SafetensorError as error:
                raise OSError(error) from error


def factors(layer: stock.LoraLinear) -> tuple[Tensor, Tensor]:
    """Whole, on every rank. Their product is what merging adds to the layer's weight."""
    ((name, scaling),) = layer.scaling.items()
    up, down = (gathered(cast(Tensor, half[name].weight)) for half in (layer.lora_B, layer.lora_A))
    wide = torch.promote_types(up.dtype, torch.float32)
    return up.to(wide) * scaling, down.to(wide)
