"""Load a trained model in one process, for generation and for evaluation harnesses."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Cache, PreTrainedConfig, PreTrainedModel

from longshard import kernels
from longshard.dtensor import UserError

from . import indexer_files
from .configs import read_config_as_saved
from .expert_widths import forward_for_any_width
from .indexer import add_indexers, has_added_indexers
from .registry import spec_of
from .rope import Angles
from .sizes import topk_of
from .spec import ModelSpec, is_adapter, is_indexer
from .stored_tensors import check_no_adapter
from .weight_files import WeightFiles

_REFUSED_OPTIONS = {"attn_implementation", "output_loading_info", "revision", "subfolder"}
"""These would change the masks' format, omit the indexers from the report, or load the rest from another place."""


def from_pretrained(name: str | Path, **options: Any) -> PreTrainedModel:
    """Load a model that attends as it was trained: each query to the top-k keys of its layer's indexer.

    transformers alone runs a converted grouped-query model with dense attention, because it does not read `indexer/`.
    Any other model that longshard trains is returned as transformers loads it.

    Args:
        name: The model's folder or hub name.
        **options: Passed on to transformers' `from_pretrained`, such as `dtype` and `device_map`. `index_topk`
            replaces the stored top-k.

    Returns:
        A transformers model in evaluation mode. It takes padded batches and caches, and so does its `generate`.
        Each call reads top-k from `model.config.index_topk`.

    Raises:
        UserError: If longshard does not train this model, its indexers' files are damaged, or an option does not work
            with the indexers.
    """
    config = read_config_as_saved(name)
    spec, load = spec_of(config), partial(AutoModelForCausalLM.from_pretrained, name, trust_remote_code=False)
    if (topk := options.pop("index_topk", None)) is not None:
        config.index_topk = topk
        spec.sizes(config)  # it refuses a wrong value before the weights are read
    if not (spec.stores_indexers_apart and has_added_indexers(config)):
        loaded: PreTrainedModel = load(**options)
        plain = loaded[0] if isinstance(loaded, tuple) else loaded  # `output_loading_info` adds a report
        _allow_any_width(spec, plain)
        if plain.dtype == torch.float16:
            _downcast_compressors(spec, plain)
        if topk is not None:
            plain.config.index_topk = topk
        for layer in spec.layers(plain):
            if layer.indexer is not None:
                layer.indexer.register_forward_pre_hook(partial(_follow_topk, plain.config))
        return loaded
    if refused := options.keys() & _REFUSED_OPTIONS:
        raise UserError(f"from_pretrained does not take {', '.join(sorted(refused))} for a model with added indexers.")
    check_no_adapter(files := WeightFiles(name))
    model: PreTrainedModel = load(attn_implementation="sdpa", **options)
    # A `config` among the options may have one, which `load_indexers` would take for a stray key of config.json.
    given = vars(model.config).pop("index_topk", config.index_topk)
    load_indexers(model, files)
    model.config.index_topk = topk or given
    _allow_any_width(spec, model)
    for number, layer in enumerate(spec.layers(model)):
        layer.attention.forward = partial(_attend, spec, layer.attention, number, model.config)
    vars(model)["save_pretrained"] = partial(_save_pretrained, model)
    model.eval()
    return model


@torch.no_grad()
def load_indexers(model: PreTrainedModel, files: WeightFiles) -> None:
    """Give a grouped-query model that transformers has loaded the indexers that its folder has, if any."""
    indexer_files.read_settings(files.folder, model.config)
    add_indexers(model)
    for key, parameter in model.named_parameters():
        if not is_indexer(key):
            continue
        if parameter.is_meta:
            raise UserError("A model with added indexers cannot be offloaded. Give it a device_map that it fits in.")
        if key not in files.entries or files.entries[key].shape != parameter.shape:
            raise UserError(f"{files.folder / indexer_files.WEIGHTS} lacks {key} of shape {list(parameter.shape)}.")
        parameter.copy_(files.read(key, slice(0, len(parameter))))


def _allow_any_width(spec: ModelSpec, model: PreTrainedModel) -> None:
    for moe in spec.moes(model):
        if (forward := forward_for_any_width(moe.experts)) != moe.experts.forward:
            moe.experts.forward = forward


def _downcast_compressors(spec: ModelSpec, model: PreTrainedModel) -> None:
    """Downcast the compressors' projections. In fp16, transformers loads them in fp32 and fails on their inputs."""
    for layer in spec.layers(model):
        for module in layer.attention.modules() if layer.pattern else ():
            if isinstance(module, nn.Linear) and module.weight.dtype == torch.float32:
                module.half()


def _follow_topk(config: PreTrainedConfig, indexer: nn.Module, _args: object) -> None:
    """Give one of transformers' indexers the config's top-k. It copies that only when it is built."""
    vars(indexer)["index_topk"] = topk_of(config)


def _attend(
    spec: ModelSpec,
    module: nn.Module,
    layer: int,
    config: PreTrainedConfig,
    hidden_states: Tensor,
    position_embeddings: Angles,
    attention_mask: Tensor | None = None,
    cache: Cache | None = None,
    **_unused: object,
) -> tuple[Tensor, None]:
    """Replace the `forward` of an attention module with the steps and the kernels that training runs."""
    steps = spec.attention(module, hidden_states, position_embeddings)
    keys, queries = [*steps.keys(), steps.index_key()], steps.queries()
    if cache is not None:
        keys = _with_cached(cache, layer, *keys)
    ranges, order = _key_ranges(attention_mask, hidden_states.shape[1], keys[0].shape[1])
    key, value, index_key = keys if order is None else (each.take_along_dim(order[..., None, None], 1) for each in keys)
    indices = None
    if key.shape[1] > (topk := topk_of(config)):
        index_query, weights = steps.index_query()
        indices = kernels.lightning_indexer(index_query, index_key, weights, topk=topk, key_ranges=ranges)
    return steps.output(queries.attend([key, value], indices, ranges, check_indices=False)[0]), None


def _with_cached(cache: Cache, layer: int, key: Tensor, value: Tensor, index_key: Tensor) -> list[Tensor]:
    """Add the new tokens to the cache, and return the three tensors for all tokens so far.

    The indexer's key is stored as extra heads, half among the keys and half among the values. So every kind of cache
    reorders, crops and copies it with them, and the caller needs no special cache class.
    """
    (groups, width), index_dim = key.shape[2:], index_key.shape[3]
    cached_keys = getattr(cache.layers[layer], "keys", None) if layer < len(cache.layers) else None
    if cached_keys is not None and cached_keys.shape[1:2] == (groups,):
        raise UserError(
            "This cache has no room for the indexers' keys. Let the model allocate and fill it: do not pass a dense "
            "model's cache, or prefill_chunk_size together with a static one."
        )
    extra = nn.functional.pad(index_key[:, :, 0], (0, -index_dim % (2 * width))).unflatten(2, (2, -1, width))
    new = (torch.cat(pair, 2).transpose(1, 2) for pair in zip((key, value), extra.unbind(2), strict=True))
    key, value = (each.transpose(1, 2) for each in cache.update(next(new), next(new), layer))
    index_key = torch.cat([key[:, :, groups:], value[:, :, groups:]], 2).flatten(2)[:, :, None, :index_dim]
    return [key[:, :, :groups], value[:, :, :groups], index_key]


def _key_ranges(mask: Tensor | None, queries: int, keys: int) -> tuple[Tensor, Tensor | None]:
    """Turn transformers' mask into the range of keys that each query sees.

    Returns:
        The ranges and, if there is a mask, a permutation `[B, keys]` that moves all padding to the end. The ranges then
        refer to the permuted keys.
    """
    if mask is None:  # as in SDPA: a single query sees every key, and several begin at the first key
        ends = torch.tensor([keys]) if queries == 1 else torch.arange(1, queries + 1)
        return torch.stack([torch.zeros_like(ends), ends], 1), None
    if mask.ndim != 4 or mask.shape[1] != 1:
        raise UserError("Top-k attention takes one mask for all heads, as the sdpa implementation makes it.")
    visible = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
    order = visible.any(1).argsort(dim=1, descending=True, stable=True)
    visible = visible.take_along_dim(order[:, None], 2)
    starts, counts = visible.view(torch.uint8).argmax(2), visible.sum(2, dtype=torch.int32)
    rows = torch.arange(keys, device=mask.device)
    if not torch.equal(visible, (starts[..., None] <= rows) & (rows < (starts + counts)[..., None])):
        raise UserError("Under top-k attention, each query must see one run of keys, apart from padding.")
    return torch.stack([starts, starts + counts], 2), order


def _save_pretrained(model: PreTrainedModel, save_directory: str | Path, **options: Any) -> None:
    """Call transformers' `save_pretrained`, but put the indexers in their subfolder."""
    folder, state = Path(save_directory), options.pop("state_dict", None) or model.state_dict()
    if any(map(is_adapter, state)):
        raise UserError("This model has an adapter. Save that with peft's save_pretrained, or merge it first.")
    if options.get("push_to_hub"):
        raise UserError("Save the model first, and upload the whole folder: it has a subfolder for the indexers.")
    indexers = {key: tensor.contiguous() for key, tensor in state.items() if is_indexer(key)}
    rest = {key: tensor for key, tensor in state.items() if key not in indexers}
    type(model).save_pretrained(model, folder, state_dict=rest, **options)
    indexer_files.move_settings(config := copy.deepcopy(model.config), folder)
    config.save_pretrained(folder)
    save_file(indexers, folder / indexer_files.WEIGHTS, {"format": "pt"})
