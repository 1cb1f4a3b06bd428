"""Read the safetensors files of a model's folder, a few rows at a time."""

import hashlib
import json
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from torch import Tensor

from longshard.collectives import failing_together, gather_objects
from longshard.collectives.internal import gather_on_first
from longshard.dtensor import UserError

from ..folders.model_files import CONFIG, INDEX, INDEXER_SETTINGS, INDEXER_WEIGHTS, SINGLE, indexed_files
from .quantization import E4M3, factor_values, find_scalings, fp8_block
from .writing import DTYPES, Item, stacked


class TensorInfo(NamedTuple):
    """Where a tensor is stored, and how."""

    file: Path
    shape: tuple[int, ...]
    """The shape after dequantizing. FP4 stores two values in a byte, so its stored shape differs."""
    dtype: str
    """The stored dtype, as safetensors names it."""


class TensorFiles:
    """The tensors of a model's folder, with those of its added indexers. Nothing but safetensors and JSON is read.

    Args:
        folder: A folder with a `config.json`, which says how the weights are quantized.

    Attributes:
        config: The content of `config.json`.
        files: The safetensors files.
        entries: Every stored tensor by its key, except for the scale factors of quantized weights.
        scalings: How each weight in FP8 or FP4 is quantized, by its key.

    Raises:
        UserError: If a file is missing or damaged, or the weights are quantized other than in blocks of FP8 or FP4.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: dict[str, Any] = json.loads((folder / CONFIG).read_bytes())
        block = fp8_block(self.config, folder)
        self.files = _list_files(folder)
        self._settings = json.dumps(self.config, sort_keys=True)
        if (folder / INDEXER_WEIGHTS).exists():
            self.files.append(folder / INDEXER_WEIGHTS)
            self._settings += "".join(file.read_text() for file in folder.glob(INDEXER_SETTINGS))

        found = {key: entry for file in self.files for key, entry in _read_header(file)}
        try:
            self.scalings = find_scalings({key: (entry.shape, entry.dtype) for key, entry in found.items()}, block)
        except UserError as error:
            raise UserError(f"The weights in {folder} are damaged, or in an unknown format. {error}") from error
        self._factor_files = {key: found.pop(each.factors).file for key, each in self.scalings.items()}
        self.entries = found | {
            key: found[key]._replace(shape=(*found[key].shape[:-2], *each.shape)) for key, each in self.scalings.items()
        }

    def read(self, key: str, rows: slice, expert: int | None = None) -> Tensor:
        """Read rows of a tensor. A quantized weight is dequantized to fp32.

        Args:
            key: The tensor's key in `entries`.
            rows: Which rows, with a start and a stop.
            expert: In a tensor that stacks all of a layer's experts, whose rows to read.
        """
        if (scaling := self.scalings.get(key)) is None:
            return _read_rows(self.entries[key].file, key, rows, expert)
        values = scaling.dequantize(*self.read_quantized(key, rows, expert), rows)
        self._check_finite(key, bool(values.sum().isfinite()))
        return values

    def read_quantized(self, key: str, rows: slice, expert: int | None = None) -> tuple[Tensor, Tensor]:
        """Read rows of a quantized weight, and the scale factors of the blocks that they lie in, as both are stored.

        Args:
            key: The weight's key in `scalings`.
            rows: Which rows, with a start and a stop.
            expert: In a tensor that stacks all of a layer's experts, whose rows to read.
        """
        scaling = self.scalings[key]
        codes = _read_rows(self.entries[key].file, key, rows, expert)
        factors = _read_rows(self._factor_files[key], scaling.factors, scaling.factor_rows(rows), expert)
        has_nan = scaling.dtype == E4M3 and (codes.view(torch.uint8) | 0x80).max() == 0xFF
        self._check_finite(key, not has_nan and bool(factor_values(factors).isfinite().all()))
        return codes, factors

    def item(self, key: str, upcast: torch.dtype) -> Item:
        """Describe a tensor for a writer that is to copy it. Stacked experts get one part each.

        Args:
            key: The tensor's key in `entries`.
            upcast: The dtype to write it in if it is quantized.
        """
        _, shape, stored = self.entries[key]
        dtype = upcast if key in self.scalings else DTYPES[stored]
        if len(shape) == 3 and (key in self.scalings or ".experts." in key):
            return stacked([Item(key, shape[1:], dtype, partial(self.read, key, expert=n)) for n in range(shape[0])])
        return Item(key, shape, dtype, partial(self.read, key))

    def _check_finite(self, key: str, is_finite: bool) -> None:
        if not is_finite:
            factors = self.scalings[key].factors
            raise UserError(f"{key} in {self.folder} is damaged: with {factors}, its values are not finite.")

    def digest(self, group: dist.ProcessGroup | None = None) -> str:
        """Identify the model by its config and by every tensor's first row, without reading terabytes.

        Args:
            group: Ranks that share the reading, and all make this call. The result does not depend on them.

        Returns:
            A SHA-256, in hexadecimal.

        Raises:
            UserError: On every rank, if a file cannot be read.
        """
        digest = hashlib.sha256(self._settings.encode())
        if group is None:
            for file in self.files:
                digest.update(_first_rows(file))
            return digest.hexdigest()
        with failing_together(group):
            own = list(map(_first_rows, self.files[group.rank() :: group.size()]))
        for one_per_rank in zip_longest(*gather_on_first(group, own), fillvalue=b""):
            digest.update(b"".join(one_per_rank))
        return gather_objects(group, digest.hexdigest())[0]


def _list_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():  # transformers prefers it too
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise UserError(f"{folder} has neither {SINGLE} nor {INDEX}. Pickled weights are not read.")
    try:
        return [folder / name for name in indexed_files(folder)]
    except ValueError as error:
        raise UserError(f"{folder / INDEX} is damaged ({error}). Download it again.") from error


def _read_header(file: Path) -> list[tuple[str, TensorInfo]]:
    try:
        with safe_open(file, "pt") as tensors:
            slices = {key: tensors.get_slice(key) for key in tensors.keys()}  # noqa: SIM118
            return [(key, TensorInfo(file, tuple(part.get_shape()), part.get_dtype())) for key, part in slices.items()]
    except (SafetensorError, OSError) as error:
        raise UserError(f"{file} cannot be read ({error}). Download it again.") from error


def _first_rows(file: Path) -> bytes:
    with safe_open(file, "pt") as tensors:
        rows = (tensors.get_slice(key)[:1] for key in sorted(tensors.keys()))
        return b"".join(row.flatten().view(torch.uint8).numpy().tobytes() for row in rows)


def _read_rows(file: Path, key: str, rows: slice, expert: int | None) -> Tensor:
    # The file is opened for each read, because its mapped pages count as this process's memory until it is closed.
    with safe_open(file, "pt") as tensors:
        values: Tensor = tensors.get_slice(key)[rows if expert is None else (expert, rows)]
        return values
