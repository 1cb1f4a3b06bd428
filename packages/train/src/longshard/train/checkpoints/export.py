"""Write a sharded model as a Hugging Face folder.

The first rank receives a few rows at a time and appends them to the file, so no rank holds even one whole tensor.
safetensors' own writer needs a file's tensors all in memory, and torch's cannot split the fused experts.
"""

import copy
import json
import math
import shutil
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longshard.dtensor import mesh_device

from ..models import stock
from ..models.lora import adapted_layers
from ..models.units import is_kept_wide
from .adapters import factors
from .folders import written_whole
from .leader import failing_together
from .pieces import Piece, pieces_of
from .weight_files import INDEX, SINGLE, WeightFiles, row_chunks

_FILE_BYTES = 4 * 2**30
_NAMES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_NAMES |= {torch.int64: "I64", torch.int32: "I32"}


class _Item(NamedTuple):
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: Iterator[Tensor]
    """Its rows, on the first rank. Every rank runs through it, to send its own."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def export_pretrained(
    model: PreTrainedModel,
    folder: str | Path,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    dtype: torch.dtype | None = None,
    source: str | Path | None = None,
    overwrite: bool = False,
) -> None:
    """Write a parallelized model so that `from_pretrained` loads it. Every rank calls this.

    `dtype` is the weights' own by default; routers and the indexers' head weights are never narrowed. The prediction
    layer and the generation settings are carried over from `source`: by default where the model was loaded from, and
    nowhere for `""`. An adapter is merged. The folder appears only when it is complete.
    """
    with written_whole(model, folder, overwrite) as (group, partial):
        leads, name = group.rank() == 0, model.name_or_path if source is None else source
        with failing_together(group):
            try:
                origin = WeightFiles(name) if name else None
            except (ValueError, OSError) as error:
                advice = f'Nothing can be carried over from {name}. Pass source="" to do without.'
                raise ValueError(f"{advice} {error}") from error
        weights_dtype, adapters = dtype or model.dtype, dict(adapted_layers(model))
        carried = list(_carried_over(origin, weights_dtype, leads)) if origin else []
        files = _into_files([*(_own(piece, dtype, group, adapters) for piece in pieces_of(model)), *carried])
        with failing_together(group):
            if leads:
                _write_settings(model, partial, weights_dtype, origin, bool(carried))
                _write_index(partial, files)
                if tokenizer is not None:
                    tokenizer.save_pretrained(partial)
        for file, items in files.items():
            with failing_together(group):
                _write_weights(partial / file if leads else None, items)


def _own(
    piece: Piece, dtype: torch.dtype | None, everyone: dist.ProcessGroup, adapters: dict[str, stock.LoraLinear]
) -> _Item:
    module, _, name = piece.key.rpartition(".")
    dtype = dtype if dtype and isinstance(piece.tensor, DTensor) and not is_kept_wide(module) else piece.tensor.dtype
    adapter = adapters.get(module) if name == "weight" else None
    return _Item(piece.key, piece.shape, dtype, _collect(piece, dtype, everyone, adapter))


def _collect(
    piece: Piece, dtype: torch.dtype, everyone: dist.ProcessGroup, adapter: stock.LoraLinear | None
) -> Iterator[Tensor]:
    # The first ranks of the mesh are the first replica's shard group.
    rank, merged = everyone.rank(), None if adapter is None else factors(adapter)
    device = mesh_device(piece.tensor.device_mesh) if isinstance(piece.tensor, DTensor) else piece.tensor.device

    def own(rows: slice) -> Tensor:
        values = piece.local(rows)
        return (values if merged is None else values.to(device) + merged[0][rows] @ merged[1]).to(dtype)

    for owner, held in piece.owners():
        for rows in row_chunks(held, piece.shape) if rank in (0, owner) else ():
            if owner == 0:
                yield own(rows)
            elif rank == owner:
                dist.send(own(rows).to(device), group=everyone, group_dst=0)
            else:
                chunk = torch.empty(rows.stop - rows.start, *piece.shape[1:], dtype=dtype, device=device)
                dist.recv(chunk, group=everyone, group_src=owner)
                yield chunk


def _carried_over(origin: WeightFiles, widened: torch.dtype, leads: bool) -> Iterator[_Item]:
    def chunks(key: str, shape: tuple[int, ...], dtype: torch.dtype) -> Iterator[Tensor]:
        for rows in row_chunks(range(shape[0] if leads else 0), shape):
            yield origin.read(key, rows).to(dtype)

    dtypes = {name: dtype for dtype, name in _NAMES.items()}
    for key, entry in origin.entries.items():
        if origin.is_prediction_layer(key):
            dtype = widened if entry.is_fp8 else dtypes[entry.dtype]
            yield _Item(key, entry.shape, dtype, chunks(key, entry.shape, dtype))


def _into_files(items: list[_Item]) -> dict[str, list[_Item]]:
    files, size = [list[_Item]()], 0
    for item in items:
        if files[-1] and size + item.size > _FILE_BYTES:
            files, size = [*files, []], 0
        files[-1].append(item)
        size += item.size
    names = (
        [f"model-{n:05}-of-{len(files):05}.safetensors" for n in range(1, len(files) + 1)] if files[1:] else [SINGLE]
    )
    # Widest first, so that every tensor is aligned in its file.
    return {name: sorted(own, key=lambda item: -item.dtype.itemsize) for name, own in zip(names, files, strict=True)}


def _write_weights(path: Path | None, items: list[_Item]) -> None:
    chunks = (chunk for item in items for chunk in item.chunks)
    try:
        if path is not None:
            with path.open("wb") as file:
                file.write(_header(items))
                for chunk in chunks:
                    file.write(chunk.cpu().flatten().view(torch.uint8).numpy().data)
    finally:
        for _ in chunks:  # after a failed write too, or the senders would wait forever
            pass


def _header(items: list[_Item]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for item, end in zip(items, accumulate(item.size for item in items), strict=True):
        entries[item.key] = {"dtype": _NAMES[item.dtype], "shape": item.shape, "data_offsets": [end - item.size, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_index(folder: Path, files: dict[str, list[_Item]]) -> None:
    if len(files) > 1:
        places = {item.key: file for file, items in files.items() for item in items}
        size = sum(item.size for items in files.values() for item in items)
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2))


def _write_settings(
    model: PreTrainedModel, folder: Path, dtype: torch.dtype, origin: WeightFiles | None, has_prediction_layer: bool
) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__.removeprefix("FSDP")]
    for stale in ("quantization_config", "auto_map"):  # the weights are widened, and no remote code comes along
        vars(config).pop(stale, None)
    if hasattr(config, "num_nextn_predict_layers") and not has_prediction_layer:
        config.num_nextn_predict_layers = 0
    config.save_pretrained(folder)
    if origin and (settings := origin.folder / "generation_config.json").exists():
        shutil.copyfile(settings, folder / settings.name)
