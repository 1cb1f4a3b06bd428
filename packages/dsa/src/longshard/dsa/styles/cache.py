"""Let the loss reuse the keys that attention has gathered."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from longshard.collectives import in_backward
from longshard.context_parallel import (
    Arguments,
    Boundary,
    CallContext,
    Gather,
    HeadPolicy,
    Operand,
    Role,
    SharedTransfer,
    storage_of,
)
from longshard.dtensor import UserError, context_mesh

from .conversion import module_inputs

Value = TypeVar("Value")


class CacheSlot:
    """The latest gather under one name."""

    def __init__(self) -> None:
        self.transfer: SharedTransfer | None = None
        self.description: str | None = None
        self._serial = 0

    def find(self, tensor: Tensor) -> SharedTransfer | None:
        """Return the stored gather. The boundary checks whether it was made from `tensor`."""
        return self.transfer

    def store(self, context: CallContext, name: str, collective: Gather) -> None:
        """Store the gather of the role `name` in this call."""
        self._serial += 1
        operand = context.operands[name]
        self.description = _describe(operand, collective)
        if name in context.transfers and operand.keeps_placement:
            self.transfer = SharedTransfer(operand.argument, collective, context.transfers[name], self._serial)
            self.transfer.set_order(context.layout)


class DSASequenceReplicateCache:
    """Lets a layer's indexer loss reuse the keys that its attention has gathered.

    Make one for each layer, and pass it as `shared_replicate_cache=` to the layer's attention style and loss style.

    A gather is reused only for the same storage, view and version of a tensor. Attention fills the cache, and the loss
    empties it. Without a loss, the buffers are freed when backward reaches the attention, or when its keys or its
    outputs are freed.
    """

    def __init__(self) -> None:
        self.slots: defaultdict[str, CacheSlot] = defaultdict(CacheSlot)

    def begin(self) -> None:
        """Start a new forward pass of the layer, with an empty cache."""
        self.clear()

    def clear(self) -> None:
        """Drop everything cached."""
        for slot in self.slots.values():
            slot.transfer = slot.description = None

    def replicate(self, slot_name: str, value: Value, device_mesh: DeviceMesh, seq_dim: int) -> Value | Tensor:
        """Gather a shard, or reuse the slot's gather if that was of the same tensor.

        Args:
            slot_name: The name under which the gather is cached.
            value: This rank's contiguous shard of a sequence. Anything but a tensor passes through.
            device_mesh: The CP mesh.
            seq_dim: The dimension of the tokens.

        Returns:
            The whole sequence, as a `Replicate()` DTensor.

        Raises:
            UserError: If the slot holds another shape, dtype, mesh or `seq_dim`.
        """
        if not isinstance(value, Tensor):
            return value
        boundary = _Replication(slot_name, self.slots[slot_name], Gather(context_mesh(device_mesh), seq_dim))
        context = CallContext(Arguments(lambda value: value, [value], {}))
        return boundary.prepare_inputs(context, boundary.run_collectives(context))[slot_name]

    def release_after(self, outputs: Sequence[Tensor]) -> None:
        """Free the cached buffers when backward reaches one of some tensors, or when all of them are freed.

        Args:
            outputs: The outputs of attention.
        """
        for slot in self.slots.values():
            if slot.transfer is not None and outputs:
                lifetime = _Lifetime()
                weakref.finalize(lifetime, slot.transfer.release_callback())
                for output in outputs:
                    weakref.finalize(storage_of(output), id, lifetime)
                    _release_in_backward(output, slot.transfer)


class _Lifetime:
    """An object that lives for as long as any output's finalizer holds it."""


def _release_in_backward(tensor: Tensor, transfer: SharedTransfer | None) -> None:
    if transfer is not None and tensor.grad_fn is not None:
        tensor.register_hook(transfer.release_callback())


def _describe(operand: Operand, collective: Gather) -> str:
    ranks = collective.mesh.mesh.tolist()
    return f"{operand.argument.dtype} {list(operand.shape)}, with seq_dim={operand.seq_dim}, on the ranks {ranks}"


class _Replication(Boundary):
    """A boundary with one role and no module, through which `replicate` uses the styles' checks and gather."""

    def __init__(self, name: str, slot: CacheSlot, collective: Gather) -> None:
        super().__init__(collective.mesh, [Role(name, 0, None, collective.seq_dim, key_side=True)], {name: collective})
        self.stores[name].append(slot)
        self._name, self._slot, self._collective = name, slot, collective

    def head_policy(self, context: CallContext) -> HeadPolicy:
        return HeadPolicy.KEEP

    def check(self, context: CallContext) -> None:
        held, given = self._slot.description, _describe(context.query, self._collective)
        if held not in (None, given) and not in_backward():
            raise UserError(
                f"The cache's slot {self._name!r} holds {held}, but was given {given}. "
                "Call begin() between batches, and give each layer a cache of its own."
            )

    def prepare_inputs(self, context: CallContext, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        self._slot.store(context, self._name, self._collective)
        gathered = module_inputs(context, tensors, self.mesh)
        _release_in_backward(gathered[self._name], self._slot.transfer)
        return gathered

    def prepare_outputs(self, context: CallContext, output: object) -> object:
        return output
