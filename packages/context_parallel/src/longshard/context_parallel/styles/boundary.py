"""The hooks behind every style. They run collectives on a module's inputs, and convert its outputs back."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakSet

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from longshard.collectives import Pending, agree, in_backward, open_side_group
from longshard.dtensor import UserError, same_ranks

from ..calls.arguments import Arguments, Role
from ..calls.context import CallContext
from ..calls.operands import HeadPolicy, Operand, OperandKind, plan_head_placements
from ..calls.view import ModuleView
from ..checks.probe import Probe, ProbeOption
from ..transfers.collective import Collective
from ..transfers.handoff import Handoff
from ..transfers.sharing import SharedTransfer, TransferStore

_STYLED: WeakSet[nn.Module] = WeakSet()


@dataclass(frozen=True)
class _Reusable:
    """A transfer that was started earlier and can serve a role."""

    transfer: SharedTransfer
    pending: Pending
    has_gradient: bool


class Boundary(ModuleView, ABC):
    """The hooks that one style has registered on one module.

    Before each call, it finds the roles among the arguments, checks that the ranks agree on them, and runs each role's
    collective. A subclass decides what the module receives, and what the module's caller gets back.

    Args:
        mesh: The 1-D CP mesh.
        roles: The tensors to look for in a call. The first is the query.
        collectives: The collective of each role that has one, by the role's name.
    """

    def __init__(self, mesh: DeviceMesh, roles: Sequence[Role], collectives: Mapping[str, Collective]) -> None:
        self.mesh, self.roles = mesh, roles
        self.stores: dict[str, list[TransferStore]] = {name: [] for name in collectives}
        """For each role, the handoffs and caches to search for a transfer, in order, before starting a new one."""
        self.aliases: dict[str, str] = {}
        """Roles that are declared equal to an earlier role, and so use its transfer."""
        self._collectives = collectives
        self._handoffs: dict[str, Handoff] = {}
        self._warned: set[str] = set()
        self._contexts: list[CallContext] = []
        self._probe: Probe | None = None

    @abstractmethod
    def head_policy(self, context: CallContext) -> HeadPolicy:
        """Return what to do with heads that tensor parallelism has sharded in this call.

        Args:
            context: The call.
        """

    @abstractmethod
    def check(self, context: CallContext) -> None:
        """Raise `UserError` if this rank can tell that the call is wrong, without communication.

        The boundary then raises the error on every rank.

        Args:
            context: The call.
        """

    @abstractmethod
    def prepare_inputs(self, context: CallContext, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert the roles' tensors to what the module receives.

        Args:
            context: The call.
            tensors: Each role's plain tensor, after its collective.

        Returns:
            The module's arguments, by the same role names.
        """

    @abstractmethod
    def prepare_outputs(self, context: CallContext, output: object) -> object:
        """Convert the module's output to what its caller gets.

        Args:
            context: The call.
            output: What the module returned.

        Returns:
            The result of the call.
        """

    def install(self, module: nn.Module, handoffs: Mapping[str, nn.Module | None], probe: ProbeOption) -> None:
        """Register the hooks. Every rank of the mesh must make this call.

        Args:
            module: The module to make context-parallel.
            handoffs: By role name, the module that produces the role's tensor. `None` means that it has no handoff.
            probe: The style's `probe` option.

        Raises:
            UserError: If the module has a style already, a handoff is not a module, or `probe` is invalid.
        """
        if not isinstance(probe, bool) and not callable(probe):
            raise UserError(f"probe must be True, False or a function of a SequenceLayout, not {probe!r}.")
        if module in _STYLED:
            raise UserError(f"This {type(module).__name__} has a context-parallel style already. Apply only one.")
        for name, producer in handoffs.items():
            if producer is not None and not isinstance(producer, nn.Module):
                raise UserError(f"The handoff of {name} must be the module that produces it, not a {type(producer)}.")
        _STYLED.add(module)
        self._probe = Probe(self, probe)
        open_side_group(self.mesh.get_group())
        for name, producer in handoffs.items():
            if producer is not None and name in self._collectives and name not in self.aliases:
                self._handoffs[name] = Handoff.join(producer, self._collectives[name])
                self.stores[name].insert(0, self._handoffs[name])
        # These hooks run innermost on both sides, so that other hooks see this rank's shards.
        module.register_forward_pre_hook(self._pre_hook, with_kwargs=True)
        module.register_forward_hook(self._cleanup_hook, prepend=True, always_call=True)
        module.register_forward_hook(self._post_hook, prepend=True)

    def run_collectives(self, context: CallContext) -> dict[str, Tensor]:
        """Check that the ranks agree on a call, and run or reuse each role's collective.

        Args:
            context: The call. Its layout, operands and transfers are filled in here.

        Returns:
            Each role's plain tensor after its collective, by name.

        Raises:
            UserError: On every rank, if the call is wrong on any rank, or the ranks disagree.
        """
        try:
            self._read(context)
        except ValueError as error:
            agree(self.mesh.get_group(), {}, problem=str(error))
        candidates = {name: self._find_reusable(context, name) for name in context.operands}
        reused, same_as_alias = self._agree(context, candidates)

        tensors = {name: operand.local() for name, operand in context.operands.items()}
        to_transfer = [
            name
            for name, op in context.operands.items()
            if name in self._collectives and op.kind is not OperandKind.REPLICATED
        ]
        for name in to_transfer:
            shard = tensors[name]
            if (alias := context.transfers.get(self.aliases.get(name, ""))) is not None:
                context.transfers[name] = alias if same_as_alias[name] else alias.for_inputs([shard])
            elif (candidate := reused.get(name)) is not None:
                candidate.transfer.set_order(context.layout)
                context.transfers[name] = (
                    candidate.pending if candidate.has_gradient else candidate.pending.for_inputs([shard])
                )
            else:
                context.transfers[name] = self._collectives[name].start(
                    [shard], self.layout_of(context, context.operands[name])
                )
            self._consume_handoff(name, context.operands[name].argument)
        for name in to_transfer:
            tensors[name] = self._collectives[name].wait(
                context.transfers[name], self.layout_of(context, context.operands[name])
            )
        return tensors

    def _pre_hook(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        context = CallContext(Arguments(module.forward, args, kwargs))
        self._contexts.append(context)
        tensors = self.run_collectives(context)
        if self._probe:
            self._probe.check(module, context, tensors)
        self.set_head_shards(context, context.arguments)
        for name, tensor in self.prepare_inputs(context, tensors).items():
            context.arguments[context.locations[name]] = tensor
        return tuple(context.arguments.args), context.arguments.kwargs

    def _post_hook(self, _module: nn.Module, _args: object, output: object) -> object:
        context = self._contexts[-1]
        output = self.prepare_outputs(context, output)
        if context.deferred_error:
            raise UserError(context.deferred_error)
        return output

    def _cleanup_hook(self, *_: object) -> None:
        if self._contexts:  # an earlier pre-hook may have raised before ours ran
            self._contexts.pop().cleanup.close()

    def _read(self, context: CallContext) -> None:
        layouts = {layout for _, layout in context.arguments.layouts()}
        if len(layouts) > 1 or not all(same_ranks(layout.mesh, self.mesh) for layout in layouts):
            raise UserError("A call takes at most one SequenceLayout, made on the mesh that the style was applied on.")
        context.layout = next(iter(layouts), None)
        for role in self.roles:
            location = context.arguments.find(role)
            if location is None and role.required:
                raise UserError(
                    f"The call has no {role.name}, which the style looks for at position {role.index} or under the "
                    f"keyword {role.keyword!r}. Pass it, or tell the style where it is."
                )
            if location is not None and isinstance(tensor := context.arguments[location], Tensor):
                if other := next((name for name, used in context.locations.items() if used == location), None):
                    if context.operands[other].role.key_side != role.key_side:
                        raise UserError(f"{other} and {role.name} both name argument {location!r}. Give each its own.")
                    continue
                context.operands[role.name], context.locations[role.name] = Operand(role, tensor, self.mesh), location
        plan_head_placements(list(context.operands.values()), self.head_policy(context))
        self.check(context)

    def _find_reusable(self, context: CallContext, name: str) -> list[_Reusable | None]:
        """Return one entry for each of the role's stores: a transfer that this rank could reuse, or `None`."""
        operand, candidates = context.operands[name], list[_Reusable | None]()
        for store in self.stores.get(name, ()):
            transfer = store.find(operand.argument) if operand.keeps_placement else None
            candidate = transfer and transfer.reusable_for(operand.argument, self._collectives[name], context.layout)
            candidates.append(_Reusable(transfer, *candidate) if transfer and candidate else None)
        return candidates

    def _agree(
        self, context: CallContext, candidates: dict[str, list[_Reusable | None]]
    ) -> tuple[dict[str, _Reusable], dict[str, bool]]:
        """Return the transfers that all ranks can reuse, and which roles are the same object as their alias on all.

        Identity can differ by rank: for example, `contiguous()` returns its argument only on a one-token shard.
        """
        facts: dict[str, object] = {"the layout": context.layout and (context.layout, context.layout.assignment.digest)}
        numbers: list[int] = []
        for name, operand in context.operands.items():
            facts |= operand.facts() | {f"the handoffs and caches of {name}": len(candidates[name])}
            alias = context.operands.get(self.aliases.get(name, ""))
            numbers += [operand.shape[operand.seq_dim], alias is not None and alias.argument is operand.argument]
            for candidate in candidates[name]:
                numbers += [candidate.transfer.serial, candidate.has_gradient] if candidate else [-1, False]
        answers = iter(agree(self.mesh.get_group(), facts, numbers))

        reused, same_as_alias = dict[str, _Reusable](), {}
        for name, operand in context.operands.items():
            operand.sizes, same_as_alias[name] = next(answers), all(next(answers))
            operand.check_sizes(context.layout)
            for candidate in candidates[name]:
                serials, have_gradient = next(answers), next(answers)
                if candidate and len(set(serials)) == 1:
                    reused.setdefault(name, _Reusable(candidate.transfer, candidate.pending, all(have_gradient)))
        return reused, same_as_alias

    def _consume_handoff(self, name: str, argument: Tensor) -> None:
        if (handoff := self._handoffs.get(name)) is None:
            return
        if (transfer := handoff.find(argument)) is not None:
            handoff.consumed(transfer)
        elif name not in self._warned and not argument.is_inference() and not in_backward():
            self._warned.add(name)
            warnings.warn(
                f"{name} is not the unchanged output of its handoff, so its transfer overlaps with nothing. "
                "The result is right. Name as the handoff the last module that changes it.",
                stacklevel=2,
            )
