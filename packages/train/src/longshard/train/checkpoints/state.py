"""A run's tensors, under names that depend on neither the mesh nor the stage."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load
from torch.optim import Optimizer

from longshard.dtensor import get_device_handle
from longshard.fully_shard import local_part

from ..models.lora import adapter_of, is_adapter


def collect(model: nn.Module, optimizer: Optimizer, device_type: str) -> dict[str, Tensor]:
    """`model/NAME`, `optimizer/NAME/FIELD` for the parameters that have trained, and `random/RANK/DEVICE`.

    Of a model with an adapter, nothing else trains, and so nothing else is taken.
    """
    whole = adapter_of(model) is None
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items() if whole or is_adapter(name)}
    for name, parameter in model.named_parameters():
        tensors |= {f"optimizer/{name}/{field}": value for field, value in optimizer.state.get(parameter, {}).items()}
    tensors[_random_key("cpu")] = torch.get_rng_state()
    if device_type != "cpu":
        tensors[_random_key(device_type)] = get_device_handle(device_type).get_rng_state()
    return tensors


def restore(path: Path, model: nn.Module, optimizer: Optimizer, device_type: str) -> None:
    """Into a fresh optimizer. It gets state for just the parameters that had some, whatever trains now."""
    reader = FileSystemReader(path)
    stored = reader.read_metadata().state_dict_metadata
    parameters = dict(model.named_parameters())
    for key in stored:
        kind, name, *field = key.split("/")
        if kind == "optimizer":
            parameter = parameters[name]
            blank = (
                torch.zeros((), device=local_part(parameter).device)
                if field == ["step"]
                else torch.zeros_like(parameter)
            )
            optimizer.state[parameter][field[0]] = blank
    # A rank or a device that is new to the run keeps the generator that the seed gave it.
    tensors = {
        key: t
        for key, t in collect(model, optimizer, device_type).items()
        if key in stored or not key.startswith("random/")
    }
    load(tensors, storage_reader=reader)
    if (state := tensors.get(_random_key("cpu"))) is not None:
        torch.set_rng_state(state)
    if device_type != "cpu" and (state := tensors.get(_random_key(device_type))) is not None:
        get_device_handle(device_type).set_rng_state(state)


def _random_key(device_type: str) -> str:
    return f"random/{dist.get_rank()}/{device_type}"
