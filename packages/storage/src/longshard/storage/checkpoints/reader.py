"""Read one checkpoint a few rows at a time, in one process, whichever mesh wrote it.

torch's reader loads each shard whole, and one shard can be all of a layer's experts. Every shard is an uncompressed
`torch.save` archive inside a rank's file, so its rows can be read in place.
"""

import io
import os
import pickle
import resource
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, cast

import torch
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from typing_extensions import override

from longshard.dtensor import UserError

from ..boxes import Box
from ..digests import stream_checksum
from .shard_files import METADATA
from .store import read_manifest

_CHECKING_THREADS = 4
_ZIP_HEADER = struct.Struct("<26xHH")
"""The fixed part of a zip entry's header. It ends with the lengths of the two fields between it and the data."""


class DamagedCheckpointError(UserError):
    """A file of a checkpoint is missing, or does not match its checksum."""


class _Shard(NamedTuple):
    """Where a shard's values lie."""

    file: IO[bytes]
    start: int
    """The position of its first value in the file, in bytes."""
    strides: tuple[int, ...]


class CheckpointReader:
    """An open checkpoint whose files have been checked. Use it in a `with` block.

    The files stay open, so a run that is still going may delete the checkpoint in the meantime. Nothing is written.

    Args:
        path: The checkpoint's folder.

    Attributes:
        path: As given.
        progress: What the checkpoint holds besides tensors.
        entries: The shape and the dtype of each tensor.

    Raises:
        DamagedCheckpointError: If a file is missing, or not as it was written.
        UserError: If the checkpoint is of a later format.
        OSError: If it cannot be read.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.progress, checksums, damage = read_manifest(path)
        _allow_open_files(len(checksums))
        with ExitStack() as closing:
            try:
                self._files = {name: closing.enter_context((path / name).open("rb")) for name in checksums}
            except FileNotFoundError as error:
                damage = f"{Path(error.filename).name} is missing."
            if damage := damage or self._find_damage(checksums):
                raise DamagedCheckpointError(f"The checkpoint {path} is damaged. {damage}")
            self._files[METADATA].seek(0)
            metadata: Metadata = pickle.load(self._files[METADATA])
            self._closing = closing.pop_all()
        self.entries = cast(dict[str, TensorStorageMetadata], metadata.state_dict_metadata)
        self._places: dict[MetadataIndex, Any] = metadata.storage_data
        self._shards = dict[MetadataIndex, _Shard]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def read(self, key: str, leading: Box = ()) -> Tensor:
        """Read a part of a tensor.

        Args:
            key: The tensor's key in `entries`.
            leading: The indices to read along its first dimensions. The other dimensions are read whole.

        Returns:
            Those values, with as many dimensions as the tensor has.
        """
        entry = self.entries[key]
        wanted = (*leading, *map(range, entry.size[len(leading) :]))
        values = torch.empty(list(map(len, wanted)), dtype=entry.properties.dtype)
        for chunk in entry.chunks:
            overlap = [
                range(max(indices.start, first), min(indices.stop, first + size))
                for indices, first, size in zip(wanted, chunk.offsets, chunk.sizes, strict=True)
            ]
            if all(overlap):
                target = values[_slices(overlap, [indices.start for indices in wanted])]
                target.copy_(self._read_shard(key, chunk.offsets, overlap, values.dtype))
        return values

    def _find_damage(self, checksums: dict[str, int]) -> str | None:
        with ThreadPoolExecutor(_CHECKING_THREADS) as threads:
            found = dict(zip(self._files, threads.map(stream_checksum, self._files.values()), strict=True))
        return next((f"{name} is not as it was written." for name in found if found[name] != checksums[name]), None)

    def _read_shard(self, key: str, offsets: Size, box: list[range], dtype: torch.dtype) -> Tensor:
        """Read `box`, which is in the whole tensor's indices, from the shard that begins at `offsets`."""
        if (index := MetadataIndex(key, offsets)) not in self._shards:
            self._shards[index] = self._locate(self._places[index])
        file, start, strides = self._shards[index]
        first = sum((each.start - offset) * stride for each, offset, stride in zip(box, offsets, strides, strict=True))
        count = 1 + sum((len(each) - 1) * stride for each, stride in zip(box, strides, strict=True))
        data = torch.empty(count * dtype.itemsize, dtype=torch.uint8)
        file.seek(start + first * dtype.itemsize)
        if cast(io.BufferedReader, file).readinto(data.numpy().data) != len(data):
            raise DamagedCheckpointError(f"The checkpoint {self.path} was cut short while it was read.")
        return data.view(dtype).as_strided(list(map(len, box)), strides)

    def _locate(self, place: Any) -> _Shard:
        file = self._files[place.relative_path]
        layout: Tensor = torch.load(_Window(file, place.offset, place.length), "meta", weights_only=True)
        with zipfile.ZipFile(_Window(file, place.offset, place.length)) as archive:
            (header,) = (entry.header_offset for entry in archive.infolist() if entry.filename.endswith("/data/0"))
        file.seek(place.offset + header)
        start = place.offset + header + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
        return _Shard(file, start + int(layout.storage_offset()) * layout.itemsize, layout.stride())


class _Window(io.RawIOBase, IO[bytes]):
    """Presents `length` bytes of a file, from `start` on, as a file of their own."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}[whence]
        return self._position

    @override
    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._length - self._position))
        data = os.pread(self._file.fileno(), count, self._start + self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _slices(box: list[range], origin: list[int]) -> tuple[slice, ...]:
    return tuple(slice(each.start - first, each.stop - first) for each, first in zip(box, origin, strict=True))


def _allow_open_files(count: int) -> None:
    """Raise this process's limit on open files if necessary. It is often 1,024, and each rank has written a file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + 256:
        with suppress(ValueError, OSError):  # opening the files then reports the limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (count + 256, hard))
