"""Where a unit's parameters are registered."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from .torch_private import registered_parameters


class Place(NamedTuple):
    module: nn.Module
    name: str

    def get(self) -> Tensor:
        return registered_parameters(self.module)[self.name]

    def set(self, tensor: Tensor) -> None:
        registered_parameters(self.module)[self.name] = tensor

    def __str__(self) -> str:
        return f"{type(self.module).__name__}.{self.name}"


def places_of(modules: Sequence[nn.Module]) -> dict[nn.Parameter, list[Place]]:
    """The parameters of these modules that no inner unit has taken. A tied one has several places."""
    places: dict[nn.Parameter, list[Place]] = {}

    def visit(module: nn.Module) -> None:
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(param, []).append(Place(module, name))
        for child in module.children():
            if not isinstance(child, FSDPModule):
                visit(child)

    for module in modules:
        visit(module)
    return places


def replace(places: Sequence[Place], values: Tensor) -> nn.Parameter:
    """Put a new parameter in all the places of an old one."""
    param = nn.Parameter(values, places[0].get().requires_grad)
    for place in places:
        place.set(param)
    return param
