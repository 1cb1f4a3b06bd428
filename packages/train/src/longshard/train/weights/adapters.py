"""Write a LoRA adapter as a folder that peft loads, and read such a folder back."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longshard.collectives import agree, failing_together
from longshard.dtensor import UserError
from longshard.fully_shard import load_into_param
from longshard.models import spec_of
from longshard.models.internal import (
    has_added_indexers,
    has_other_vocabulary,
    is_multimodal_folder,
    local_folder,
    named_tensors,
    outer_name,
    plain_name,
    ties_head,
    write_base_config,
    write_generation_config,
    write_model_card,
    write_tokenizer,
)
from longshard.moe.internal import adapter_factors, adapter_weights
from longshard.storage import Item, boxes_of, export_folder, model_files, write_together

from ..lora.adding import (
    LoraLinear,
    adapted_layers,
    adapter_of,
    base_weight,
    modules_to_save,
    trained_base_weights,
    trains_under_lora,
)
from ..lora.token_rows import ROWS, WithTokenRows
from ..meshes import gathered
from ..state import parallel_state
from .pieces import Piece, holders_of
from .values import WeightValues

if TYPE_CHECKING:
    from peft import LoraConfig

_PREFIX = "base_model.model."


def export_adapter(
    model: PreTrainedModel,
    folder: str | Path,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    overwrite: bool = False,
    stop_at_end_of_turn: bool = True,
) -> None:
    """Write a parallelized model's adapter so that `PeftModel.from_pretrained` loads it. Every rank calls this.

    Indexers that `convert` has added are written whole, as peft's `modules_to_save`. So are the embedding and the head
    if they have been resized, and the base model must then be resized alike before peft loads the adapter. vLLM ignores
    an adapter on `kv_b_proj`, which is a default target, so give it the merged model from `export_pretrained`.

    If the model came from a multimodal folder, the adapter is for transformers' multimodal model.

    peft's format cannot hold a change of top-k or RoPE, as by `extend_context`. After one, the subfolder
    `base_config/` gets the config with which the base model must be loaded, and the adapter names no base model, so
    that no loader puts it on the unchanged one by itself.

    Args:
        model: A parallelized model with an adapter.
        folder: Where to write; only the first rank's value is used. If the process is killed, the folder holds the old
            adapter, the new one, or no config.
        tokenizer: A tokenizer to save beside the adapter, with the base model's generation settings.
        overwrite: Whether to replace an adapter in `folder`. Its other files are left alone.
        stop_at_end_of_turn: Whether generation also stops on the tokens with which the chat template ends an answer.

    Raises:
        UserError: On every rank, if the model has no adapter, more than the adapter has changed, or the folder is not
            empty or not writable.
    """
    if adapter_of(model) is None:
        raise UserError("This model has no adapter. Use export_pretrained.")
    moved = parallel_state(model).routing_bias_moved
    if changed := "the routing bias" if moved else next(iter(trained_base_weights(model)), None):
        raise UserError(
            f"Training has changed {changed}, which an adapter cannot hold: on the base model, it would compute "
            "something else. Use export_pretrained, which merges the adapter."
        )
    values, snapshot = WeightValues.of(model), parallel_state(model).snapshot
    write_adapter(
        model,
        values,
        folder,
        snapshot=snapshot,
        tokenizer=tokenizer,
        overwrite=overwrite,
        add_stops=stop_at_end_of_turn,
    )


def write_adapter(
    model: PreTrainedModel,
    values: WeightValues,
    folder: str | Path,
    *,
    snapshot: Path | None,
    tokenizer: PreTrainedTokenizerBase | None,
    overwrite: bool,
    add_stops: bool,
) -> None:
    """Do the work of `export_adapter`, with the weights that `values` reads. The model need not be parallelized.

    `snapshot` is the folder in the hub's cache that the base model was read from, if it was.
    """
    group, base = values.group, snapshot or local_folder(model.name_or_path)
    adapter = adapter_of(model)
    assert adapter is not None
    config = deepcopy(adapter[1])
    config.inference_mode, config.task_type, config.modules_to_save = True, "CAUSAL_LM", modules_to_save(model)
    in_multimodal, is_multimodal = partial(outer_name, spec_of(model.config)), False
    # Added indexers run only in `from_pretrained`'s model, which is the text model alone.
    runs_in_transformers = not has_added_indexers(model.config)
    with export_folder(group, folder, overwrite, adapter=True) as hidden:
        with failing_together(group):
            if group.rank() == 0:
                if is_multimodal := runs_in_transformers and is_multimodal_folder(base):
                    _rename_modules(config, dict(adapted_layers(model)), in_multimodal)
                needs_other_config = base is not None and write_base_config(model.config, hidden, base)
                config.base_model_name_or_path = None if needs_other_config else model.name_or_path or None
                config.revision = snapshot.name if snapshot else config.revision
                config.save_pretrained(str(hidden))
                write_model_card(
                    model.config, hidden, Path(folder).expanduser(), base, lora_rank=config.r, adapter=True
                )
                if tokenizer is not None:
                    write_tokenizer(tokenizer, hidden)
                    write_generation_config(model.config, hidden, base, tokenizer if add_stops else None)
            is_resized = group.rank() == 0 and base is not None and has_other_vocabulary(model.config, base)
        is_resized, is_multimodal = map(any, agree(group, {}, [is_resized, is_multimodal]))
        stored = _stored_parameters(model) | (_embeddings(model) if is_resized else {})
        items = [
            _item(values, _PREFIX + (in_multimodal(key) if is_multimodal else key), *named)
            for key, named in stored.items()
        ]
        # peft reads only one file.
        write_together(group, values.device, hidden, [], {model_files.ADAPTER_WEIGHTS: items})


def _rename_modules(config: "LoraConfig", adapted: dict[str, LoraLinear], rename: Callable[[str], str]) -> None:
    """Make the config name the text model's modules in a multimodal model, whose other parts have the same suffixes."""
    parameters = {name: layer.parameter_name for name, layer in adapted.items() if hasattr(layer, "parameter_name")}
    config.target_modules = [rename(name) for name in adapted if name not in parameters]
    config.target_parameters = [rename(plain_name(f"{name}.{own}")) for name, own in parameters.items()] or None
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    config.modules_to_save = config.modules_to_save and list(map(rename, config.modules_to_save))
    for field in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(by_module := getattr(config, field), dict):
            setattr(config, field, {rename(name): value for name, value in by_module.items()})


def _item(values: WeightValues, key: str, name: str, parameter: Tensor) -> Item:
    boxes, shape = boxes_of(parameter), tuple(parameter.shape)
    piece = Piece(key, name, shape, parameter, boxes.own, holders_of(boxes, None, 0, shape[0]))
    return Item(key, shape, parameter.dtype, partial(values.read, piece), piece.replicas)


def read_adapter(model: PreTrainedModel, folder: Path) -> None:
    """Load what `export_adapter` wrote into a parallelized model that has such an adapter."""
    stored = load_file(folder / model_files.ADAPTER_WEIGHTS)
    for key, (_, parameter) in _stored_parameters(model).items():
        sharded = cast(DTensor, parameter)
        value = stored[_PREFIX + (key if _PREFIX + key in stored else outer_name(spec_of(model.config), key))]
        load_into_param(sharded, distribute_tensor(value, sharded.device_mesh, sharded.placements))


def _stored_parameters(model: PreTrainedModel) -> dict[str, tuple[str, Tensor]]:
    """Map each key of peft's file, without its prefix, to the name and the parameter that it holds."""
    adapter, stored = next(iter(model.peft_config)), {}
    tied_rows = f"{spec_of(model.config).paths.head}.{ROWS}" if ties_head(model.config) else None
    for name, tensor in named_tensors(model):
        if trains_under_lora(model, name) and isinstance(tensor, nn.Parameter) and name != tied_rows:
            key = name.replace(f".{adapter}.weight", ".weight").replace(ROWS, "token_adapter.trainable_tokens_delta")
            stored[key] = name, cast(Tensor, tensor)
    return stored


def _embeddings(model: PreTrainedModel) -> dict[str, tuple[str, Tensor]]:
    """List the weights of the embedding and the head as `_stored_parameters` does."""
    paths, stored = spec_of(model.config).paths, {}
    for path in (paths.embedding, paths.head):
        module = model.get_submodule(path)
        wrapper = ".token_adapter.base_layer" if hasattr(module, ROWS) else ""
        stored[f"{path}{wrapper}.weight"] = f"{path}.weight", cast(Tensor, module.weight)
    return stored


def trained_rows(module: WithTokenRows) -> dict[int, Tensor]:
    """Return all of a module's trained rows on the host, by their token ids. Merging puts them into the weight."""
    rows = module.lora_tokens.detach()
    return dict(zip(module.token_ids, (gathered(rows) if isinstance(rows, DTensor) else rows).cpu(), strict=True))


def lora_factors(layer: LoraLinear) -> tuple[Tensor, Tensor]:
    """Return an adapter's scaled B and its A on the host. Merging adds `B @ A`.

    They cover this rank's rows of the weight: B is `[rows, r]`, or for routed experts `[experts, rows, r]`.
    """
    (scaling,), weight = layer.scaling.values(), base_weight(layer)
    down, up = (gathered(half) if isinstance(half, DTensor) else half.detach() for half in adapter_weights(layer))
    own = tuple(slice(held.start, held.stop) for held in boxes_of(weight).own[:-1])
    if weight.ndim == 3:
        down, up = adapter_factors(down, up, len(weight))
    dtype = torch.promote_types(up.dtype, torch.float32)
    return up[own].to("cpu", dtype) * scaling, down[own[:-1]].to("cpu", dtype, copy=True)
