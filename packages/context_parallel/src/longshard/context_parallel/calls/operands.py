"""A role's tensor in one call: a plain shard, a DTensor on the CP mesh, or a DTensor on a tensor-parallel (TP) mesh."""

import math
from collections.abc import Sequence
from enum import Enum, auto

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from longshard.collectives import describe
from longshard.dtensor import SequenceLayout, TensorParallel, UserError, chunk_sizes, same_ranks

from .arguments import Role


class OperandKind(Enum):
    """The form in which a role's tensor is passed."""

    PLAIN = auto()
    """A plain tensor with this rank's tokens."""
    SHARDED = auto()
    """A DTensor that is `Shard(seq_dim)` on the CP mesh."""
    REPLICATED = auto()
    """A DTensor that is `Replicate()` on the CP mesh: a key that has been gathered already."""
    TENSOR_PARALLEL = auto()
    """A DTensor on a TP mesh, whose local data has this rank's tokens."""


class Operand:
    """A role's tensor in one call, and how it is distributed.

    Args:
        role: The role.
        argument: The tensor that the caller passed.
        cp: The 1-D CP mesh.

    Raises:
        UserError: If the tensor lacks one of the role's dimensions, or is a DTensor with an unsupported placement.
    """

    def __init__(self, role: Role, argument: Tensor, cp: DeviceMesh) -> None:
        if not all(-argument.ndim <= dim < argument.ndim for dim in (role.seq_dim, *role.head_dims)):
            raise UserError(
                f"{role.name} is {list(argument.shape)}, with no dimension for its tokens ({role.seq_dim}) or heads. "
                "Check the style's layout, and the argument's position."
            )
        self.role, self.argument = role, argument
        self.seq_dim = role.seq_dim % argument.ndim
        self.kind = OperandKind.PLAIN
        self.input_tp: TensorParallel | None = None
        """How the argument is distributed over the TP mesh, in a call that has one."""
        self.target_placement: Placement = Replicate()
        """The placement that the module needs on the TP mesh."""
        self.sizes: tuple[int, ...] = ()
        """The number of tokens on each rank. It is set once the ranks have compared their calls."""
        if isinstance(argument, DTensor):
            self._read_mesh(argument, cp)

    @property
    def shape(self) -> torch.Size:
        """The shape of this CP rank's tokens, over all TP ranks."""
        if isinstance(self.argument, DTensor) and self.kind is OperandKind.SHARDED:
            return self.argument.to_local().shape
        return self.argument.shape

    @property
    def heads(self) -> int:
        """The number of heads, over all TP ranks."""
        return math.prod(self.shape[dim] for dim in self.role.head_dims)

    @property
    def keeps_placement(self) -> bool:
        """Whether the module needs the tensor with the TP placement that it was passed with."""
        return self.input_tp is None or self.input_tp.placement == self.target_placement

    @property
    def tp(self) -> TensorParallel | None:
        """How the result of `local()` is distributed over the TP mesh."""
        return self.input_tp and self.input_tp._replace(placement=self.target_placement)

    def facts(self) -> dict[str, object]:
        """Return the properties that must be equal on all ranks, for `agree`."""
        name, placement = self.role.name, self.input_tp and self.input_tp.placement
        return describe(name, self.argument, self.seq_dim) | {f"the kind of {name}": (self.kind.name, placement)}

    def local(self) -> Tensor:
        """Return this rank's plain tensor, redistributed over the TP ranks as the module needs it."""
        tensor = self.argument
        if isinstance(tensor, DTensor) and self.kind is not OperandKind.TENSOR_PARALLEL:
            tensor = tensor.to_local(grad_placements=[Partial()] if self.kind is OperandKind.REPLICATED else None)
        if self.input_tp and not self.keeps_placement:
            tensor = tensor if isinstance(tensor, DTensor) else self.input_tp.wrap(tensor)
            tensor = tensor.redistribute(placements=[self.target_placement])
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def check_sizes(self, layout: SequenceLayout | None) -> None:
        """Raise `UserError` unless the ranks' sizes are those of `layout`, or without one of `torch.chunk`.

        Args:
            layout: The call's layout, if it has one.
        """
        name, sizes = self.role.name, list(self.sizes)
        if self.kind is OperandKind.REPLICATED:
            if len({*sizes, layout.length if layout else sizes[0]}) > 1:
                raise UserError(f"{name} is Replicate(), but its lengths are {sizes}. It must hold every token.")
        elif layout is None:
            if self.sizes != (chunks := chunk_sizes(sum(sizes), len(sizes))):
                raise UserError(
                    f"The ranks hold {sizes} tokens of {name}, where torch.chunk would cut {list(chunks)}. "
                    "Cut the sequence that way, or pass a SequenceLayout to the module."
                )
        elif self.sizes != layout.sizes:
            raise UserError(
                f"The ranks hold {sizes} tokens of {name}, but the layout gives them {list(layout.sizes)}. "
                "Cut the tensor with layout.shard(tensor, dim)."
            )
        elif self.kind is OperandKind.SHARDED and (layout.assignment.order.diff() != 1).any():
            raise UserError(f"{name} is a Shard, which is in rank order, and the layout is not. Pass a plain tensor.")

    def _read_mesh(self, argument: DTensor, cp: DeviceMesh) -> None:
        mesh, placement = argument.device_mesh, argument.placements[0]
        if mesh.ndim != 1:
            raise UserError(
                f"{self.role.name} is a DTensor on a {mesh.ndim}-D mesh. Pass it on the CP mesh or on the TP mesh."
            )
        if mesh != cp and not (mesh.size() > 1 and same_ranks(mesh, cp)):
            self.kind, self.input_tp = OperandKind.TENSOR_PARALLEL, TensorParallel(mesh, placement, argument.shape)
        elif placement.is_shard(self.seq_dim):
            self.kind = OperandKind.SHARDED
        elif placement.is_replicate() and self.role.key_side:
            self.kind = OperandKind.REPLICATED
        else:
            raise UserError(
                f"{self.role.name} is {placement!r} on the CP mesh. Redistribute it to Shard({self.seq_dim}) first."
            )


class HeadPolicy(Enum):
    """What a boundary does with heads that tensor parallelism has sharded."""

    KEEP = auto()
    """Leave them as they are. The module receives DTensors, whose placements describe the sharding."""
    GATHER = auto()
    """Gather them, because the module sums over all heads."""
    MATCH_QUERY = auto()
    """Shard every role's heads as the query's. The module gets plain tensors, and treats each head separately."""


def plan_head_placements(operands: Sequence[Operand], policy: HeadPolicy) -> None:
    """Set each operand's `input_tp` and `target_placement`, if any is on a TP mesh. The first is the query."""
    meshes = {operand.input_tp.mesh for operand in operands if operand.input_tp}
    if not meshes:
        return
    if len(meshes) > 1:
        raise UserError("The arguments are DTensors on different tensor-parallel meshes. Put them on one.")
    (mesh,), query = meshes, operands[0]
    # Softmax statistics have one dimension for the key heads, and one for the query heads of each. TP shards the first
    # if there are several key heads.
    head_axis = 0 if any(operand.role.key_side and operand.heads > 1 for operand in operands) else -1
    dims = {op: op.role.head_dims[head_axis] % len(op.shape) for op in operands if op.role.head_dims}
    query_is_sharded = query.input_tp is not None and query in dims and query.input_tp.placement.is_shard(dims[query])
    for operand in operands:
        follows_query = query_is_sharded and operand in dims and (operand.heads > 1 or not operand.role.key_side)
        if operand.input_tp is None:
            whole = TensorParallel(mesh, Replicate(), operand.shape)
            operand.input_tp = _infer_plain_tp(operand, dims[operand], query, whole) if follows_query else whole
        placement, shape = operand.input_tp.placement, operand.input_tp.shape
        if policy is HeadPolicy.KEEP and placement.is_shard() and not placement.is_shard(operand.seq_dim):
            operand.target_placement = placement
        elif policy is HeadPolicy.MATCH_QUERY and follows_query:
            if shape[dims[operand]] % mesh.size():
                raise UserError(
                    f"{operand.role.name} has {shape[dims[operand]]} heads, which {mesh.size()} TP ranks cannot share. "
                    "Use a TP size that divides them."
                )
            operand.target_placement = Shard(dims[operand])


def sum_gradient_over_tp(operand: Operand, tensor: Tensor, query: Operand) -> Tensor:
    """Sum a plain tensor's gradient over the TP ranks, if each of them uses it for its own query heads.

    Args:
        operand: The tensor's operand.
        tensor: Its plain tensor, as the module receives it.
        query: The query's operand.

    Returns:
        A tensor with the same values.
    """
    if (tp := operand.tp) is None or query.target_placement.is_replicate() or not tp.placement.is_replicate():
        return tensor
    return tp.wrap(tensor).to_local(grad_placements=[Partial()])


def _infer_plain_tp(plain: Operand, dim: int, query: Operand, whole: TensorParallel) -> TensorParallel:
    """Infer from its size whether a plain tensor beside a TP-sharded query has all heads, or only the local ones."""
    if plain.role.key_side:
        raise UserError(f"TP has sharded the query's heads, so pass {plain.role.name} as a DTensor on its mesh too.")
    if plain.heads == query.heads:
        return whole
    if plain.heads * whole.mesh.size() != query.heads:
        raise UserError(f"{plain.role.name} has {plain.heads} heads, and the query {query.heads} on all TP ranks.")
    return TensorParallel(whole.mesh, Shard(dim), [size * whole.mesh.size() for size in plain.shape])
