"""`convert`: check a dense model, and write it again with indexers."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from longshard.dsa import Selector
from longshard.dtensor import UserError
from longshard.storage import DTYPES, Item, atomic_folder, write_weights

from ..attention.grouped import configured_window
from ..attention.linear import LINEAR
from ..configs.reading import build_on_meta, parse_config
from ..files import indexer_files
from ..files.stored_tensors import check_weights, stored_tensors
from ..files.weight_files import WeightFiles
from ..registry import check_modules, spec_of
from ..sizes import Sizes
from ..spec import is_indexer
from . import folders, latent
from .initialization import NamedWeights, block_indexer, grouped_indexer, latent_indexer, pool_indexer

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
    block_size: int | None = None,
    index_heads: int | None = None,
    index_dim: int | None = None,
    seed: int = 0,
) -> PreTrainedConfig:
    """Write a dense model with new indexers, which start as an approximation of each layer's own attention.

    With dense attention the result computes exactly what the source does. A grouped-query model keeps its type and its
    files, and gains the subfolder `indexer/`. So does a hybrid of Qwen's, whose indexers select pools of four tokens,
    as Qwen4's do. A model with latent attention becomes a `deepseek_v32` or `glm_moe_dsa`.
    The weights are streamed, and the folder gets its `config.json` only when it is complete.

    Args:
        model: The dense model's folder or hub name.
        output: The folder to write. It must be new or empty. One that exists is written into, and keeps its mode.
        topk: The number of keys that each query attends to.
        block_size: With one, each key head of a grouped-query model selects whole blocks of so many keys, as in
            MiniMax-M3. It must divide `topk`. Otherwise all heads share one selection of single keys.
        index_heads: The number of an indexer's query heads. For grouped queries, the default is a quarter of
            attention's heads, but at least 4. For latent attention it is 32. Blocks have one for each key head.
            For pools it is 4.
        index_dim: An indexer's head dimension. For grouped queries, the default is the number of channels that RoPE
            rotates in attention, but at most 128. For latent attention it is 128. For blocks, it is attention's
            head dimension by default, and cannot be less. For pools it is attention's too, but at most 128.
        seed: The seed of the small random part of the indexers' weights.

    Returns:
        The converted model's config, with the indexers' settings.

    Raises:
        UserError: If the model would not convert exactly or has indexers already, its weights do not match its config,
            a size is invalid, or `output` is not empty.
    """
    output = Path(output).resolve()
    folders.check_unused(output)
    source = parse_config(model)
    config, settings = _sparse_config(model, source, _Request(topk, block_size, index_heads, index_dim))
    check_modules(sparse := build_on_meta(config), config)
    # The weights are opened only now, so that a model is not downloaded before it is refused.
    files, extras = WeightFiles(model), folders.other_files(model)
    if found := next(filter(is_indexer, files.entries), None):
        raise UserError(f"{files.folder} has indexers already, such as {found}.")
    check_weights(sparse, files, is_new=is_indexer)

    shapes = {name: tuple(parameter.shape) for name, parameter in sparse.named_parameters() if is_indexer(name)}
    named = NamedWeights(files, {stored.name: stored.key for stored in stored_tensors(sparse, files.entries)})
    indexers = _indexer_weights(named, config, shapes, latent.interleaves(source) if settings else None, seed)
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


def converted_config(
    model: str | Path,
    topk: int,
    block_size: int | None = None,
    index_heads: int | None = None,
    index_dim: int | None = None,
) -> PreTrainedConfig:
    """Return the config that `convert` would give, without reading or writing weights."""
    return _sparse_config(model, parse_config(model), _Request(topk, block_size, index_heads, index_dim))[0]


class _Request(NamedTuple):
    """The arguments of `convert` that size the indexers."""

    topk: int
    block_size: int | None
    index_heads: int | None
    index_dim: int | None


def _sparse_config(
    name: str | Path, source: PreTrainedConfig, request: _Request
) -> tuple[PreTrainedConfig, dict[str, Any] | None]:
    """Return the converted model's config and, for latent attention, the content of its new `config.json`."""
    for argument, size in request._asdict().items():
        if size is not None and (type(size) is not int or size < 1):
            raise UserError(f"{argument} must be a positive integer, not {size!r}.")
    if source.model_type not in latent.TARGETS:
        return _with_indexers(name, source, request), None
    if request.block_size:
        raise UserError(f"Blocks are for grouped queries, and {name} has latent attention. Leave the block size out.")
    settings = latent.sparse_settings(name, source, request.topk, request.index_heads or 32, request.index_dim or 128)
    return latent.config_from(settings), settings


def _with_indexers(name: str | Path, config: PreTrainedConfig, request: _Request) -> PreTrainedConfig:
    """Put the indexers' settings on a grouped-query model's config."""
    if reason := _INEXACT.get(config.model_type):
        raise UserError(f"A {config.model_type} model would not convert exactly: {reason}.")
    spec = spec_of(config)
    if spec.stores_indexers_apart:
        indexer_files.read_settings(name, config)
    sizes = spec.sizes(config)
    if sizes.topk:
        raise UserError(f"{name} has indexers already. Train it as it is, or change its top-k.")
    if not spec.stores_indexers_apart:
        raise UserError(
            f"A {config.model_type} model takes no added indexers, since its spec's stores_indexers_apart is off. "
            "It trains as it is, in stage base."
        )
    if spec.added_pool_size:
        heads, dim = (
            request.index_heads or 4,
            request.index_dim or max(sizes.rope, min(sizes.query // sizes.heads, 128)),
        )
        _check_pools(config, sizes, request, dim)
        config.update({"index_pool_size": spec.added_pool_size})
    elif request.block_size:
        _check_blocks(config, sizes, request)
        heads, dim = sizes.key_heads, request.index_dim or sizes.query // sizes.heads
        config.update({"index_block_size": request.block_size, "index_local_blocks": 1})
    else:
        heads, dim = request.index_heads or max(4, sizes.heads // 4), request.index_dim or min(sizes.rope, 128)
    if dim % 2:
        raise UserError(f"The indexer's width must be even, because RoPE rotates pairs of channels. It is {dim}.")
    config.update({"index_topk": request.topk, "index_n_heads": heads, "index_head_dim": dim, "added_indexers": True})
    spec.sizes(config)  # it refuses a top-k that is not a whole number of blocks
    return config


def _check_pools(config: PreTrainedConfig, sizes: Sizes, request: _Request, dim: int) -> None:
    if request.block_size:
        raise UserError(f"The indexers of a {config.model_type} model select pools. Leave the block size out.")
    if dim < sizes.rope:
        raise UserError(f"For pools, an indexer needs at least the {sizes.rope} channels that RoPE rotates.")
    if set(config.layer_types) == {LINEAR}:
        raise UserError("All layers of this model have linear attention, which takes no indexer.")


def _check_blocks(config: PreTrainedConfig, sizes: Sizes, request: _Request) -> None:
    if configured_window(config):
        raise UserError("Blocks count from a document's start, so a model with a sliding window cannot have them.")
    if spec_of(config).selector is not Selector:
        raise UserError(f"The spec of {config.model_type!r} has a selector of its own, which blocks would replace.")
    if request.index_heads not in (None, sizes.key_heads):
        raise UserError(f"For blocks, an indexer has one head for each of the {sizes.key_heads} key heads.")
    if request.index_dim and request.index_dim < sizes.rope:
        raise UserError(f"For blocks, an indexer needs at least the {sizes.rope} channels that RoPE rotates.")
    if request.block_size == request.topk:
        raise UserError("A query's own block is always selected, so top-k must be at least two blocks.")


def _indexer_weights(
    files: NamedWeights,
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
        if spec_of(config).sizes(config).block_size:
            return block_indexer(files, layer, config, generator)
        if spec_of(config).added_pool_size:
            return pool_indexer(files, layer, config, generator)
        if interleaved is None:
            return grouped_indexer(files, layer, config, generator)
        return latent_indexer(files, layer, config, generator, interleaved=interleaved)

    def read(key: str, rows: slice) -> Tensor:
        layer, _, name = key.partition(".self_attn.indexer.")
        return initial(layer)[name][rows]

    dtype = _unquantized_dtype(files)
    return [Item(key, shape, dtype, partial(read, key)) for key, shape in shapes.items()]


def _unquantized_dtype(files: NamedWeights) -> torch.dtype:
    """Return the last norm's dtype or, if that norm has no weight, the first among the unquantized weights."""
    stored = (files.entries[key].dtype for key in ("model.norm.weight", *files.entries) if key in files.entries)
    return next(DTYPES[name] for name in stored if name in DTYPES and DTYPES[name].is_floating_point)
