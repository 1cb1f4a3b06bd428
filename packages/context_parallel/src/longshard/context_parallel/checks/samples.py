"""Build a probe's trials from a module's real call.

A trial has the sequence's first tokens, split over the ranks again. Floating-point roles get random values, since real
ones may be too small or too uniform to show a difference. Everything else is truncated from the real call, because a
prefix of causal indices, masks and positions is valid too.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from longshard.collectives import gather_objects
from longshard.dtensor import Assignment, SequenceLayout

from .isolation import fresh_copy, map_leaves
from .trial import CannotRun, RealCall, Trial

_MAX_CHOICES = 16

QueryDims = Mapping[tuple[tuple[int, ...], ...], int | None]
"""For the tensors that have these shapes on the ranks, the dimension that holds each rank's own queries."""


class LayoutKind(NamedTuple):
    """The properties of a layout for which a module may be right or wrong."""

    balanced: bool
    """Whether it is anything other than one run of tokens for each rank, in rank order."""
    packed: bool

    @classmethod
    def of(cls, layout: SequenceLayout) -> "LayoutKind":
        """Return the kind of a layout."""
        documents = [size for size in layout.assignment.documents if size]
        return cls(balanced=bool((layout.assignment.order.diff() != 1).any()), packed=len(documents) > 1)


class Sampler:
    """Makes the trials of one call. All ranks construct it and call its methods together."""

    def __init__(self, call: RealCall, make_arguments: Callable[[SequenceLayout], Mapping[str, object]] | None) -> None:
        self.call, self._make_arguments = call, make_arguments
        arguments, queries = call.context.arguments, call.view.module_layout(call.layout)
        taken = {*call.context.locations.values(), *dict(arguments.layouts()), *self._users_arguments(queries)}
        values = {location: arguments[location] for location in arguments.locations() if location not in taken}
        self.others = OtherArguments(values, call.layout, queries)

    def trial(self, length: int, kind: LayoutKind, query_dims: QueryDims, *, all_heads: bool) -> Trial:
        """Make a trial of the first `length` tokens. If that fails on any rank, raise `CannotRun` on all."""
        real, problem = self.call.layout, None
        ends = [0, *(min(end, length) for end in itertools.accumulate(real.assignment.documents))]
        documents = [end - start for start, end in itertools.pairwise(ends) if end > start]
        origins = torch.arange(length, device="cpu")  # the real token that each of the trial's tokens copies
        if kind.packed and len(documents) == 1 and length > 2 and not self.others.describe_tokens:
            # The single document becomes two shorter prefixes of itself.
            documents = [length // 3, length - length // 3]
            origins[documents[0] :] -= documents[0]
        if length == real.length and kind.balanced == LayoutKind.of(real).balanced:
            assignment = replace(real.assignment, documents=tuple(documents))
        else:
            split = Assignment.balanced if kind.balanced else Assignment.contiguous
            assignment = split(length, real.mesh.size(), documents)
        try:
            roles, others = self._roles(origins, all_heads=all_heads), self.others.truncate(query_dims, length)
        except (CannotRun, torch.OutOfMemoryError) as error:
            problem = str(error)
        self.call.stop_if_any(problem)
        layout = SequenceLayout(assignment, real.mesh)
        return Trial(self.call, layout, roles, all_heads, lambda part: others(part) | self._users_arguments(part))

    def real_trial(self) -> Trial:
        """Make a trial with the real call's layout, heads and other arguments. It can run only sharded."""
        real = self.call.layout
        return replace(
            self.trial(real.length, LayoutKind.of(real), {}, all_heads=False),
            layout=real,
            other_arguments=lambda part: self.others.copied() | self._users_arguments(part),
        )

    def _users_arguments(self, queries: SequenceLayout) -> dict[Any, object]:
        made = self._make_arguments(queries) if self._make_arguments else {}
        return {self.call.context.arguments.location_of(name): value for name, value in made.items()}

    def _roles(self, origins: Tensor, *, all_heads: bool) -> dict[str, Tensor]:
        """Make each role's tensor for all of a trial's tokens, equal on every rank."""
        context, tensors, roles = self.call.context, self.call.tensors, dict[str, Tensor]()
        generator = torch.Generator(context.query.argument.device).manual_seed(0)
        for name, operand in context.operands.items():
            tensor, dim, role = tensors[name], operand.seq_dim, operand.role
            same_side = (other for other in roles if context.operands[other].role.key_side == role.key_side)
            if same_tensor := next((other for other in same_side if tensors[other] is tensor), None):
                roles[name] = roles[same_tensor]
                continue
            if tensor.dtype in (torch.int32, torch.int64) and not role.key_side and dim < tensor.ndim - 1:
                roles[name] = _sampled_indices(tensor, dim, self.call.layout, origins)
                continue
            shape = operand.tp.whole_shape(tensor) if all_heads and operand.tp else list(tensor.shape)
            # A TP-sharded shape already counts the heads from before the all-to-all.
            head_parts = 1 if operand.tp and operand.tp.placement.is_shard() else self.call.view.ulysses_heads.count
            if all_heads and head_parts > 1:
                shape[role.head_dims[0]] *= head_parts
            # Cross-attention's keys keep a length of their own.
            if not role.key_side or shape[dim] == self.call.layout.length:
                shape[dim] = len(origins)
            values = torch.randn(shape, generator=generator, device=generator.device)
            roles[name] = (values.abs() + 1 if role.positive else values).to(tensor.dtype)
        return roles


def _sampled_indices(shard: Tensor, dim: int, real: SequenceLayout, origins: Tensor) -> Tensor:
    """Return the real top-k indices of the tokens `origins`, renumbered as rows of the trial."""
    length, origins = len(origins), origins.to(shard.device)
    indices = _gather_prefix(shard, dim, real.positions, length, real).movedim(dim, -2)[..., origins, :]
    rows = torch.arange(length, device=shard.device)[:, None]
    indices = torch.where(indices < 0, indices, indices + rows - origins[:, None])
    # A key lies beyond the trial if the selection is not causal, or fills spare slots with masked keys.
    indices = torch.where(indices >= length, -1 if (indices < 0).any() else rows, indices)
    return indices.movedim(-2, dim).to(shard.dtype).contiguous()


def _gather_prefix(shard: Tensor, dim: int, positions: Tensor, length: int, layout: SequenceLayout) -> Tensor:
    """Gather the first `length` tokens of a tensor of which this rank holds `positions`. Ranks may overlap."""
    count = int((positions < length).sum())
    local = (positions[:count].clone(), shard.detach().narrow(dim, 0, count).to("cpu", copy=True))
    rows = local[1].new_empty((length, *local[1].movedim(dim, 0).shape[1:]))
    for indices, values in (*gather_objects(layout.mesh.get_group(), local), local):
        rows[indices] = values.movedim(dim, 0)
    return rows.movedim(0, dim).contiguous().to(shard.device)


class OtherArguments:
    """The arguments that a style passes through, such as masks, RoPE's angles and scales.

    All ranks construct it together.

    Args:
        values: The arguments, by location.
        real: The layout of the call on the CP mesh.
        queries: The layout of the queries that the module sees.
    """

    def __init__(self, values: dict[Any, object], real: SequenceLayout, queries: SequenceLayout) -> None:
        self._values, self._real, self._queries = values, real, queries
        leaves: list[object] = []
        map_leaves(leaves.append, values)
        self._tensors = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values())
        numbers = [leaf for leaf in leaves if type(leaf) is int]
        local = (len(queries.positions), [tuple(tensor.shape) for tensor in self._tensors], numbers)
        counts, shapes, all_numbers = zip(*gather_objects(real.mesh.get_group(), local), strict=True)
        self._counts = counts
        same_structure = len(set(map(len, shapes))) == 1
        self._shapes = list(zip(*shapes, strict=True)) if same_structure else []
        # An offset or a local length says nothing about another sequence.
        self._any_length = same_structure and all(each == all_numbers[0] for each in all_numbers)
        self.describe_tokens = (
            not self._any_length
            or real.length in numbers
            or any(real.length in shapes[0] or self._query_dims(shapes) for shapes in self._shapes)
            or any(tensor.ndim and not tensor.is_floating_point() for tensor in self._tensors)
        )
        """Whether any argument may depend on this sequence's tokens."""

    def has_mask(self) -> bool:
        """Return whether any argument is a boolean or additive mask of shape `[..., local queries, keys]`."""
        shape = (len(self._queries.positions), self._real.length)
        masks = (tensor for tensor in self._tensors if tensor.shape[-2:] == shape and not isinstance(tensor, DTensor))
        return any(mask.dtype == torch.bool or bool((mask.float() <= -1e4).any()) for mask in masks)

    def copied(self) -> dict[Any, object]:
        """Return copies of the real arguments, for a run that may change them."""
        values: dict[Any, object] = map_leaves(fresh_copy, self._values)
        return values

    def query_dim_choices(self) -> Iterator[QueryDims]:
        """Yield each choice of the dimensions that hold the queries, including none. Sizes can match by chance."""
        choices = {shapes: [*self._query_dims(shapes), None] for shapes in self._shapes}
        for dims in itertools.islice(itertools.product(*choices.values()), _MAX_CHOICES):
            yield dict(zip(choices, dims, strict=True))

    def truncate(self, query_dims: QueryDims, length: int) -> Callable[[SequenceLayout], dict[Any, object]]:
        """Return a function from a layout of the first `length` tokens to the arguments. All ranks call this."""
        shorter = length < self._real.length
        truncated = {
            id(tensor): self._truncate_tensor(tensor, query_dims.get(shapes), length)
            for tensor, shapes in zip(self._tensors, self._shapes, strict=False)
        }
        if shorter and not self._any_length:
            raise CannotRun("the ranks pass different numbers")
        for whole, _ in truncated.values():
            # On a device, an index that is out of range ends the process.
            if shorter and whole.ndim and not whole.is_floating_point() and (whole.long() > length).any():
                raise CannotRun("an integer tensor points beyond the probe")

        def convert(leaf: Any, layout: SequenceLayout) -> Any:
            if id(leaf) not in truncated:
                return length if type(leaf) is int and leaf == self._real.length else fresh_copy(leaf)
            whole, dim = truncated[id(leaf)]
            if isinstance(leaf, DTensor) and layout.mesh.size() > 1:
                return fresh_copy(leaf)
            return fresh_copy(whole if dim is None else layout.shard(whole, dim))

        return lambda layout: map_leaves(lambda leaf: convert(leaf, layout), self._values)

    def _query_dims(self, shapes: tuple[tuple[int, ...], ...]) -> list[int]:
        if self._queries.mesh.size() == 1 or len(set(map(len, shapes))) > 1:
            return []
        return [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if sizes == self._counts]

    def _truncate_tensor(self, tensor: Tensor, query_dim: int | None, length: int) -> tuple[Tensor, int | None]:
        """Return a tensor for all tokens of a trial, and the dimension in which each rank gets only its queries."""
        if isinstance(tensor, DTensor):
            tensor, query_dim = tensor.full_tensor().detach(), None
        for dim, size in enumerate(tensor.shape):
            if dim != query_dim and size == self._real.length > length:
                tensor = tensor.narrow(dim, 0, length)
        if query_dim is not None:
            tensor = _gather_prefix(tensor, query_dim, self._queries.positions, length, self._real)
        elif tensor.ndim == 1 and not tensor.is_floating_point() and tensor[-1:].tolist() == [self._real.length]:
            tensor = tensor.clamp(max=length)  # cumulative lengths
        return tensor, query_dim
