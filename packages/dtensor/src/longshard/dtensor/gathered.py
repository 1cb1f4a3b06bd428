"""A DTensor that every rank of a CP group holds whole, and uses for its own queries only."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.utils._pytree import tree_leaves


class GatheredTensor(DTensor):
    """`Replicate()` on its mesh's first dimension, the CP one.

    A plain DTensor takes the gradient of its local tensor to be the same on every rank, so nothing adds the ranks'
    parts up. This one takes it to be `Partial`, and so does what is computed from it and other replicas. Each gradient
    that reaches the gather is then labelled truly, whichever way the module used the tensor.
    """

    __slots__ = ()

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        others = [Replicate() if placement.is_partial() else placement for placement in self.placements[1:]]
        with torch._C.DisableTorchFunctionSubclass():
            return super().to_local(grad_placements=grad_placements or [Partial(), *others])

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        return self.redistribute(placements=[Replicate()] * self.device_mesh.ndim).to_local(
            grad_placements=grad_placements
        )

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        with torch._C.DisableTorchFunctionSubclass():
            return mark_gathered(super().redistribute(*args, **kwargs))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        inputs = [given for given in tree_leaves((args, kwargs)) if isinstance(given, DTensor)]
        if all(given.placements[0].is_replicate() for given in inputs):
            for tensor in tree_leaves(result):
                # An in-place operation returns its caller's tensor, which keeps its type.
                if type(tensor) is DTensor and not any(tensor is given for given in inputs):
                    mark_gathered(tensor)
        return result


def mark_gathered(tensor: DTensor) -> DTensor:
    # The class is swapped in place, because a new tensor would be a new autograd node with a label of its own.
    if tensor.placements[0].is_replicate():
        tensor.__class__ = GatheredTensor
    return tensor
