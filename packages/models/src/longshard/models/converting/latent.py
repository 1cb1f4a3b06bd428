"""Convert a model with dense latent attention into the sparse type of transformers that has the same layers."""

import copy
import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from longshard.dtensor import UserError
from longshard.storage import DTYPES, Item, write_model_weights

from ..configs.servers import ROUTING, stated_for_servers, stores_head_twice
from ..files.weight_files import WeightFiles

_DEEPSEEK, _GLM = ("deepseek_v32", "DeepseekV32ForCausalLM"), ("glm_moe_dsa", "GlmMoeDsaForCausalLM")
TARGETS = {"deepseek_v3": _DEEPSEEK, "glm4_moe_lite": _GLM, "youtu": _GLM}
"""For each dense type, the sparse type and its class."""


def interleaves(source: PreTrainedConfig) -> bool:
    """Whether the source's RoPE rotates neighbouring channels together, as attention does in both sparse types."""
    return bool(source.rope_interleave)


def sparse_settings(name: str | Path, source: PreTrainedConfig, topk: int, heads: int, dim: int) -> dict[str, Any]:
    """Build the converted model's `config.json` from the source's keys and those that the sparse type adds."""
    if source.q_lora_rank is None:
        raise UserError(
            f"{name} would not convert exactly: it has no query latent (q_lora_rank is null). The sparse types "
            "need one, and its norm would change the queries."
        )
    if dim < source.qk_rope_head_dim:
        raise UserError(f"The indexer's width must be at least qk_rope_head_dim, {source.qk_rope_head_dim}, not {dim}.")
    model_type, architecture = TARGETS[source.model_type]
    settings: dict[str, Any] = PreTrainedConfig.get_config_dict(name)[0]
    for key, value in ROUTING.items():
        if settings.get(key, value) != value:
            raise UserError(
                f"{name} would not convert exactly: it has {key}={settings[key]!r}, and the sparse types {value!r}."
            )
    for stale in ("auto_map", "_commit_hash"):  # remote code would build the dense model
        settings.pop(stale, None)
    # The two types have different defaults, so the values that the source's file leaves out are written too.
    general = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    shared = {field.name for field in dataclasses.fields(AutoConfig.for_model(model_type))} - general
    for older in ("rope_scaling", "rope_theta"):  # `rope_parameters` has their values
        settings.pop(older, None)
    settings |= {key: value for key, value in source.to_dict().items() if key in shared}

    layers = source.num_hidden_layers
    if source.model_type == "youtu":  # it has no experts, but the sparse types need a number
        settings |= {"n_routed_experts": 1, "num_experts_per_tok": 1, "mlp_layer_types": ["dense"] * layers}
    if source.model_type == "deepseek_v3":
        dense = min(source.first_k_dense_replace, layers)
        settings["mlp_layer_types"] = ["dense"] * dense + ["sparse"] * (layers - dense)
    if quantization := settings.get("quantization_config"):
        if not interleaves(source):
            raise UserError(
                f"{name} has rope_interleave=false, so its rows must be reordered, which its FP8 blocks do not allow. "
                "Convert its bf16 release."
            )
        kept = quantization.get("modules_to_not_convert") or quantization.get("ignored_layers") or ["lm_head"]
        quantization["modules_to_not_convert"] = kept + [f"model.layers.{n}.self_attn.indexer" for n in range(layers)]
    indexers = {"index_topk": topk, "index_n_heads": heads, "index_head_dim": dim, "added_indexers": True}
    settings |= indexers | {"model_type": model_type, "architectures": [architecture]}
    return stated_for_servers(settings, config_from(settings))


def config_from(settings: dict[str, Any]) -> PreTrainedConfig:
    """Build a config from the result of `sparse_settings`."""
    config: PreTrainedConfig = AutoConfig.for_model(**copy.deepcopy(settings))
    return config


def missing_heads(files: WeightFiles, config: PreTrainedConfig) -> list[Item]:
    """List the copy of a tied embedding that servers need as the head, unless the source has one."""
    head, embedding = "lm_head.weight", "model.embed_tokens.weight"
    if not stores_head_twice(config) or (head in files.entries and embedding in files.entries):
        return []
    stored, missing = (embedding, head) if embedding in files.entries else (head, embedding)
    entry = files.entries[stored]
    return [Item(missing, entry.shape, DTYPES[entry.dtype], partial(files.read, stored))]


def write_weights_with(added: list[Item], files: WeightFiles, source: PreTrainedConfig, folder: Path) -> None:
    """Write the source's weights and the added ones as one model. Files that need no change are copied."""
    if interleaves(source):
        write_model_weights(folder, added, copied=files.files)
    else:
        write_model_weights(folder, [_interleaved(key, files, source) for key in files.entries] + added)


def _interleaved(key: str, files: WeightFiles, source: PreTrainedConfig) -> Item:
    """Stream a tensor, with its rotary rows, if any, reordered from half-split to interleaved."""
    entry, rope = files.entries[key], source.qk_rope_head_dim
    head_rows = {"q_b_proj": source.qk_nope_head_dim + rope, "kv_a_proj_with_mqa": source.kv_lora_rank + rope}

    def read(rows: slice) -> Tensor:
        if (step := head_rows.get(key.split(".")[-2])) is None:
            return files.read(key, rows)
        first, stop = rows.start // step * step, -(-rows.stop // step) * step  # of whole heads
        heads = files.read(key, slice(first, stop)).unflatten(0, (-1, step))
        rotary = heads[:, -rope:].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        return torch.cat([heads[:, :-rope], rotary], 1).flatten(0, 1)[rows.start - first : rows.stop - first]

    return Item(key, entry.shape, DTYPES[entry.dtype], read)
