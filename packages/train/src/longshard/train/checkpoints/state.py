"""A run's tensors, under names that depend on neither the mesh nor the stage."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.optim import Optimizer

from longshard.dtensor import UserError, get_device_handle
from longshard.fully_shard import local_part
from longshard.storage import StoredShards

from ..lora.adding import adapter_of, trained_base_weights, trains_under_lora
from ..state import parallel_state

MODEL = "model/"
"""The prefix of the keys that hold the model's state dict."""


def collect(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """Return `model/NAME`, and `optimizer/NAME/FIELD` for the parameters that have trained.

    Under LoRA the frozen weights are left out. Buffers stay in, because a routing bias changes without a gradient.
    """
    tensors = _model_tensors(model)
    for parameter, name in _names(model).items():
        tensors |= {f"optimizer/{name}/{field}": value for field, value in optimizer.state.get(parameter, {}).items()}
    return tensors


def generators(device_type: str) -> dict[str, Tensor]:
    """Return the states of this rank's random generators, under the keys `random/RANK/DEVICE`."""
    tensors = {_random_key("cpu"): torch.get_rng_state()}
    if device_type != "cpu":
        tensors[_random_key(device_type)] = get_device_handle(device_type).get_rng_state()
    return tensors


def restore(path: Path, model: nn.Module, optimizer: Optimizer, device_type: str) -> None:
    """Load a checkpoint in place. The optimizer gets state for the parameters that had some, whatever trains now."""
    stored = (shards := StoredShards(path)).entries
    buffers = _buffers(model)
    check_same_model(path, stored, model)
    optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    parameters = {name: parameter for parameter, name in _names(model).items() if parameter in optimized}
    fields = {tuple(key.split("/")[1:]): entry for key, entry in stored.items() if key.startswith("optimizer/")}
    if lost := [name for name, _ in fields if name not in parameters]:
        raise UserError(f"{path} has optimizer state for {lost[0]}, which this optimizer does not hold.")
    for name, buffer in buffers.items():
        if entry := stored.get(MODEL + name):
            buffer.data = buffer.to(entry.properties.dtype)  # an update upcasts a routing bias
    optimizer.state.clear()
    for (name, field), entry in fields.items():
        dtype, parameter = entry.properties.dtype, parameters[name]
        blank = torch.zeros_like(parameter, dtype=dtype) if entry.size else torch.zeros((), dtype=dtype)
        optimizer.state[parameter][field] = blank
    # A rank or a device that is new to the run keeps the generator that the seed gave it.
    wanted = collect(model, optimizer) | generators(device_type)
    tensors = {key: tensor for key, tensor in wanted.items() if key in stored}
    before = {name: buffer.clone() for name, buffer in buffers.items()}
    shards.read_into(tensors)
    parallel_state(model).routing_bias_moved |= not all(torch.equal(buffers[name], old) for name, old in before.items())
    optimizer.load_state_dict(optimizer.state_dict())  # puts each value where this kind of optimizer keeps it
    if (state := tensors.get(_random_key("cpu"))) is not None:
        torch.set_rng_state(state)
    if device_type != "cpu" and (state := tensors.get(_random_key(device_type))) is not None:
        get_device_handle(device_type).set_rng_state(state)


def check_finite(model: nn.Module) -> None:
    """Refuse weights that are not finite. An update can overflow although its gradient is finite."""
    parts = (local_part(parameter).detach() for parameter in model.parameters())
    if not all(torch.stack(part.aminmax()).isfinite().all() for part in parts if part.numel()):
        raise UserError("The weights are no longer finite. Start again with a lower rate, in another folder.")


def check_restorable(model: nn.Module, optimizer: Optimizer) -> None:
    """Refuse an optimizer whose state `restore` could not bring back."""
    named = set(model.parameters())
    if not all(parameter in named for group in optimizer.param_groups for parameter in group["params"]):
        raise UserError("The optimizer holds a parameter that is not the model's, and that would not be saved.")
    if lost := trained_base_weights(model):
        raise UserError(f"{lost[0]} trains beside an adapter, and would not be saved. Leave the base weights frozen.")
    for parameter, fields in optimizer.state.items():
        for field, value in fields.items():
            if not isinstance(value, Tensor) or value.shape not in ((), parameter.shape):
                raise UserError(f"The optimizer's {field!r} is neither a scalar tensor nor of its parameter's shape.")


def check_same_model(path: Path, stored: Mapping[str, TensorStorageMetadata], model: nn.Module) -> None:
    """Refuse the checkpoint at `path`, whose entries are `stored`, unless it has the model's names and shapes."""
    # Under LoRA, release 0.1.0 of the command saved no buffers. They keep the base model's values.
    absent = {MODEL + name for name in _buffers(model) if adapter_of(model)} - stored.keys()
    saved = {(key, entry.size) for key, entry in stored.items() if key.startswith(MODEL)}
    wanted = {(key, tensor.shape) for key, tensor in _model_tensors(model).items() if key not in absent}
    if differing := saved ^ wanted:
        raise UserError(f"{path} is of another model: they differ in {min(differing)[0].removeprefix(MODEL)}.")


def _model_tensors(model: nn.Module) -> dict[str, Tensor]:
    whole, buffers = adapter_of(model) is None, _buffers(model)
    return {
        MODEL + name: tensor
        for name, tensor in model.state_dict().items()
        if whole or trains_under_lora(model, name) or name in buffers
    }


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for tensor, name in _names(model).items() if not isinstance(tensor, nn.Parameter)}


def _names(model: nn.Module) -> dict[Tensor, str]:
    """Map each tensor to its name in the state dict, which omits checkpoint wrappers. A tied one gets its first."""
    names = dict[Tensor, str]()
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, name)
    return names


def _random_key(device_type: str) -> str:
    return f"random/{dist.get_rank()}/{device_type}"
