"""`convert`: check a dense model, and write it again with indexers."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from longshard.dtensor import UserError
from longshard.storage import DTYPES, Item, atomic_folder, write_weights

from ..configs.reading import build_on_meta, parse_config
from ..files import indexer_files
from ..files.stored_tensors import check_weights
from ..files.weight_files import WeightFiles
from ..registry import check_modules, spec_of
from ..spec import is_indexer
from . import folders, latent
from .initialization import grouped_indexer, latent_indexer

_INEXACT = {
    "deepseek_v2": "its routers take a softmax, and those of the sparse types a sigmoid",
    "longcat_flash": "it has softmax routers and identity experts, which the sparse types lack",
    "mistral4": "it has softmax routers and scales its queries by position, which the sparse types do not",
    "axk1": "it has a norm after its experts, which the sparse types lack",
    "minicpm3": "it scales its embedding, branches and logits, which the sparse types do not",
}


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Use one thread. More would hang in a forked process, and their number would change the weights' last bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_on_one_thread()
def convert(
    model: str | Path,
    output: str | Path,
    *,
    topk: int = 2048,
    index_heads: int | None = None,
    index_dim: int | None = None,
    seed: int = 0,
) -> PreTrainedConfig:
    """Write a dense model with new indexers, which start as an approximation of each layer's own attention.

    With dense attention the result computes exactly what the source does. A grouped-query model keeps its type and its
    files, and gains the subfolder `indexer/`. A model with latent attention becomes a `deepseek_v32` or `glm_moe_dsa`.
    The weights are streamed, and the folder gets its `config.json` only when it is complete.

    Args:
        model: The dense model's folder or hub name.
        output: The folder to write. It must be new or empty. One that exists is written into, and keeps its mode.
        topk: The number of keys that each query attends to.
        index_heads: The number of an indexer's query heads. For grouped queries, the default is a quarter of
            attention's heads, but at least 4. For latent attention it is 32.
        index_dim: An indexer's head dimension. For grouped queries, the default is the number of channels that RoPE
            rotates in attention, but at most 128. For latent attention it is 128.
        seed: The seed of the small random part of the indexers' weights.

    Returns:
        The converted model's config, with the indexers' settings.

    Raises:
        UserError: If the model would not convert exactly or has indexers already, its weights do not match its config,
            a size is invalid, or `output` is not empty.
    """
    for name, size in (("topk", topk), ("index_heads", index_heads), ("index_dim", index_dim)):
        if size is not None and (type(size) is not int or size < 1):
            raise UserError(f"{name} must be a positive integer, not {size!r}.")
    output = Path(output).resolve()
    folders.check_unused(output)
    source = parse_config(model)
    config, settings = _sparse_config(model, source, topk, index_heads, index_dim)
    check_modules(sparse := build_on_meta(config), config)
    # The weights are opened only now, so that a model is not downloaded before it is refused.
    files, extras = WeightFiles(model), folders.other_files(model)
    if found := next(filter(is_indexer, files.entries), None):
        raise UserError(f"{files.folder} has indexers already, such as {found}.")
    check_weights(sparse, files, with_indexers=False)

    shapes = {name: tuple(parameter.shape) for name, parameter in sparse.named_parameters() if is_indexer(name)}
    indexers = _indexer_weights(files, config, shapes, latent.interleaves(source) if settings else None, seed)
    with atomic_folder(output, in_place=output.exists()) as folder:
        folders.copy_files(extras, folder)
        if settings:
            latent.write_weights_with(indexers + latent.missing_heads(files, config), files, source, folder)
            (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        else:
            folders.copy_weights(files, folder)
            write_weights(folder / indexer_files.WEIGHTS, indexers)
            indexer_files.move_settings(copy.deepcopy(config), folder)
    return config


def converted_config(model: str | Path, topk: int) -> PreTrainedConfig:
    """Return the config that `convert` would give with its default indexers, without reading or writing weights."""
    return _sparse_config(model, parse_config(model), topk, None, None)[0]


def _sparse_config(
    name: str | Path, source: PreTrainedConfig, topk: int, heads: int | None, dim: int | None
) -> tuple[PreTrainedConfig, dict[str, Any] | None]:
    """Return the converted model's config and, for latent attention, the content of its new `config.json`."""
    if source.model_type not in latent.TARGETS:
        return _with_indexers(name, source, topk, heads, dim), None
    settings = latent.sparse_settings(name, source, topk, heads or 32, dim or 128)
    return latent.config_from(settings), settings


def _with_indexers(
    name: str | Path, config: PreTrainedConfig, topk: int, heads: int | None, dim: int | None
) -> PreTrainedConfig:
    """Put the indexers' settings on a grouped-query model's config."""
    if reason := _INEXACT.get(config.model_type):
        raise UserError(f"A {config.model_type} model would not convert exactly: {reason}.")
    spec = spec_of(config)
    if spec.stores_indexers_apart:
        indexer_files.read_settings(name, config)
    sizes = spec.sizes(config)
    if sizes.topk:
        raise UserError(f"{name} has indexers already. Train it as it is, or change index_topk in its settings.")
    if not spec.stores_indexers_apart:
        raise UserError(f"The spec of {config.model_type!r} takes no added indexers: stores_indexers_apart is off.")
    heads, dim = heads or max(4, sizes.heads // 4), dim or min(sizes.rope, 128)
    if dim % 2:
        raise UserError(f"The indexer's width must be even, because RoPE rotates pairs of channels. It is {dim}.")
    config.update({"index_topk": topk, "index_n_heads": heads, "index_head_dim": dim, "added_indexers": True})
    return config


def _indexer_weights(
    files: WeightFiles,
    config: PreTrainedConfig,
    shapes: dict[str, tuple[int, ...]],
    interleaved: bool | None,
    seed: int,
) -> list[Item]:
    """List the indexers' tensors. Each layer's are computed only when the writer reaches them.

    `interleaved` says whether a latent source's RoPE is interleaved. It is `None` for a grouped-query model.
    """
    generator = torch.Generator().manual_seed(seed)

    @lru_cache(maxsize=1)
    def initial(layer: str) -> dict[str, Tensor]:
        if interleaved is None:
            return grouped_indexer(files, layer, config, generator)
        return latent_indexer(files, layer, config, generator, interleaved=interleaved)

    def read(key: str, rows: slice) -> Tensor:
        layer, _, name = key.partition(".self_attn.indexer.")
        return initial(layer)[name][rows]

    dtype = _unquantized_dtype(files)
    return [Item(key, shape, dtype, partial(read, key)) for key, shape in shapes.items()]


def _unquantized_dtype(files: WeightFiles) -> torch.dtype:
    """Return the last norm's dtype or, if that norm has no weight, the first among the unquantized weights."""
    stored = (files.entries[key].dtype for key in ("model.norm.weight", *files.entries) if key in files.entries)
    return next(DTYPES[name] for name in stored if name in DTYPES and DTYPES[name].is_floating_point)
