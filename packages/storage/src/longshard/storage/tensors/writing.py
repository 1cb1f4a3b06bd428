"""Write safetensors files a few rows at a time. The library's own writer needs a file's tensors all in memory."""

import json
import math
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from ..folders.model_files import INDEX, SINGLE
from .chunking import row_chunks

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
"""The dtypes that can be written, by their names in safetensors."""
DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8}
DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu}
DTYPES |= {"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz}

_FILE_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Item:
    """A tensor to write, whose rows are read only when the writer reaches them."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[slice], Tensor]
    """Returns rows that this rank holds, in any dtype and on any device. It must not wait for other ranks."""
    replicas: Sequence[Mapping[int, range]] = ()
    """For each replica of a sharded tensor, in the order of the ranks, a map from each rank to the rows that it holds.
    Without any, every rank can read every row."""
    parts: "Sequence[Item]" = ()
    """In a result of `stacked`, the tensors that are written in its place."""
    offset: int = 0
    """In one of those parts, its offset in bytes within the stacked tensor."""

    @property
    def size(self) -> int:
        """The tensor's size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


def stacked(parts: Sequence[Item]) -> Item:
    """Stack tensors along a new first dimension, as fused experts are stored.

    Args:
        parts: Tensors of one key and shape.
    """
    placed = [replace(part, offset=number * part.size) for number, part in enumerate(parts)]
    return replace(parts[0], shape=(len(parts), *parts[0].shape), parts=placed)


class Rows(NamedTuple):
    """Some consecutive rows of an item."""

    item: Item
    span: slice

    @property
    def size(self) -> int:
        """Their size in bytes."""
        return int(self.span.stop - self.span.start) * self._row_size

    @property
    def offset(self) -> int:
        """Where they begin in the stored tensor, in bytes."""
        return self.item.offset + int(self.span.start) * self._row_size

    @property
    def _row_size(self) -> int:
        return math.prod(self.item.shape[1:]) * self.item.dtype.itemsize

    def read_bytes(self) -> Tensor:
        """Read them, and return their bytes in the stored dtype."""
        return self.item.read(self.span).to(self.item.dtype).contiguous().view(-1).view(torch.uint8)


def rows_of(item: Item, held: range) -> Iterator[Rows]:
    """Cut the rows that one rank holds of an item into runs that are small enough to read at once."""
    return (Rows(item, span) for span in row_chunks(held, item.shape))


class FileWriter:
    """Creates safetensors files, and fills in their rows, which may come in any order."""

    def __init__(self, files: Mapping[Path, Sequence[Item]]) -> None:
        self._starts = dict[str, tuple[Path, int]]()
        for path, items in files.items():
            header, starts = _file_header(items)
            self._starts |= {key: (path, start) for key, start in starts.items()}
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(header)

    def write(self, all_rows: Sequence[Rows], data: Tensor) -> None:
        """Write these rows, whose bytes lie one after another in `data`."""
        by_file = defaultdict[Path, list[tuple[int, Tensor]]](list)
        pieces = data.cpu().split([rows.size for rows in all_rows]) if all_rows else ()
        for rows, part in zip(all_rows, pieces, strict=True):
            path, start = self._starts[rows.item.key]
            by_file[path].append((start + rows.offset, part))
        for path, parts in by_file.items():
            with path.open("r+b") as file:
                for offset, part in parts:
                    file.seek(offset)
                    file.write(part.numpy().data)


def write_weights(path: Path, items: Sequence[Item]) -> None:
    """Write one safetensors file in this process.

    Args:
        path: The file.
        items: Its tensors. They are read in this order.
    """
    writer = FileWriter({path: items})
    for item in (part for whole in items for part in whole.parts or [whole]):
        for rows in rows_of(item, range(item.shape[0])):
            writer.write([rows], rows.read_bytes())


def write_model_weights(folder: Path, items: Sequence[Item], copied: Sequence[Path] = ()) -> None:
    """Write a model's weight files and their index in this process.

    Args:
        folder: The model's folder.
        items: The tensors to write.
        copied: Safetensors files with more of the model's tensors. They are copied, and get the first numbers.
    """
    written = into_files(items)
    paths = [folder / name for name in file_names(len(copied) + len(written))]
    for file, path in zip(copied, paths, strict=False):
        shutil.copyfile(file, path)
    for own, path in zip(written, paths[len(copied) :], strict=True):
        write_weights(path, own)
    weight_map, size = dict[str, str](), 0
    for path in paths:
        with safe_open(path, "pt") as tensors, path.open("rb") as raw:
            weight_map |= dict.fromkeys(tensors.keys(), path.name)
            size += path.stat().st_size - 8 - int.from_bytes(raw.read(8), "little")  # without the header
    write_index(folder, weight_map, size)


def file_names(count: int) -> list[str]:
    """Return the names that transformers gives to a model's `count` weight files."""
    return [f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)] if count > 1 else [SINGLE]


def into_files(items: Sequence[Item]) -> list[list[Item]]:
    """Group the items, in their order, into files of about 4 GiB."""
    files, size = list[list[Item]](), 0
    for item in items:
        if not files or size + item.size > _FILE_BYTES:
            files.append([])
            size = 0
        files[-1].append(item)
        size += item.size
    return files


def write_index(folder: Path, weight_map: dict[str, str], size: int) -> None:
    """Record which file holds each key, if there are several files. `size` is the bytes of all tensors."""
    if len(set(weight_map.values())) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2))


def _file_header(items: Sequence[Item]) -> tuple[bytes, dict[str, int]]:
    """Return the header of a file with these tensors, and the offset in the file at which each tensor starts."""
    names, starts, end = {dtype: name for name, dtype in DTYPES.items()}, dict[str, int](), 0
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for item in sorted(items, key=lambda item: -item.dtype.itemsize):  # this order aligns every tensor
        starts[item.key], end = end, end + item.size
        entries[item.key] = {"dtype": names[item.dtype], "shape": item.shape, "data_offsets": [starts[item.key], end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {key: len(header) + start for key, start in starts.items()}
