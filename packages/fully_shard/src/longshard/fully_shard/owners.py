"""Where a unit's parameters are registered."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


class Place(NamedTuple):
    module: nn.Module
    name: str

    def get(self) -> Tensor:
        return cast(Tensor, self.module._parameters[self.name])

    def set(self, tensor: Tensor) -> None:
        # `setattr` takes nothing but a `Parameter` here.
        self.module._parameters[self.name] = cast(nn.Parameter, tensor)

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
