"""Build the arguments of a probe from those of a module's real call.

A probe has the sequence's first tokens, split over the ranks again. Floating-point roles get random values, since real
ones may be too small or too uniform to show a difference. Everything else is truncated from the real call, because a
prefix of causal indices, masks and positions is valid too.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from longshard.collectives import gather_objects
from longshard.dtensor import Assignment, SequenceLayout

from .context import CallContext
from .isolation import fresh_copy, map_leaves
from .operands import Operand

_MAX_CHOICES = 16


class CannotTruncate(Exception):
    """An argument has no counterpart at the probe's length."""


@dataclass(frozen=True)
class Sample:
    """The tokens of one probe."""

    layout: SequenceLayout
    """Their layout over the CP mesh."""
    origins: Tensor
    """int64 `[length]`: the token of the real sequence that each one copies."""


def is_balanced(layout: SequenceLayout) -> bool:
    """Return whether the layout is anything other than one run for each rank, in rank order."""
    return bool((layout.assignment.order.diff() != 1).any())


def take_sample(real: SequenceLayout, length: int, *, balanced: bool, packed: bool) -> Sample:
    """Take the first `length` tokens. With `packed`, a single document becomes two shorter prefixes of it."""
    ends = [0, *(min(end, length) for end in itertools.accumulate(real.assignment.documents))]
    documents = [end - start for start, end in itertools.pairwise(ends) if end > start]
    origins = torch.arange(length, device="cpu")
    if packed and len(documents) == 1 and length > 2:
        documents = [length // 3, length - length // 3]
        origins[documents[0] :] -= documents[0]
    if length == real.length and balanced == is_balanced(real):
        return Sample(SequenceLayout(replace(real.assignment, documents=tuple(documents)), real.mesh), origins)
    split = Assignment.balanced if balanced else Assignment.contiguous
    return Sample(SequenceLayout(split(length, real.mesh.size(), documents), real.mesh), origins)


def _gather_prefix(shard: Tensor, dim: int, positions: Tensor, length: int, layout: SequenceLayout) -> Tensor:
    """Gather the first `length` tokens of a tensor of which this rank holds `positions`. Ranks may overlap."""
    count = int((positions < length).sum())
    local = (positions[:count].clone(), shard.detach().narrow(dim, 0, count).to("cpu", copy=True))
    rows = local[1].new_empty((length, *local[1].movedim(dim, 0).shape[1:]))
    for indices, values in (*gather_objects(layout.mesh.get_group(), local), local):
        rows[indices] = values.movedim(dim, 0)
    return rows.movedim(0, dim).contiguous().to(shard.device)


def make_role_tensors(
    context: CallContext, tensors: dict[str, Tensor], real: SequenceLayout, sample: Sample, head_parts: int | None
) -> dict[str, Tensor]:
    """Make each role's tensor for all tokens of the sample, equal on every rank. All ranks call this together.

    `tensors` are what the module is about to receive. The results have the heads of all TP ranks and of `head_parts`
    Ulysses ranks. With `head_parts=None`, they have only the heads of `tensors`.
    """
    generator, roles = torch.Generator(context.query.argument.device).manual_seed(0), dict[str, Tensor]()
    for name, operand in context.operands.items():
        tensor, dim, role = tensors[name], operand.seq_dim, operand.role
        same_side = (other for other in roles if context.operands[other].role.key_side == role.key_side)
        if same_tensor := next((other for other in same_side if tensors[other] is tensor), None):
            roles[name] = roles[same_tensor]
            continue
        if tensor.dtype in (torch.int32, torch.int64) and not role.key_side and dim < tensor.ndim - 1:
            roles[name] = _sampled_indices(operand, tensor, real, sample)
            continue
        shape = operand.tp.whole_shape(tensor) if head_parts and operand.tp else list(tensor.shape)
        if head_parts and head_parts > 1:
            sharded = operand.tp is not None and operand.tp.placement.is_shard()
            # A TP-sharded shape already counts the heads from before the all-to-all.
            shape[role.head_dims[0]] *= 1 if sharded else head_parts
        # Cross-attention's keys have a length of their own.
        own_length = role.key_side and shape[dim] != real.length
        shape[dim] = shape[dim] if own_length else sample.layout.length
        values = torch.randn(shape, generator=generator, device=generator.device)
        roles[name] = (values.abs() + 1 if role.positive else values).to(tensor.dtype)
    return roles


def _sampled_indices(operand: Operand, shard: Tensor, real: SequenceLayout, sample: Sample) -> Tensor:
    """Return the real top-k indices of the sample's tokens, renumbered as rows of the sample."""
    length, dim = sample.layout.length, operand.seq_dim
    prefix = _gather_prefix(shard, dim, real.positions, length, real).movedim(dim, -2)
    rows, origins = torch.arange(length, device=shard.device)[:, None], sample.origins.to(shard.device)
    indices = prefix[..., origins, :]
    indices = torch.where(indices < 0, indices, indices + rows - origins[:, None])
    if (beyond := indices >= length).any():
        # The selection is not causal, or it fills spare slots with masked keys.
        if (prefix < 0).any():
            indices = indices.masked_fill(beyond, -1)
        elif indices.shape[-1] <= length:
            recent = ((rows - torch.arange(indices.shape[-1], device=shard.device)) % length).sort().values
            indices = torch.where(beyond.any(-1, keepdim=True), recent, indices)
        else:
            raise CannotTruncate(f"{operand.role.name} selects more keys than the probe has")
    return indices.movedim(-2, dim).to(shard.dtype).contiguous()


class TruncatedTensor(NamedTuple):
    """A tensor argument that has no role, for all tokens of a probe."""

    whole: Tensor
    query_dim: int | None


QueryDims = Mapping[tuple[tuple[int, ...], ...], int | None]
"""For the tensors that have these shapes on the ranks, the dimension that holds each rank's own queries."""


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
        self._same_structure = len(set(map(len, shapes))) == 1
        self._shapes = list(zip(*shapes, strict=True)) if self._same_structure else []
        # An offset or a local length says nothing about another sequence.
        self._any_length = self._same_structure and all(
            other_numbers == all_numbers[0] for other_numbers in all_numbers
        )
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
            id(tensor): self._truncate_tensor(tensor, query_dims[shapes], length)
            for tensor, shapes in zip(self._tensors, self._shapes, strict=False)
        }
        if shorter and not self._any_length:
            raise CannotTruncate("the ranks pass different numbers")
        for whole, _ in truncated.values():
            # On a device, an index that is out of range ends the process.
            if shorter and whole.ndim and not whole.is_floating_point() and (whole.long() > length).any():
                raise CannotTruncate("an integer tensor points beyond the probe")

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

    def _truncate_tensor(self, tensor: Tensor, query_dim: int | None, length: int) -> TruncatedTensor:
        if isinstance(tensor, DTensor):
            tensor, query_dim = tensor.full_tensor().detach(), None
        for dim, size in enumerate(tensor.shape):
            if dim != query_dim and size == self._real.length > length:
                tensor = tensor.narrow(dim, 0, length)
        if query_dim is not None:
            tensor = _gather_prefix(tensor, query_dim, self._queries.positions, length, self._real)
        elif tensor.ndim == 1 and not tensor.is_floating_point() and tensor[-1:].tolist() == [self._real.length]:
            tensor = tensor.clamp(max=length)  # cumulative lengths
        return TruncatedTensor(tensor, query_dim)
