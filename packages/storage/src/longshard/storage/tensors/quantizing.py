"""Quantize the tensors of an export in blocks, a few rows at a time.

A block keeps the factor that it has in the source for as long as its values suit that. Unchanged values then get their
old codes back, and the others are rounded once. A new factor would round every value of the block a second time.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from longshard.collectives import failing_together
from longshard.dtensor import UserError

from .chunking import row_chunks
from .quantization import Scaling, factor_values
from .reading import TensorFiles
from .rounding import NumberFormat, QuantizationCost
from .writing import DTYPES, Item, stacked

_SMALLEST_FACTOR = 2.0**-126


class Quantizer:
    """Turns the items of some weights into those of their codes and their factors.

    Args:
        scalings: How to quantize each weight, by its key.
        source: The folder that the model was loaded from, under the same keys. It need not be quantized.
        powers_of_two: Whether new factors are powers of two even if their dtype could hold others.
        stochastic: Whether a changed value is rounded up or down at random, so that it is right on average.
        group: The ranks that hold the items between them, and all make each call. Without it, this process has all.
        device: The device on which the group's collectives run.
    """

    def __init__(
        self,
        scalings: Mapping[str, Scaling],
        source: TensorFiles | None,
        *,
        powers_of_two: bool = False,
        stochastic: bool = False,
        group: dist.ProcessGroup | None = None,
        device: torch.device | None = None,
    ) -> None:
        self._scalings, self._group, self._device = scalings, group, device
        self._settings = _Settings(source, powers_of_two, stochastic, group.rank() if group else 0)
        self._matrices: list[_Matrix] = []
        self._all_values = self._quantized_values = 0

    def quantized(self, items: Sequence[Item], *, keep_dtypes: bool) -> list[Item]:
        """Return the items, with those of its codes and its factors in place of each weight that is to be quantized.

        Args:
            items: An export's tensors.
            keep_dtypes: Whether the other tensors get the dtypes that they have in the source.
        """
        results, source, first = list[Item](), self._settings.source if keep_dtypes else None, len(self._matrices)
        for item in items:
            self._all_values += math.prod(item.shape)
            if (scaling := self._scalings.get(item.key)) is None:
                entry = source.entries.get(item.key) if source and item.key not in source.scalings else None
                results.append(_restoring(item, source) if source and entry and entry.shape == item.shape else item)
                continue
            self._quantized_values += math.prod(item.shape)
            parts = enumerate(item.parts) if item.parts else [(None, item)]
            self._matrices += (matrices := [_Matrix(part, expert, scaling, self._settings) for expert, part in parts])
            for halves in zip(*(matrix.items() for matrix in matrices), strict=True):
                results.append(stacked(halves) if item.parts else halves[0])
        self._share_peaks(self._matrices[first:])
        return results

    def _share_peaks(self, matrices: "list[_Matrix]") -> None:
        """Find the largest magnitudes in the blocks whose rows lie on several ranks."""
        with failing_together(self._group) if self._group else nullcontext():
            for matrix in matrices:
                matrix.find_shared_peaks()
        if own := [peaks for matrix in matrices for peaks in matrix.shared_peaks.values()]:
            combined = self._reduced(torch.cat(own), dist.ReduceOp.MAX)
            for peaks, found in zip(own, combined.split([len(peaks) for peaks in own]), strict=True):
                peaks.copy_(found)

    def cost(self) -> QuantizationCost | None:
        """Say what the rounding has cost, once every row has been written, or `None` if nothing was quantized."""
        if not self._matrices:
            return None
        sums = sum((matrix.sums for matrix in self._matrices), torch.zeros(4, dtype=torch.float64))
        size, error, update, kept = self._reduced(sums.float(), dist.ReduceOp.SUM).tolist()
        size, share = size or 1.0, self._quantized_values / self._all_values
        return QuantizationCost(share, (error / size) ** 0.5, (update / size) ** 0.5, kept / update if update else 1.0)

    def _reduced(self, values: Tensor, operation: dist.ReduceOp.RedOpType) -> Tensor:
        if self._group is not None:
            dist.all_reduce(values := values.to(self._device), operation, self._group)
        return values.cpu()


def _restoring(item: Item, source: TensorFiles) -> Item:
    """Give an unquantized tensor its dtype in the source, and the source's values where it only holds them in bf16."""

    def restored(part: Item, expert: int | None) -> Item:
        def read(rows: slice) -> Tensor:
            values = part.read(rows).cpu()
            return _restored(values, source.read(item.key, rows, expert)) if values.is_floating_point() else values

        return replace(part, dtype=DTYPES[source.entries[item.key].dtype], read=read)

    return stacked([restored(part, n) for n, part in enumerate(item.parts)]) if item.parts else restored(item, None)


def _restored(values: Tensor, original: Tensor) -> Tensor:
    # This also undoes a merge's change of -0 into 0.
    return torch.where((values == original) | (values == original.bfloat16()), original, values)


class _Settings(NamedTuple):
    source: TensorFiles | None
    powers_of_two: bool
    stochastic: bool
    rank: int


class _Blocks(NamedTuple):
    """This rank's rows of some consecutive blocks."""

    first_row: int
    values: Tensor
    original: Tensor | None
    """The same rows in the source."""
    factors: Tensor


class _Matrix:
    """One weight, or one expert's part of a stacked weight."""

    def __init__(self, item: Item, expert: int | None, scaling: Scaling, settings: _Settings) -> None:
        self._item, self._expert, self._scaling, self._settings = item, expert, scaling, settings
        self._format, source = NumberFormat.of(scaling.dtype), settings.source
        held = [replica[settings.rank] for replica in item.replicas if settings.rank in replica]
        self._own = held[0] if held else range(0 if item.replicas else item.shape[0])
        entry = source.entries.get(item.key) if source else None
        self._source = source if entry and entry.shape[-2:] == item.shape else None
        before = self._source.scalings.get(item.key) if self._source else None
        self._may_keep = before is not None and (before.dtype, before.block) == (scaling.dtype, scaling.block)
        self.shared_peaks: dict[int, Tensor] = {}
        """For each row of blocks that the ranks cut, the largest magnitude in each block."""
        self.sums = torch.zeros(4, dtype=torch.float64)
        """The squares of the values, of their errors and of their updates, and the updates times what is kept."""

    def items(self) -> tuple[Item, Item]:
        (rows, columns), (height, width), scaling = self._item.shape, self._scaling.block, self._scaling
        stored = columns // 2 if self._format.dtype == torch.int8 else columns
        codes = Item(self._item.key, (rows, stored), self._format.dtype, self._codes, self._item.replicas)
        # A block's factor comes from the rank that holds its first row.
        replicas = [
            {
                rank: own
                for rank, held in replica.items()
                if (own := range(-(-held.start // height), -(-held.stop // height)))
            }
            for replica in self._item.replicas
        ]
        shape = -(-rows // height), -(-columns // width)
        return codes, Item(scaling.factors, shape, DTYPES[scaling.factor_dtype], self._factors, replicas)

    def find_shared_peaks(self) -> None:
        height, width = self._scaling.block
        starts = (held.start for replica in self._item.replicas[:1] for held in replica.values())
        for block in sorted({start // height for start in starts if start % height}):
            rows, none = self._held(slice(block, block + 1)), torch.zeros(-(-self._item.shape[1] // width))
            is_held = rows.start < rows.stop
            self.shared_peaks[block] = self._peaks(self._read(rows)[0], rows)[0] if is_held else none

    def _held(self, blocks: slice) -> slice:
        height = self._scaling.block[0]
        return slice(max(self._own.start, blocks.start * height), min(self._own.stop, blocks.stop * height))

    def _read(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        values = self._item.read(rows).to("cpu", torch.float32)
        if self._source is None:
            return values, None
        original = self._source.read(self._item.key, rows, self._expert).float()
        return _restored(values, original), original

    def _peaks(self, values: Tensor, rows: slice) -> Tensor:
        """Return the largest magnitude that these rows have in each block."""
        height, width = self._scaling.block
        by_row = pad(values.abs(), (0, -values.shape[1] % width)).unflatten(1, (-1, width)).amax(2)
        return pad(by_row, (0, 0, rows.start % height, -rows.stop % height)).view(-1, height, by_row.shape[1]).amax(1)

    def _blocks(self, blocks: slice) -> _Blocks:
        values, original = self._read(rows := self._held(blocks))
        peaks = self._peaks(values, rows)
        for block, shared in self.shared_peaks.items():
            if blocks.start <= block < blocks.stop:
                peaks[block - blocks.start] = shared
        if not peaks.isfinite().all():
            raise UserError(f"{self._item.key} is not finite, so it cannot be quantized.")
        factors = (peaks / self._format.largest).clamp_min(_SMALLEST_FACTOR)
        if self._settings.powers_of_two or self._scaling.has_exponents:
            factors = factors.log2().ceil().exp2()
        if self._source and self._may_keep:
            height = self._scaling.block[0]
            whole = slice(blocks.start * height, min(blocks.stop * height, self._item.shape[0]))
            codes, stored = self._source.read_quantized(self._item.key, whole, self._expert)
            before = (
                original if original is not None and whole == rows else self._scaling.dequantize(codes, stored, whole)
            )
            old = factor_values(stored)
            suits = (peaks <= self._format.limit * old.abs()) & (2 * peaks >= self._peaks(before, whole))
            factors = torch.where(suits, old, factors)
        dtype = torch.float8_e8m0fnu if self._scaling.has_exponents else DTYPES[self._scaling.factor_dtype]
        return _Blocks(rows.start, values, original, factors.to(dtype).view(DTYPES[self._scaling.factor_dtype]))

    def _factors(self, blocks: slice) -> Tensor:
        chunks = row_chunks(range(blocks.start, blocks.stop), (0, self._scaling.block[0], self._item.shape[1]))
        return torch.cat([self._blocks(chunk).factors.view(torch.uint8) for chunk in chunks]).view(
            DTYPES[self._scaling.factor_dtype]
        )

    def _codes(self, rows: slice) -> Tensor:
        blocks = self._blocks(self._scaling.factor_rows(rows))
        own = slice(rows.start - blocks.first_row, rows.stop - blocks.first_row)
        values, original = blocks.values[own], None if blocks.original is None else blocks.original[own]
        factors = self._scaling.for_each_row(factor_values(blocks.factors), rows)
        factors = factors.repeat_interleave(self._scaling.block[1], 1)[:, : values.shape[1]]
        noise = None
        if self._settings.stochastic:
            seed = zlib.crc32(repr((self._item.key, self._expert, rows.start)).encode())
            noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(seed)) - 0.5
            noise = noise if original is None else noise.masked_fill_(values == original, 0)
        numbers = self._format.rounded((values / factors).nan_to_num_(0), noise)
        stored = numbers * factors
        self.sums[:2] += torch.stack([values.square().sum(), (stored - values).square().sum()])
        if original is not None:
            update = values - original
            self.sums[2:] += torch.stack([update.square().sum(), (update * (stored - original)).sum()])
        return self._format.encode(numbers)
