"""Write safetensors files a few rows at a time. The library's own writer needs a file's tensors all in memory."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from ..folders.contents import INDEX, SINGLE

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
"""The dtypes that can be written, by their names in safetensors."""
DTYPES |= {"I64": torch.int64, "I32": torch.int32}

_FILE_BYTES = 4 * 2**30


@dataclass(frozen=True)
class TensorHeader:
    """A tensor's entry in the header of a safetensors file."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        """The tensor's size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Item(TensorHeader):
    """A tensor to write, whose rows are produced lazily."""

    chunks: Iterator[Tensor]


AnyItem = TypeVar("AnyItem", bound=TensorHeader)


def file_names(count: int) -> list[str]:
    """Return the names that transformers gives to a model's `count` weight files."""
    return [f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)] if count > 1 else [SINGLE]


def into_files(items: list[AnyItem]) -> dict[str, list[AnyItem]]:
    """Group the items, in their order, into files of about 4 GiB, keyed by file name."""
    files, size = [list[AnyItem]()], 0
    for item in items:
        if files[-1] and size + item.size > _FILE_BYTES:
            files, size = [*files, []], 0
        files[-1].append(item)
        size += item.size
    return dict(zip(file_names(len(files)), files, strict=True))


def write_weights(path: Path, items: list[Item]) -> None:
    """Write one safetensors file."""
    header, starts = file_header(items)
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(header)
        for item in sorted(items, key=lambda item: starts[item.key]):
            for chunk in item.chunks:
                file.write(chunk.flatten().view(torch.uint8).numpy().data)


def write_index(folder: Path, weight_map: dict[str, str], size: int) -> None:
    """Record which file holds each key, if there are several files. `size` is the bytes of all tensors."""
    if len(set(weight_map.values())) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2))


def file_header(items: Sequence[TensorHeader]) -> tuple[bytes, dict[str, int]]:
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
