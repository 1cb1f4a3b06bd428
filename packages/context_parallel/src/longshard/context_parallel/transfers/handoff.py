"""Start a transfer where its tensor is produced, so that it overlaps with the rest of the layer."""

from itertools import count
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from longshard.collectives import Pending, agree
from longshard.dtensor import SequenceLayout, UserError

from ..calls.arguments import Role, with_items
from ..calls.operands import HeadPolicy, Operand, plan_head_placements
from .collective import Collective
from .sharing import SharedTransfer


class Handoff:
    """A forward hook that starts a collective on its module's output.

    A boundary looks a transfer up by the tensor that it receives, not by its position in a queue. So handoffs may run
    ahead, be recomputed or go unused. A transfer that no boundary takes is freed with its tensor.
    """

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._transfers: list[SharedTransfer] = []
        self._serials = count()
        self._consumers = 0

    @classmethod
    def join(cls, module: nn.Module, collective: Collective) -> "Handoff":
        """Register one more consumer of `module`'s output. Styles that name the same module share its transfers."""
        handoffs = _HANDOFFS.setdefault(module, {})
        if collective not in handoffs:
            handoffs[collective] = cls(collective)
            module.register_forward_hook(handoffs[collective]._start)
        handoffs[collective]._consumers += 1
        return handoffs[collective]

    def find(self, tensor: Tensor) -> SharedTransfer | None:
        """Return the transfer that was started on this tensor, unless the tensor has changed since."""
        return next((transfer for transfer in self._transfers if transfer.has_values_of(tensor)), None)

    def consumed(self, transfer: SharedTransfer) -> None:
        """Count one use of a transfer, and release it after its last consumer."""
        transfer.users += 1
        if transfer.users >= self._consumers:
            transfer.release()

    def _start(self, _module: nn.Module, _args: object, output: object) -> object:
        source = output[0] if isinstance(output, tuple | list) and len(output) == 1 else output
        if isinstance(source, Tensor) and source.is_leaf and source.requires_grad and torch.is_grad_enabled():
            # Avoid a reference cycle: the graph holds a leaf, and the leaf would hold the graph through its transfer.
            source = source.view_as(source)
        try:
            tensor, pending = self._send(source)
        except ValueError:
            # All ranks get here together. The boundary may receive another tensor, so warnings and errors are left to
            # it.
            return output
        transfer = SharedTransfer(tensor, self._collective, pending, next(self._serials))
        if tensor.grad_fn is not None:
            tensor.register_hook(transfer.release_callback())
        self._transfers = [transfer, *(t for t in self._transfers if not t.orphaned and not t.has_source(tensor))]
        return with_items(output, [tensor]) if isinstance(output, tuple | list) else tensor

    def _send(self, source: object) -> tuple[Tensor, Pending]:
        group = self._collective.mesh.get_group()
        try:
            if not isinstance(source, Tensor) or source.is_inference():
                raise UserError("The output is not a tensor whose changes can be detected.")
            operand = Operand(
                Role("a handoff's output", None, None, self._collective.seq_dim), source, self._collective.mesh
            )
            plan_head_placements([operand], HeadPolicy.KEEP)
            if not operand.keeps_placement:
                raise UserError("The output must first be redistributed over the TP ranks.")
        except ValueError as error:
            agree(group, {}, problem=str(error))
        (sizes,) = agree(group, operand.facts(), [operand.shape[operand.seq_dim]])
        return operand.argument, self._collective.start(
            [operand.local()], SequenceLayout.of_sizes(sizes, self._collective.mesh)
        )


_HANDOFFS: WeakKeyDictionary[nn.Module, dict[Collective, Handoff]] = WeakKeyDictionary()
