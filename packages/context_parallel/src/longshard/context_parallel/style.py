"""What all styles have in common."""

from abc import abstractmethod
from typing import ClassVar, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

Module = TypeVar("Module", bound=nn.Module)


class BoundaryStyle(ParallelStyle):
    """A style holds options only, so one may be applied to many modules."""

    shown: ClassVar[tuple[str, ...]]
    """The options in its `repr`."""

    @abstractmethod
    def apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        """Register the hooks on `module`. A mesh of several dimensions means its `"cp"` one, or else all its ranks."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        return self.apply(module, device_mesh)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self.shown)})"
