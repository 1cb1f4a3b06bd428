"""A model's tensors by their names in its `state_dict()`, as `Item`s whose rows are read only when they are needed.

A parameter that holds all of a layer's experts is a result of `stacked`, with one part for each expert.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longshard.storage import Item, stacked

from ..files.stored_tensors import StoredTensor
from ..registry import spec_of

Weights = dict[str, Item]
Read = Callable[[str, slice, int | None], Tensor]
"""Returns some rows of a key's tensor, or of one expert in it."""


def read_weights(
    model: PreTrainedModel,
    read: Read,
    layout: Sequence[StoredTensor],
    dtype: torch.dtype,
    *,
    rounded: bool = True,
) -> Weights:
    """Join a folder's tensors into the model's. A tied head is listed too.

    Args:
        model: The model, on the meta device.
        read: Reads its folder, as `WeightFiles.read` does.
        layout: Where that folder holds each tensor.
        dtype: What the parameters are rounded to, except for those that the spec keeps in fp32.
        rounded: Whether they are rounded when they are read, and not only when they are written.
    """
    spec, weights = spec_of(model.config), Weights()

    def item_of(stored: StoredTensor) -> Item:
        is_cast = isinstance(stored.tensor, nn.Parameter) and not spec.is_fp32_parameter(stored.name)
        own, expert = dtype if is_cast else stored.tensor.dtype, stored.expert if stored.fused else None
        read_as = own if rounded or not is_cast else torch.float32
        return Item(stored.key, stored.shape, own, lambda rows: read(stored.key, rows, expert).to(read_as))

    pieces = defaultdict[str, dict[int | None, list[StoredTensor]]](lambda: defaultdict(list))
    for stored in layout:
        pieces[stored.name][stored.expert].append(stored)
    for name, by_expert in pieces.items():
        items = [joined(name, [item_of(part) for part in parts]) for parts in by_expert.values()]
        weights[name] = items[0] if None in by_expert else stacked(items)
    head = f"{spec.paths.head}.weight"
    weights.setdefault(head, replace(weights[f"{spec.paths.embedding}.weight"], key=head))
    return weights


def laid_out(weights: Weights, layout: Sequence[StoredTensor]) -> list[Item]:
    """Cut the weights into the tensors of a folder. This is the inverse of `read_weights`."""
    items = []
    for _, group in groupby(layout, lambda stored: stored.key):
        first, *others = group
        pieces = [_piece(weights[stored.name], stored) for stored in (first, *others)]
        items.append(stacked(pieces) if first.fused else pieces[0])
    return items


def joined(key: str, items: Sequence[Item]) -> Item:
    """Return the tensor that has the rows of these, one after another."""

    def read(rows: slice) -> Tensor:
        found, start = [], 0
        for item in items:
            if own := range(max(rows.start - start, 0), min(rows.stop - start, item.shape[0])):
                found.append(item.read(slice(own.start, own.stop)))
            start += item.shape[0]
        return torch.cat(found)

    return Item(key, (sum(item.shape[0] for item in items), *items[0].shape[1:]), items[0].dtype, read)


def whole(item: Item) -> Tensor:
    """Read all of a tensor, and upcast it to fp32 unless it holds integers."""
    values = item.read(slice(0, item.shape[0]))
    return values.float() if values.is_floating_point() else values


def scaled(matrix: Item, factor: Tensor | float) -> Item:
    """Multiply a matrix, or each expert's, by a number, or each column by its own."""
    if matrix.parts:
        return stacked([scaled(part, factor) for part in matrix.parts])
    return replace(matrix, read=lambda rows: matrix.read(rows).float() * factor)


def rows_of(item: Item, first: int, count: int) -> Item:
    """Return the tensor that has some consecutive rows of this one."""
    shape = count, *item.shape[1:]
    return Item(item.key, shape, item.dtype, lambda rows: item.read(slice(first + rows.start, first + rows.stop)))


def _piece(weight: Item, stored: StoredTensor) -> Item:
    source = weight if stored.expert is None else weight.parts[stored.expert]
    return replace(rows_of(source, stored.first_row, stored.shape[0]), key=stored.key)
