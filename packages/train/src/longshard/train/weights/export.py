"""Write a sharded model as a Hugging Face folder. torch's own writer of such folders cannot split the fused experts."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longshard.collectives import failing_together
from longshard.dtensor import UserError
from longshard.models import is_indexer, spec_of
from longshard.models.internal import (
    QuantizedFormat,
    StoredTensor,
    WeightFiles,
    choose_quantization,
    copy_processor,
    copy_tokenizer,
    download_code,
    indexer_files,
    local_folder,
    prediction_layer_of,
    quantized_format,
    stored_tensors,
    stores_head_twice,
    with_experts_apart,
    write_config,
    write_generation_config,
    write_model_card,
    write_tokenizer,
)
from longshard.storage import (
    Item,
    QuantizationCost,
    Quantizer,
    export_folder,
    model_files,
    stacked,
    write_together,
)

from ..lora.adding import adapted_layers, adapter_of, base_weight
from ..lora.token_rows import modules_with_token_rows
from ..state import parallel_state
from .adapters import lora_factors, trained_rows
from .loading import expand_home
from .pieces import Piece, pieces_of
from .values import WeightValues


def export_pretrained(
    model: PreTrainedModel,
    folder: str | Path,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    dtype: torch.dtype | QuantizedFormat | None = None,
    source: str | Path | None = None,
    overwrite: bool = False,
    stop_at_end_of_turn: bool = True,
    stochastic_rounding: bool = False,
) -> QuantizationCost | None:
    """Write a parallelized model so that `from_pretrained` loads it. Every rank calls this, and writes a share.

    The config, the generation settings and the tokenizer files are the source's, changed only where the model now
    differs. An adapter is merged. The added indexers of a grouped-query model go into the subfolder `indexer/`.
    The text model of a multimodal `source` is written back into that model, whose other parts are copied.
    A model card says what was trained and how to load it, and the source's card and licence are kept.

    Args:
        model: A parallelized model.
        folder: Where to write; only the first rank's value is used. A rank that does not share the folder sends its
            rows to those that do. If the process is killed, the folder holds the old model, the new one, or no config.
        tokenizer: A tokenizer to save beside the model. Without one, a folder that has no tokenizer gets the source's.
        dtype: The dtype of the stored weights; by default, the one that they came in. The modules that stay in fp32 are
            never downcast. "fp8" quantizes the layers' matrices in blocks, as FP8 releases do. "source" gives every
            tensor the format that it has in `source`, also FP4. With either, what has not changed keeps its bytes.
        source: The model whose files, multi-token prediction layer and other modalities are carried over. The default
            is where `model` was loaded from. With `""`, only the config is carried over, if it is still there.
        overwrite: Whether to replace a model in `folder`. Its other files, and a card of yours, are left alone.
        stop_at_end_of_turn: Whether generation also stops on the tokens with which the chat template ends an answer.
        stochastic_rounding: Whether a changed weight is quantized to one of its two neighbours at random. That keeps a
            small update on average, where the nearest number would be the old one, but it adds noise.

    Returns:
        What quantizing has cost, if the export is quantized. If that includes over a tenth of the update, it warns too.

    Raises:
        UserError: On every rank, if the folder is not empty or not writable, `source` cannot be read, or the model
            cannot be stored in `dtype`.
    """
    if dtype is None and adapter_of(model) is None:
        dtype = parallel_state(model).dtype  # and not that of the fp32 master weights
    cost = write_model(
        model,
        WeightValues.of(model),
        folder,
        tokenizer=tokenizer,
        dtype=dtype,
        source=(parallel_state(model).snapshot or model.name_or_path or "") if source is None else source,
        overwrite=overwrite,
        add_stops=stop_at_end_of_turn,
        stage=parallel_state(model).stage,
        stochastic=stochastic_rounding,
    )
    if cost and cost.loses_update:
        warnings.warn(str(cost), stacklevel=2)
    return cost


def write_model(
    model: PreTrainedModel,
    values: WeightValues,
    folder: str | Path,
    *,
    tokenizer: PreTrainedTokenizerBase | None,
    dtype: torch.dtype | QuantizedFormat | None,
    source: str | Path,
    overwrite: bool,
    add_stops: bool,
    stage: str | None = None,
    stochastic: bool = False,
) -> QuantizationCost | None:
    """Do the work of `export_pretrained`, with the weights that `values` reads. The model need not be parallelized."""
    group, name = values.group, expand_home(source)
    wanted = quantized_format(dtype)
    if stochastic and not wanted:
        raise UserError('stochastic_rounding needs dtype="fp8" or dtype="source".')
    plain = torch.bfloat16 if wanted else cast(torch.dtype | None, dtype)
    with export_folder(group, folder, overwrite) as hidden:
        with failing_together(group):
            try:
                origin = WeightFiles(name) if name else None
            except (ValueError, OSError) as error:
                advice = f'Nothing can be carried over from {name}. Pass source="" to do without.'
                raise UserError(f"{advice} {error}") from error
            multimodal = origin.multimodal if origin else None
            if multimodal and multimodal is not getattr(spec_of(model.config), "multimodal", None):
                raise UserError(f"The text model of {name} is no {model.config.model_type}. Name another source.")
        pieces = list(pieces_of(model, _layout(model, origin, wanted)))
        items, indexers = own_items(model, plain, values, pieces)
        items += list(_carried_over(model, items, pieces, origin, plain)) if origin else []
        predicts = bool(
            prediction_layer_of(model) or (origin and any(origin.is_prediction_layer(each.key) for each in items))
        )
        quantization = quantizer = None
        if wanted:
            shapes, names = {each.key: each.shape for each in items}, {each.key: each.name for each in pieces}
            quantization = choose_quantization(wanted, model, shapes, names, origin)
            powers = quantization.has_powers_of_two
            quantizer = Quantizer(
                quantization.scalings,
                origin,
                powers_of_two=powers,
                stochastic=stochastic,
                group=group,
                device=values.device,
            )
            items = quantizer.quantized(items, keep_dtypes=quantization.follows_source)
            indexers = quantizer.quantized(indexers, keep_dtypes=quantization.follows_source)
        beside, weights_dtype = origin.folder if origin else None, plain or _base_dtype(model)
        with failing_together(group):
            if group.rank() == 0:
                download_code(name or model.name_or_path or "")
                config_source = beside or local_folder(model.name_or_path)
                write_config(model, hidden, config_source, weights_dtype, predicts, is_multimodal=bool(multimodal))
                if quantization:
                    quantization.write(hidden)
                if beside and multimodal:
                    copy_processor(beside, hidden)
                write_generation_config(model.config, hidden, beside, tokenizer if add_stops else None)
                if tokenizer is not None:
                    write_tokenizer(tokenizer, hidden)
                elif name and not model_files.has_tokenizer(folder):
                    copy_tokenizer(name, hidden)
        single_files = {indexer_files.WEIGHTS: indexers} if indexers else {}
        write_together(group, values.device, hidden, items, single_files)
        cost = quantizer.cost() if quantizer else None
        with failing_together(group):  # last, because the user may write a card while the weights take their time
            if group.rank() == 0:
                rank = adapter[1].r if (adapter := adapter_of(model)) else None
                write_model_card(
                    model.config, hidden, Path(folder).expanduser(), beside, stage=stage, lora_rank=rank, cost=cost
                )
    return cost


def own_items(
    model: PreTrainedModel,
    dtype: torch.dtype | None,
    values: WeightValues | None = None,
    pieces: list[Piece] | None = None,
) -> tuple[list[Item], list[Item]]:
    """List the model's tensors to write: those of the folder itself, and those of its subfolder for indexers."""
    spec, reader = spec_of(model.config), values or WeightValues.of(model)
    adapters = {base_weight(layer): lora_factors(layer) for _, layer in adapted_layers(model)}
    tokens: dict[Tensor, dict[int, Tensor]] = {
        module.weight: trained_rows(module) for _, module in modules_with_token_rows(model)
    }

    def with_tokens(piece: Piece, rows: slice) -> Tensor:
        values = reader.read(piece, rows).to(torch.promote_types(piece.tensor.dtype, torch.float32), copy=True)
        for token, row in tokens[piece.tensor].items():
            if rows.start <= token < rows.stop:
                values[token - rows.start] = row
        return values

    def merged(piece: Piece, rows: slice) -> Tensor:
        (up, down), held, device = adapters[piece.tensor], piece.box[0], reader.device
        if piece.expert is not None:
            up, down, held = up[piece.expert - held.start], down[piece.expert - held.start], piece.box[1]
        first = held.start - piece.first_row
        update = up[rows.start - first : rows.stop - first].to(device) @ down.to(device)
        return reader.read(piece, rows).to(device) + update

    def item_of(piece: Piece) -> Item:
        is_cast = isinstance(piece.tensor, nn.Parameter) and not spec.is_fp32_parameter(piece.name)
        read = partial(
            merged if piece.tensor in adapters else with_tokens if piece.tensor in tokens else reader.read, piece
        )
        stored = dtype if dtype and is_cast else piece.dtype
        return Item(piece.key, piece.shape, stored, read, piece.replicas)

    items, indexers = list[Item](), list[Item]()
    for _, (piece, *others) in groupby(pieces or pieces_of(model), lambda piece: piece.key):
        item = stacked([item_of(each) for each in (piece, *others)]) if piece.fused else item_of(piece)
        (indexers if spec.stores_indexers_apart and is_indexer(piece.name) else items).append(item)
    if stores_head_twice(model.config):
        embedding = next(item for item in items if item.key == f"{spec.paths.embedding}.weight")
        items.append(replace(embedding, key=f"{spec.paths.head}.weight"))
    return items, indexers


def _layout(model: PreTrainedModel, origin: WeightFiles | None, wanted: QuantizedFormat | None) -> list[StoredTensor]:
    """List the model's tensors to write. They keep the source's keys where they must match other tensors of it."""
    multimodal = origin.multimodal if origin else None
    keeps_keys = origin and (multimodal or wanted or prediction_layer_of(model))
    listed = stored_tensors(model, origin.entries if origin and keeps_keys else (), multimodal)
    is_new_fp8 = wanted == "fp8" and not (origin and origin.scalings)
    return with_experts_apart(model, listed, multimodal) if is_new_fp8 else listed


def _base_dtype(model: PreTrainedModel) -> torch.dtype:
    """Return the narrowest dtype of the weights. Beside it, an embedding that trains with an adapter is in fp32."""
    return min(
        (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()),
        key=lambda dtype: dtype.itemsize,
    )


def _carried_over(
    model: PreTrainedModel, items: list[Item], pieces: list[Piece], origin: WeightFiles, dtype: torch.dtype | None
) -> Iterator[Item]:
    """Yield the source's tensors that the model lacks. Copies of the embedding and the head become the trained ones."""
    by_key = {item.key: item for item in items}
    trained = {piece.name: by_key[piece.key] for piece in pieces if piece.key in by_key}
    embedding = trained[f"{spec_of(model.config).paths.embedding}.weight"]
    built = {each.key for each in stored_tensors(model, origin.entries)} if prediction_layer_of(model) else ()
    for key in origin.entries:
        if original := origin.original_of(key):
            yield replace(trained.get(original, embedding), key=key)  # a tied head has no item
        elif origin.is_carried(key) and key not in built:
            yield origin.item(key, dtype or _base_dtype(model))
