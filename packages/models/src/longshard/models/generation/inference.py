"""Load a trained model in one process, for generation and for evaluation harnesses."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from longshard.dsa import KeyPattern, Selector
from longshard.dtensor import UserError
from longshard.moe import experts_forward

from ..attention.indexer import add_indexers, has_added_indexers
from ..configs.reading import load_with_transformers, read_config_as_saved
from ..files import indexer_files
from ..files.stored_tensors import check_no_adapter
from ..files.weight_files import WeightFiles
from ..layers.added_heads import note_added_heads
from ..registry import spec_of
from ..sizes import set_topk, topk_of, topk_setting
from ..spec import ModelSpec, is_adapter, is_indexer
from .decoding import attend_to_cached_latents, use_added_indexers

_REFUSED_OPTIONS = {"attn_implementation", "output_loading_info", "revision", "subfolder"}
"""These would change the masks' format, omit the indexers from the report, or load the rest from another place."""
_INDEXER_ATTRIBUTES = {"index_topk_blocks": "topk_blocks", "indexer_budget": "token_budget"}
"""The attributes in which transformers' indexers keep these settings."""


def from_pretrained(name: str | Path, **options: Any) -> PreTrainedModel:
    """Load a model that attends as it was trained: each query to the top-k keys of its layer's indexer.

    transformers alone runs a converted grouped-query model with dense attention, because it does not read `indexer/`.
    Any other model that longshard trains has transformers' own indexers. In both grouped-query and latent attention, a
    new token reads only the cached keys that it selects.

    Args:
        name: The model's folder or hub name.
        **options: Passed on to transformers' `from_pretrained`, such as `dtype` and `device_map`. `index_topk`
            replaces the stored top-k.

    Returns:
        A transformers model in evaluation mode. It takes padded batches and caches, and so does its `generate`.
        MiniMax-M3 takes left padding only in whole blocks, and a hybrid refuses packed documents.
        Each call reads top-k from `model.config.index_topk`, in MiniMax-M3 from `index_topk_blocks`, and in Qwen4 from
        `indexer_budget`.

    Raises:
        UserError: If longshard does not train this model, its indexers' files are damaged, or an option does not work
            with the indexers.
    """
    config = read_config_as_saved(name)
    spec, load = spec_of(config), partial(load_with_transformers, name)
    _check_selector(spec)
    if (topk := options.pop("index_topk", None)) is not None:
        set_topk(config, topk)
        spec.sizes(config)  # it refuses a wrong value before the weights are read
    if not (spec.stores_indexers_apart and has_added_indexers(config)):
        loaded: PreTrainedModel = load(**options)
        plain = loaded[0] if isinstance(loaded, tuple) else loaded  # `output_loading_info` adds a report
        if topk is not None:
            set_topk(plain.config, topk)
        _attend_as_trained(spec, plain)
        return loaded
    if refused := options.keys() & _REFUSED_OPTIONS:
        raise UserError(f"from_pretrained does not take {', '.join(sorted(refused))} for a model with added indexers.")
    check_no_adapter(files := WeightFiles(name))
    model: PreTrainedModel = load(attn_implementation="sdpa", **options)
    # A `config` among the options may have one, which `load_indexers` would take for a stray key of config.json.
    given = vars(model.config).pop("index_topk", config.index_topk)
    load_indexers(model, files)
    model.config.index_topk = topk or given
    _attend_as_trained(spec, model)
    model.eval()
    return model


def prepare_to_generate(model: PreTrainedModel) -> None:
    """Make a result of `build_on_meta` with newly allocated tensors run as one of `from_pretrained` does."""
    _check_selector(spec := spec_of(model.config))
    if spec.stores_indexers_apart and has_added_indexers(model.config):
        model.set_attn_implementation("sdpa")
    for rotary in spec.rotaries(model):
        for name, frequencies in type(rotary)(model.config).named_buffers():
            setattr(rotary, name, frequencies.to(model.device))
    for module in spec.fp32_parts(model):
        if isinstance(module, nn.Linear):  # transformers would have loaded some of them in half precision
            module.register_forward_pre_hook(_upcast_input)
    _attend_as_trained(spec, model.eval())


def _upcast_input(module: nn.Linear, args: tuple[torch.Tensor]) -> torch.Tensor:
    return args[0].to(module.weight.dtype)


def _check_selector(spec: ModelSpec) -> None:
    if spec.selector is not Selector and not spec.stores_indexers_apart:
        raise UserError(f"transformers' own indexers would not select as this {spec.model_type} spec's selector does.")


def _attend_as_trained(spec: ModelSpec, model: PreTrainedModel) -> None:
    note_added_heads(model, spec.head(model))  # transformers loads none
    _prepare(spec, model)
    if spec.stores_indexers_apart and has_added_indexers(model.config):
        use_added_indexers(model)
        vars(model)["save_pretrained"] = partial(_save_pretrained, model)
        return
    if model.dtype == torch.float16:
        _downcast_compressors(spec, model)
    if block_size := spec.sizes(model.config).block_size:
        spec.decoder(model).register_forward_pre_hook(
            partial(_check_padding, model.config, block_size), with_kwargs=True
        )
    for number, layer in enumerate(spec.layers(model)):
        if layer.indexer is not None:
            layer.indexer.register_forward_pre_hook(partial(_follow_topk, model.config))
        # With a device_map, accelerate has put a `forward` there that fetches the module's weights.
        if spec.caches_latents and "forward" not in vars(layer.attention):
            layer.attention.forward = partial(attend_to_cached_latents, layer.attention, number, model.config)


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


def _prepare(spec: ModelSpec, model: PreTrainedModel) -> None:
    """Mend what transformers cannot run: mixed dtypes, packed documents in linear attention, and odd experts."""
    if spec.embedding(model).weight.dtype == torch.float32:
        for parameter in model.parameters():
            if parameter.dtype == torch.bfloat16:  # transformers upcasts the FP8 weights that it joins only to bf16
                parameter.data = parameter.data.float()
    if spec.sizes(model.config).linear:
        spec.decoder(model).register_forward_pre_hook(_refuse_packing, with_kwargs=True)
    for moe in spec.moes(model):
        if (forward := experts_forward(moe.experts)) != moe.experts.forward:
            moe.experts.forward = forward


def _downcast_compressors(spec: ModelSpec, model: PreTrainedModel) -> None:
    """Downcast the compressors' projections. In fp16, transformers loads them in fp32 and fails on their inputs."""
    for layer in spec.layers(model):
        for module in layer.attention.modules() if isinstance(layer.pattern, KeyPattern) else ():
            if isinstance(module, nn.Linear) and module.weight.dtype == torch.float32:
                module.half()


def _refuse_packing(_decoder: nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
    positions, mask, bounds = map(kwargs.get, ("position_ids", "attention_mask", "cu_seq_lens_q"))
    is_packed = bounds is not None and len(bounds) > 2
    if positions is not None and (count := positions.shape[-1]) > 1:
        restarts = positions[..., 1:] <= positions[..., :-1]
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:  # padding may have any position
            real = mask[:, -count:].bool()
            restarts = restarts & real[:, 1:] & real[:, :-1]
        is_packed |= bool(restarts.any())
    if is_packed:
        raise UserError(
            "In one process, linear attention would carry its state from one packed document into the next. "
            "Give each document a row of its own, and pad the rows."
        )


def _check_padding(
    config: PreTrainedConfig, block_size: int, _decoder: nn.Module, _args: object, kwargs: dict[str, Any]
) -> None:
    """Refuse padding that moves the blocks. transformers counts them from a row's first slot, not its first token."""
    mask = kwargs.get("attention_mask")
    selects = isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.shape[1] > topk_of(config)
    if selects and mask is not None and (mask.int().argmax(1) % block_size).any():
        raise UserError(
            f"Padding would shift this model's blocks of keys. Pad each row on the left by a multiple of {block_size} "
            "tokens, or run one row at a time."
        )


def _follow_topk(config: PreTrainedConfig, indexer: nn.Module, _args: object) -> None:
    """Give one of transformers' indexers the config's top-k. It copies that only when it is built."""
    name, tokens = topk_setting(config)
    vars(indexer)[_INDEXER_ATTRIBUTES.get(name, name)] = topk_of(config) // tokens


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
