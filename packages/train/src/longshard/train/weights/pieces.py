"""Where each tensor of a Hugging Face folder lies in the model.

On disk every expert has three keys; in memory a layer's experts are two fused parameters, which the ranks split by
experts and by rows. Either way, what a rank holds of a key is a range of its rows.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from longshard.fully_shard import local_part
from longshard.kernels.internal import Packing
from longshard.models.internal import StoredTensor, stored_tensors
from longshard.storage import Box, Boxes, boxes_of


class Piece(NamedTuple):
    """One tensor of the folder, and the part of it that this rank holds."""

    key: str
    name: str
    """The name of the parameter or buffer in a model without adapters."""
    shape: tuple[int, ...]
    tensor: Tensor
    """The parameter or buffer that holds it."""
    box: Box
    """This rank's part of `tensor`."""
    replicas: list[dict[int, range]]
    """For each whole copy of it, the ranks that hold any, with their rows."""
    expert: int | None = None
    """If `tensor` holds all of a layer's experts, the number of this one."""
    first_row: int = 0
    """Where its rows begin among those of `tensor`, or of the expert, which may join several projections."""
    fused: bool = False
    """Whether the key holds all the experts, of which this is one."""
    packing: Packing | None = None
    """The layout of `tensor`, if that is packed."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the values. A packed tensor's own is that of bytes."""
        return self.tensor.dtype if self.packing is None else self.packing.dtype

    @property
    def own_rows(self) -> range:
        """The rows of the stored tensor that this rank holds."""
        return _rows_in(self.box, self.expert, self.first_row, self.shape[0])

    def local(self, rows: slice) -> Tensor:
        """Return a view of rows that this rank holds."""
        held, start = local_part(self.tensor).detach(), self.box[0].start
        if self.expert is not None:
            held, start = held[self.expert - start], self.box[1].start
        return held.narrow(0, self.first_row + rows.start - start, rows.stop - rows.start)


def pieces_of(model: PreTrainedModel, listed: Iterable[StoredTensor] | None = None) -> Iterator[Piece]:
    """Yield each of these stored tensors, or by default of `stored_tensors(model)`, with the ranks that hold it."""
    replicas_of = cache(holders_of)  # every layer is sharded alike
    for _, parts in groupby(stored_tensors(model) if listed is None else listed, lambda stored: stored.name):
        first, *others = parts
        boxes = boxes_of(first.tensor)
        for stored in (first, *others):
            replicas = replicas_of(boxes, stored.expert, stored.first_row, stored.shape[0])
            yield Piece(box=boxes.own, replicas=replicas, **stored._asdict())


def holders_of(boxes: Boxes, expert: int | None, first_row: int, count: int) -> list[dict[int, range]]:
    """Compute `Piece.replicas` for a piece of `count` rows."""
    return [
        {rank: rows for rank, box in replica.items() if (rows := _rows_in(box, expert, first_row, count))}
        for replica in boxes.replicas
    ]


def _rows_in(box: Box, expert: int | None, first_row: int, count: int) -> range:
    """Return the rows of a stored tensor that a box holds. It has `count` rows, from `first_row` on."""
    if expert is not None and expert not in box[0]:
        return range(0)
    held = box[0] if expert is None else box[1]
    return range(max(0, held.start - first_row), min(count, held.stop - first_row))
