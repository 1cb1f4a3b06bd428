"""Write and read the files of `torch.distributed.checkpoint`, without planning on one rank for all.

torch's `save` sends every rank's plan and results to the first rank. For 3,000 tensors on 256 ranks that is minutes of
Python, at each save. Here each rank works out what it writes, and pickles its own entries of `.metadata`.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist
from torch import Size, Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor

from ..boxes import Box, Boxes, boxes_of

METADATA = ".metadata"


class StagedShards(DefaultSavePlanner):
    """A copy in host memory of what this rank saves. The replicas share the tensors, so each value is copied once.

    Args:
        shared: The tensors that every rank has, under the same keys. For a plain tensor, the first rank's is saved.
        own: Plain tensors under keys that no other rank uses.
    """

    def __init__(self, shared: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._rank, self._copies = dist.get_rank(), dict[str, Tensor]()
        self._items, self._metadata_entries = list[WriteItem](), list[tuple[str, TensorStorageMetadata]]()
        loads, chunks_of = Counter[int](), cache(_chunks)
        for key, tensor in [*sorted(shared.items()), *own.items()]:  # all ranks must choose the same replicas
            boxes, properties = boxes_of(tensor), TensorProperties(tensor.dtype)
            replica = min(range(len(boxes.replicas)), key=loads.__getitem__)
            loads[replica] += tensor.numel()
            if key in own or self._rank in boxes.replicas[replica]:
                chunk = _chunk(boxes.own)
                data = TensorWriteData(chunk, properties, tensor.shape)
                self._items.append(WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
                local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
                self._copies[key] = local.detach().to("cpu", copy=True)
            if key in own or self._rank == 0:
                self._metadata_entries.append((key, TensorStorageMetadata(properties, tensor.shape, chunks_of(boxes))))

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        """Hand a copy over to torch's writer."""
        return self._copies.pop(index.fqn)

    def write(self, folder: Path) -> set[str]:
        """Write this rank's shards, and its part of the metadata for `join_metadata`. Call it once.

        Returns:
            The names of the files that hold the shards.

        Raises:
            OSError: If they cannot be written.
        """
        writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
        writer.set_up_storage_writer(False, rank=self._rank, use_collectives=False)
        try:
            results = writer.write_data(writer.prepare_local_plan(SavePlan(self._items)), self).wait()
        except (RuntimeError, MemoryError) as error:
            # torch.save reports a full disk as a wrong position in its archive.
            raise OSError(str(error.__context__ or error) or repr(error)) from error
        storage_entries = [(result.index, result.storage_data) for result in results]
        _part(folder, self._rank).write_bytes(
            pickle.dumps([pickle.dumps(self._metadata_entries), pickle.dumps(storage_entries)])
        )
        return {storage.relative_path for _, storage in storage_entries}


def join_metadata(folder: Path, ranks: int) -> None:
    """Turn the parts that this many ranks have written into `.metadata`. One rank calls this."""
    files = [_part(folder, rank) for rank in range(ranks)]
    # The ranks' pickles are nested as they are. Loading the file unpickles them, and gives a plain `Metadata`.
    metadata_entries, storage_entries = (
        cast(Any, _CalledOnLoad(dict, _CalledOnLoad(chain, *(_CalledOnLoad(pickle.loads, part) for part in parts))))
        for parts in zip(*(pickle.loads(file.read_bytes()) for file in files), strict=True)
    )
    (folder / METADATA).write_bytes(
        pickle.dumps(Metadata(metadata_entries, planner_data={}, storage_data=storage_entries))
    )
    for file in files:
        file.unlink()


class StoredShards:
    """Reads a checkpoint that any mesh has written. Unlike torch's `load`, it sends no plans to the first rank.

    Args:
        folder: The checkpoint's folder.
    """

    def __init__(self, folder: Path) -> None:
        self._reader = FileSystemReader(folder)
        self._metadata = self._reader.read_metadata()
        self.entries = cast(dict[str, TensorStorageMetadata], self._metadata.state_dict_metadata)
        """The shape and the dtype of each tensor."""

    def read_into(self, tensors: dict[str, Tensor]) -> None:
        """Fill this rank's parts of the tensors, without communication.

        Args:
            tensors: Sharded or plain tensors, by their keys in `entries`.
        """
        planner = DefaultLoadPlanner()
        planner.set_up_planner(tensors, self._metadata)
        self._reader.set_up_storage_reader(self._metadata, False)
        self._reader.read_data(planner.create_local_plan(), planner).wait()


class _CalledOnLoad:
    """An object that is unpickled as the result of calling a function."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


def _part(folder: Path, rank: int) -> Path:
    return folder / f"{METADATA}-{rank}"


def _chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(Size([indices.start for indices in box]), Size(list(map(len, box))))


def _chunks(boxes: Boxes) -> list[ChunkStorageMetadata]:
    return list(map(_chunk, boxes.replicas[0].values()))
