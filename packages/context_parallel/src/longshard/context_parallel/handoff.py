"""Start a transfer where its tensor is made, so that it travels while the rest of the layer computes."""

from itertools import count
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from longshard.collectives import agree
from longshard.dtensor import SequenceLayout

from .call import Role, with_items
from .hops import Hop
from .operands import Heads, Kind, Operand, plan_heads
from .sharing import SharedTransfer


class Handoff:
    """A hook on the module that produces a tensor.

    Boundaries find a transfer by the tensor they are given, not by its place in a queue. So handoffs may run ahead,
    be recomputed or go unused, and a transfer that nobody takes goes with its tensor.
    """

    def __init__(self, hop: Hop) -> None:
        self._hop = hop
        self._transfers: list[SharedTransfer] = []
        self._serials = count()
        self._consumers = 0

    @classmethod
    def join(cls, module: nn.Module, hop: Hop) -> "Handoff":
        """Become one more consumer of `module`'s output. Styles that name one module share its transfers."""
        known = _HANDOFFS.setdefault(module, {})
        if hop not in known:
            known[hop] = cls(hop)
            module.register_forward_hook(known[hop]._start)
        known[hop]._consumers += 1
        return known[hop]

    def find(self, tensor: Tensor) -> SharedTransfer | None:
        return next((transfer for transfer in self._transfers if transfer.carries(tensor)), None)

    def consumed(self, transfer: SharedTransfer) -> None:
        transfer.users += 1
        if transfer.users >= self._consumers:
            transfer.release()

    def _start(self, module: nn.Module, _args: object, output: object) -> object:
        tensor = output[0] if isinstance(output, tuple | list) and len(output) == 1 else output
        operand, sizes = self._agree(module, tensor)
        if operand.given.is_inference() or operand.kind is Kind.WHOLE or not operand.unmoved:
            return output
        if operand.given.is_leaf and operand.given.requires_grad and torch.is_grad_enabled():
            # The graph holds a leaf, and the leaf would hold the graph through its transfer.
            operand.given = operand.given.view_as(operand.given)
        source = operand.given
        pending = self._hop.start(operand.local(), SequenceLayout.of_sizes(sizes, self._hop.mesh))
        transfer = SharedTransfer(source, self._hop, pending, next(self._serials))
        if source.grad_fn is not None:
            source.register_hook(transfer.releaser())
        self._transfers = [transfer, *(t for t in self._transfers if not t.orphaned and not t.is_of(source))]
        return with_items(output, [source]) if isinstance(output, tuple | list) else source

    def _agree(self, module: nn.Module, tensor: object) -> tuple[Operand, tuple[int, ...]]:
        group, name = self._hop.mesh.get_group(), f"the output of the handoff {type(module).__name__}"
        try:
            if not isinstance(tensor, Tensor):
                raise ValueError(f"{name} must be a tensor, or a sequence of one. Name the module that makes just it.")
            operand = Operand(Role(name, None, None, self._hop.seq_dim, key_side=True), tensor, self._hop.mesh)
            plan_heads([operand], Heads.AS_THEY_ARE)
        except ValueError as error:
            agree(group, {}, problem=str(error))
        (sizes,) = agree(group, operand.facts(), [operand.shape[operand.seq_dim]])
        return operand, sizes


_HANDOFFS: WeakKeyDictionary[nn.Module, dict[Hop, Handoff]] = WeakKeyDictionary()
