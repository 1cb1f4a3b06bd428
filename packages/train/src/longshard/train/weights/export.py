"""Write a sharded model as a Hugging Face folder. torch's own writer of such folders cannot split the fused experts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longshard.collectives import failing_together
from longshard.dtensor import UserError, mesh_device
from longshard.models import indexer_files, is_indexer
from longshard.models.exporting import (
    copy_tokenizer,
    download_code,
    local_folder,
    write_config,
    write_generation_config,
    write_tokenizer,
)
from longshard.models.folders import export_folder, has_tokenizer
from longshard.models.parallel_writer import ShardedItem, stacked, write_together
from longshard.models.weight_files import WeightFiles
from longshard.models.weight_writer import DTYPES

from ..parallel.lora import adapted_layers
from ..parallel.state import parallel_state
from .adapters import factors
from .loading import expanded
from .pieces import Piece, pieces_of


def export_pretrained(
    model: PreTrainedModel,
    folder: str | Path,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    dtype: torch.dtype | None = None,
    source: str | Path | None = None,
    overwrite: bool = False,
    stop_at_end_of_turn: bool = True,
) -> None:
    """Write a parallelized model so that `from_pretrained` loads it. Every rank calls this, and writes a share.

    The config, the generation settings and the tokenizer files are the source's, changed only where the model now
    differs. An adapter is merged. The added indexers of a grouped-query model go into the subfolder `indexer/`.

    Args:
        model: A parallelized model.
        folder: The first rank's counts. A rank that does not share it sends its rows to those that do. A kill leaves
            the old model, the new one, or a folder without a config.
        tokenizer: Saved beside the model. Without one, a folder that has no tokenizer gets the source's files.
        dtype: Of the stored weights; by default their own. The modules that stay in fp32 are never downcast.
        source: The model whose files and prediction layer are carried over. The default is where `model` was loaded
            from. With `""`, only the config is, if that is still there.
        overwrite: Replace a model in `folder`, and leave its other files alone.
        stop_at_end_of_turn: Make generation stop on the tokens with which the tokenizer's chat template ends an answer.

    Raises:
        UserError: On every rank, if the folder is not empty or not writable, or `source` cannot be read.
    """
    state = parallel_state(model)
    group, name = state.group, expanded((model.name_or_path or "") if source is None else source)
    with export_folder(group, folder, overwrite) as hidden:
        with failing_together(group):
            try:
                origin = WeightFiles(name) if name else None
            except (ValueError, OSError) as error:
                advice = f'Nothing can be carried over from {name}. Pass source="" to do without.'
                raise UserError(f"{advice} {error}") from error
        items, indexers = own_items(model, dtype)
        carried = list(_carried_over(model, items, origin, dtype)) if origin else []
        with failing_together(group):
            if group.rank() == 0:
                beside, weights_dtype = origin.folder if origin else None, dtype or model.dtype
                download_code(name or model.name_or_path or "")
                write_config(model, hidden, beside or local_folder(model.name_or_path), weights_dtype, bool(carried))
                write_generation_config(model.config, hidden, beside, tokenizer if stop_at_end_of_turn else None)
                if tokenizer is not None:
                    write_tokenizer(tokenizer, hidden)
                elif name and not has_tokenizer(folder):
                    copy_tokenizer(name, hidden)
        single_files = {indexer_files.WEIGHTS: indexers} if indexers else {}
        write_together(group, mesh_device(state.mesh), hidden, items + carried, single_files)


def own_items(model: PreTrainedModel, dtype: torch.dtype | None) -> tuple[list[ShardedItem], list[ShardedItem]]:
    """The model's tensors: those of the folder itself, and those of its subfolder for indexers."""
    state = parallel_state(model)
    spec, device = state.spec, mesh_device(state.mesh)
    adapters = {layer.base_layer.weight: factors(layer) for _, layer in adapted_layers(model)}

    def merged(piece: Piece, rows: slice) -> Tensor:
        (up, down), first = adapters[piece.tensor], piece.own_rows.start
        return piece.local(rows).to(device) + up[rows.start - first : rows.stop - first].to(device) @ down.to(device)

    def item_of(piece: Piece) -> ShardedItem:
        is_cast = isinstance(piece.tensor, DTensor) and not spec.is_fp32_parameter(piece.name)
        read = partial(merged, piece) if piece.tensor in adapters else piece.local
        stored = dtype if dtype and is_cast else piece.tensor.dtype
        return ShardedItem(piece.key, piece.shape, stored, piece.replicas, read)

    items, indexers = list[ShardedItem](), list[ShardedItem]()
    for _, (piece, *others) in groupby(pieces_of(model), lambda piece: piece.key):
        item = stacked([item_of(each) for each in (piece, *others)]) if piece.fused else item_of(piece)
        (indexers if spec.stores_indexers_apart and is_indexer(piece.name) else items).append(item)
    return items, indexers


def _carried_over(
    model: PreTrainedModel, items: list[ShardedItem], origin: WeightFiles, dtype: torch.dtype | None
) -> Iterator[ShardedItem]:
    """The source's prediction layer. Its copies of the embedding and the head become the trained ones."""
    state, trained = parallel_state(model), {item.key: item for item in items}
    embedding = trained[state.spec.stored_name(f"{state.spec.paths.embedding}.weight")]
    for key, entry in origin.entries.items():
        if original := origin.original_of(key):
            yield replace(trained.get(state.spec.stored_name(original), embedding), key=key)  # a tied head has no item
        elif origin.is_prediction_layer(key):
            stored = (dtype or model.dtype) if origin.is_quantized(key) else DTYPES[entry.dtype]
            anywhere = [{rank: range(entry.shape[0])} for rank in range(state.group.size())]  # its writer reads it
            yield ShardedItem(key, entry.shape, stored, anywhere, partial(origin.read, key))
