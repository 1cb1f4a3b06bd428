"""The base class of all styles."""

from abc import abstractmethod
from typing import ClassVar, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

Module = TypeVar("Module", bound=nn.Module)


class BoundaryStyle(ParallelStyle):
    """A `ParallelStyle` that registers a `Boundary`. It holds only options, so it can be applied to many modules."""

    repr_options: ClassVar[tuple[str, ...]]
    """The names of the options that `repr` shows."""

    @abstractmethod
    def apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        """Register the style's hooks on a module. Every rank of the mesh must make this call.

        Args:
            module: The module. Its code does not change.
            device_mesh: The CP mesh. If it has several dimensions, its `"cp"` dimension is used, or else all its ranks.

        Returns:
            `module`.

        Raises:
            UserError: If the module has a style already, or the style's options do not fit the mesh.
        """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        return self.apply(module, device_mesh)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self.repr_options)})"
