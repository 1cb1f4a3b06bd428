"""Find and replace a unit's parameters in the modules that register them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from .torch_private import registered_parameters


class ParamLocation(NamedTuple):
    """A module, and the name under which it registers a parameter."""

    module: nn.Module
    name: str

    def get(self) -> Tensor:
        """Return the tensor that is registered here now."""
        return registered_parameters(self.module)[self.name]

    def set(self, tensor: Tensor) -> None:
        """Register a tensor here, even if it is not a `Parameter`."""
        registered_parameters(self.module)[self.name] = tensor

    def __str__(self) -> str:
        return f"{type(self.module).__name__}.{self.name}"


def locations_of(modules: Sequence[nn.Module]) -> dict[nn.Parameter, list[ParamLocation]]:
    """Find the parameters of these modules that no inner unit has taken. A tied one has several locations."""
    locations: dict[nn.Parameter, list[ParamLocation]] = {}

    def visit(module: nn.Module) -> None:
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            locations.setdefault(param, []).append(ParamLocation(module, name))
        for child in module.children():
            if not isinstance(child, FSDPModule):
                visit(child)

    for module in modules:
        visit(module)
    return locations


def replace(locations: Sequence[ParamLocation], values: Tensor) -> nn.Parameter:
    """Register a new parameter with these values at all locations of an old one, and return it."""
    param = nn.Parameter(values, locations[0].get().requires_grad)
    for location in locations:
        location.set(param)
    return param
