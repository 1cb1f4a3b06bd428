"""The DTensor of gathered keys: every rank of a CP group holds all of it, but uses it only for its own queries."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from .errors import UserError
from .torch_private import TO_LOCAL_NODE, DisableTorchFunctionSubclass, tree_leaves, tree_map_only

_FROM_GATHERED = "longshard.from_gathered"


class GatheredTensor(DTensor):
    """A DTensor that is `Replicate()` on its mesh's first dimension, but whose local gradients are `Partial`.

    A plain DTensor assumes that the gradient of its local tensor is the same on every rank, so nothing sums the ranks'
    parts. This class treats that gradient as `Partial` on the first (context-parallel) dimension. So does any tensor
    that torch computes from it and from other replicated tensors. `lift` makes instances.

    Every operation is forwarded to an inner DTensor, whose gradients therefore have correct placements. Only code that
    bypasses `__torch_function__`, such as a custom `autograd.Function`, differentiates the outer tensor. A `Replicate`
    gradient there could be either the total or one rank's part, so backward raises an error.
    """

    __slots__ = ()

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """Get the local tensor, as `DTensor.to_local` does.

        Args:
            grad_placements: The placements of the local tensor's gradient. The first is `Partial()` by default.

        Returns:
            The local tensor, with all tokens.
        """
        others = [Replicate() if placement.is_partial() else placement for placement in self.placements[1:]]
        with DisableTorchFunctionSubclass():
            local = DTensor.to_local(_inner(self), grad_placements=grad_placements or [Partial(), *others])
        if local.grad_fn is not None and (not grad_placements or grad_placements[0].is_partial()):
            local.grad_fn.metadata[_FROM_GATHERED] = True  # type: ignore[index]
        return local

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """Get the whole tensor, as `DTensor.full_tensor` does.

        Args:
            grad_placements: The placements of the result's gradient. The first is `Partial()` by default.

        Returns:
            A plain tensor of the global shape.
        """
        whole = self.redistribute(placements=[Replicate()] * self.device_mesh.ndim)
        return whole.to_local(grad_placements=grad_placements)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        """Call `DTensor.redistribute`, and keep this class if the first placement is still `Replicate()`.

        Args:
            *args: The positional arguments of `DTensor.redistribute`.
            **kwargs: Its keyword arguments.

        Returns:
            The redistributed tensor.
        """
        with DisableTorchFunctionSubclass():
            return as_gathered(DTensor.redistribute(_inner(self), *args, **kwargs))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        arguments_by_id = {id(_inner(t)): t for t in tree_leaves((args, kwargs)) if isinstance(t, DTensor)}
        args, kwargs = tree_map_only(GatheredTensor, _inner, (args, kwargs or {}))
        with DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        all_replicated = all(tensor.placements[0].is_replicate() for tensor in arguments_by_id.values())

        def outer(tensor: DTensor) -> DTensor:
            # An in-place operation returns its caller's tensor.
            return (
                arguments_by_id[id(tensor)]
                if id(tensor) in arguments_by_id
                else as_gathered(tensor)
                if all_replicated
                else tensor
            )

        return (
            tree_map_only(DTensor, outer, result)
            if any(isinstance(t, DTensor) for t in tree_leaves(result))
            else result
        )


def as_gathered(inner: DTensor) -> DTensor:
    """Wrap a DTensor in a `GatheredTensor` if its first placement is `Replicate()`, and else return it unchanged."""
    if not inner.placements[0].is_replicate() or isinstance(inner, GatheredTensor):
        return inner
    outer: DTensor = _RefuseAmbiguous.apply(inner)  # type: ignore[no-untyped-call]
    outer.__dict__["inner"] = inner
    outer.__class__ = GatheredTensor
    return outer


def refuse_double_sum(key: DTensor) -> None:
    """Check that a key's gradient will be summed over the CP ranks only once.

    `DTensor.from_local` sums the ranks' gradients of a `Replicate()` tensor. If its input came from a gathered key, the
    gather's backward would sum them again.

    Args:
        key: A key that is about to be passed to an operator.

    Raises:
        UserError: If the key was made by `from_local` from the local tensor of a `GatheredTensor`.
    """
    if isinstance(key, GatheredTensor) or not key.placements[0].is_replicate() or key.device_mesh.size(0) == 1:
        return
    nodes: list[Node | None] = [key.grad_fn]
    seen = set[Node]()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        if _FROM_GATHERED in node.metadata:  # type: ignore[operator]
            raise UserError(
                "A gathered key was made local and then a DTensor again, so its gradient would be summed over the "
                "ranks twice. Compute on the DTensor itself, or use to_local(grad_placements=key.placements) there."
            )
        if node.name() != TO_LOCAL_NODE:
            nodes += [parent for parent, _ in node.next_functions]


def _inner(tensor: DTensor) -> DTensor:
    inner: DTensor = tensor.__dict__["inner"] if isinstance(tensor, GatheredTensor) else tensor
    return inner


class _RefuseAmbiguous(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, inner: DTensor) -> Tensor:
        return inner.detach()

    @staticmethod
    def backward(ctx: object, gradient: DTensor) -> DTensor:
        if gradient.placements[0].is_replicate() and gradient.device_mesh.size(0) > 1:
            raise RuntimeError(
                "A gathered key's gradient arrived labelled Replicate(), which may be the sum over ranks or only this "
                "rank's part. Give the custom function key.to_local() instead, or label the gradient "
                "that it returns Partial(), as to_local(grad_placements=[Partial()]) does."
            )
        return gradient
