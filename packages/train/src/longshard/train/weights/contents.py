"""List the tensors of an export, as items whose rows are read only when they are needed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longshard.collectives import failing_together
from longshard.dtensor import UserError
from longshard.models import is_indexer, spec_of
from longshard.models.internal import (
    Quantization,
    QuantizedFormat,
    StoredTensor,
    WeightFiles,
    choose_quantization,
    prediction_layer_of,
    quantized_format,
    stored_tensors,
    stores_head_twice,
    with_experts_apart,
)
from longshard.storage import Item, Quantizer, stacked

from ..lora.adding import adapted_layers, adapter_of, base_weight
from ..lora.token_rows import modules_with_token_rows
from ..state import parallel_state
from .adapters import lora_factors, trained_rows
from .loading import expand_home
from .pieces import Piece, pieces_of
from .values import WeightValues

ExportDtype = torch.dtype | QuantizedFormat | None


class Contents(NamedTuple):
    """The tensors of an export, and what its config must say about them."""

    items: list[Item]
    indexers: list[Item]
    """Those of the subfolder for added indexers."""
    dtype: torch.dtype
    """That of the weights that are not quantized."""
    has_prediction_layer: bool
    quantization: Quantization | None = None
    quantizer: Quantizer | None = None


def with_defaults(
    model: PreTrainedModel, dtype: ExportDtype, source: str | Path | None
) -> tuple[ExportDtype, str | Path]:
    """Fill in the dtype and the source of a parallelized model's export."""
    state = parallel_state(model)
    if dtype is None and adapter_of(model) is None:
        dtype = state.dtype  # and not that of the fp32 master weights
    return dtype, (state.snapshot or model.name_or_path or "") if source is None else source


def open_source(model: PreTrainedModel, values: WeightValues, source: str | Path) -> WeightFiles | None:
    """Open the model that an export carries tensors over from, unless its name is empty. Every rank calls this."""
    name = expand_home(source)
    with failing_together(values.group):
        try:
            origin = WeightFiles(name) if name else None
        except (ValueError, OSError) as error:
            advice = f'Nothing can be carried over from {name}. Pass source="" to do without.'
            raise UserError(f"{advice} {error}") from error
        multimodal = origin.multimodal if origin else None
        if multimodal and multimodal is not getattr(spec_of(model.config), "multimodal", None):
            raise UserError(f"The text model of {name} is no {model.config.model_type}. Name another source.")
    return origin


def contents_of(
    model: PreTrainedModel,
    values: WeightValues,
    origin: WeightFiles | None,
    dtype: ExportDtype,
    *,
    stochastic: bool = False,
) -> Contents:
    """List what an export in this dtype holds. Every rank calls this."""
    wanted = quantized_format(dtype)
    if stochastic and not wanted:
        raise UserError('stochastic_rounding needs dtype="fp8" or dtype="source".')
    plain = torch.bfloat16 if wanted else cast(torch.dtype | None, dtype)
    pieces = list(pieces_of(model, _layout(model, origin, wanted)))
    items, indexers = own_items(model, plain, values, pieces)
    items += list(_carried_over(model, items, pieces, origin, plain)) if origin else []
    carries_prediction = origin and any(origin.is_prediction_layer(each.key) for each in items)
    contents = Contents(
        items, indexers, plain or _base_dtype(model), bool(prediction_layer_of(model) or carries_prediction)
    )
    if not wanted:
        return contents
    shapes, names = {each.key: each.shape for each in items}, {each.key: each.name for each in pieces}
    quantization = choose_quantization(wanted, model, shapes, names, origin)
    quantizer = Quantizer(
        quantization.scalings,
        origin,
        powers_of_two=quantization.has_powers_of_two,
        stochastic=stochastic,
        group=values.group,
        device=values.device,
    )
    items, indexers = (quantizer.quantized(each, keep_dtypes=quantization.follows_source) for each in (items, indexers))
    return contents._replace(items=items, indexers=indexers, quantization=quantization, quantizer=quantizer)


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
        elif origin.is_carried(key) and key not in built and key not in by_key:
            yield origin.item(key, dtype or _base_dtype(model))
