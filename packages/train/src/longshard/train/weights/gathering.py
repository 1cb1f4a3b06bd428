"""Gather a sharded model's weights one tensor at a time: for a server, or into a whole model that generates."""

import copy
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from longshard.dtensor import UserError
from longshard.models import build_on_meta
from longshard.models.internal import (
    PREDICTION,
    QuantizedFormat,
    prepare_to_generate,
    quantized_format,
    served_items,
    stored_tensors,
)
from longshard.storage import Item, row_chunks

from ..stages import Stage
from ..state import ParallelState, parallel_state
from .contents import contents_of, open_source, own_items, with_defaults
from .pieces import pieces_of
from .values import WeightValues


def named_weights(
    model: PreTrainedModel,
    *,
    dtype: torch.dtype | QuantizedFormat | None = None,
    serving: str | None = None,
    source: str | Path | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Yield the whole tensors that an export would hold, one at a time, to update an inference server.

    Every rank must make this call, and read the result to its end. An adapter is merged, and added indexers are
    included. A rank holds only the present tensor, unless you keep more.

    Args:
        model: A parallelized model.
        dtype: As for `export_pretrained`. With `serving`, it is `torch.bfloat16`, the default, or `torch.float32`.
        serving: "vllm", "sglang", "transformers" or "mlx", for the tensors that `export_for_serving` would make of the
            export. A converted model needs that, or the server would not know its indexers.
        source: As for `export_pretrained`: the model whose prediction layer and other modalities are carried over.
            With `""`, there are none.

    Returns:
        An iterator of each tensor's key in the safetensors files, and a copy of it on this rank's device.

    Raises:
        UserError: If `export_pretrained` or `export_for_serving` would refuse these arguments.
    """
    values, (default_dtype, source) = WeightValues.of(model), with_defaults(model, dtype, source)
    if serving is not None and quantized_format(dtype):
        raise UserError("The served form is streamed only in bf16 or fp32. Leave out serving, or the quantized dtype.")
    origin = open_source(model, values, source)
    served_dtype = cast(torch.dtype, dtype or torch.bfloat16)
    contents = contents_of(model, values, origin, default_dtype if serving is None else served_dtype)
    items = contents.items + contents.indexers
    if serving is not None:
        by_key = {item.key: item for item in items}

        @lru_cache(1)  # a tensor's rows are read in several pieces
        def whole(key: str, expert: int | None) -> Tensor:
            return _whole(by_key[key] if expert is None else by_key[key].parts[expert], values).cpu()

        items = served_items(
            model.config, serving, served_dtype, origin, by_key, lambda key, rows, expert: whole(key, expert)[rows]
        )
    return ((item.key, _whole(item, values)) for item in items)


@torch.no_grad()
def gather_model(
    model: PreTrainedModel, *, dtype: torch.dtype | None = None, keep: bool = True
) -> PreTrainedModel | None:
    """Copy a parallelized model into a whole one that generates, without writing files. Every rank calls this.

    The copy is what `longshard.models.from_pretrained` would load from an export, so it must fit on one device.
    It does not follow later training.

    Args:
        model: A parallelized model. If it has indexers, its stage must attend sparsely, as the copy does.
        dtype: The dtype of the copy. The default is the one that `model` computes in.
        keep: Whether this rank wants the copy. One that does not only sends its shards.

    Returns:
        The copy, in evaluation mode on this rank's device, or `None` without `keep`.

    Raises:
        UserError: If the model has indexers that its stage does not use.
    """
    state, values = parallel_state(model), WeightValues.of(model)
    check_generation_attends_alike(state, state.stage)
    dtype = dtype or state.compute_dtype
    own = [stored for stored in stored_tensors(model) if not stored.name.startswith(f"{PREDICTION}.")]
    items, indexers = own_items(model, dtype, values, list(pieces_of(model, own)))
    by_key = {item.key: item for item in items + indexers}
    whole = _empty_model(model, dtype, values.device) if keep else None
    places = {(piece.key, piece.expert): piece for piece in (pieces_of(whole) if whole else ())}
    for stored in own:
        item = by_key[stored.key]
        tensor = _whole(item.parts[cast(int, stored.expert)] if stored.fused else item, values)
        if whole:
            places[stored.key, stored.expert].local(slice(0, len(tensor))).copy_(tensor)
    return whole


def check_generation_attends_alike(state: ParallelState, stage: Stage) -> None:
    """Raise `UserError` if the model has indexers, with which it generates, and the stage does not use them."""
    if state.sizes.topk and not stage.attends_sparsely:
        raise UserError(
            f"Stage {stage} attends densely, but a model with indexers generates sparsely. "
            "Train in stage sparse or frozen."
        )


def _empty_model(model: PreTrainedModel, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    whole = build_on_meta(copy.deepcopy(model.config), dtype)
    allocated = cache(partial(_allocated, device=device))  # tied weights stay tied
    for module in whole.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            setattr(module, name, allocated(tensor))
    whole.generation_config = copy.deepcopy(model.generation_config)
    prepare_to_generate(whole)
    return whole


def _allocated(tensor: Tensor, device: torch.device) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(torch.empty_like(tensor, device=device), requires_grad=False)
    dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype
    return torch.empty_like(tensor, dtype=dtype, device=device)  # a routing bias must not be rounded


def _whole(item: Item, values: WeightValues) -> Tensor:
    """Assemble an item on every rank."""
    tensor = torch.empty(item.shape, dtype=item.dtype, device=values.device)
    for part, place in zip(item.parts, tensor, strict=True) if item.parts else [(item, tensor)]:
        _fill(place, part, values.group)
    return tensor


def _fill(tensor: Tensor, item: Item, group: dist.ProcessGroup) -> None:
    holders = item.replicas[0] if item.replicas else {group.rank(): range(len(tensor))}
    for rows in row_chunks(holders.get(group.rank(), range(0)), item.shape):
        tensor[rows] = item.read(rows)
    if item.replicas:
        as_bytes = tensor.view(len(tensor), -1).view(torch.uint8)  # gloo has no FP8
        sends = [
            dist.broadcast(as_bytes[held.start : held.stop], group=group, group_src=holder, async_op=True)
            for holder, held in holders.items()
        ]
        for send in sends:
            send.wait()
