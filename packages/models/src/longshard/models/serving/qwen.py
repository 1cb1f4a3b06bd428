"""Rewrite a Qwen3.5 or Qwen3-Next that selects pools as `qwen4_exp`, whose layers differ in three ways.

- Its residual has several streams. With the mixers' weights at zero they stay equal, and a branch reads half of their
  norm. So every projection that reads a branch's input is doubled, which rounds nothing in any dtype.
- It always has experts. A dense MLP becomes the only routed one, beside a shared expert of zeros.
- Its linear attention has Qwen3.5's four projections, and not the two into which Qwen3-Next interleaves them.
"""

import json
import re
from dataclasses import fields, replace
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel, Qwen4ExpTextConfig
from typing_extensions import override

from longshard.storage import Item, model_files, stacked

from ..configs.reading import build_on_meta
from ..exporting.json_files import read_json, write_json
from ..files.stored_tensors import StoredTensor, named_tensors, stored_tensors
from ..files.weight_files import WeightFiles
from ..multimodal import TEXT_CONFIG, Multimodal, TextModelSpec
from ..registry import spec_of
from .native import stock_obstacle
from .target import Target
from .weights import Weights, joined, rows_of, scaled

_EXACT_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_STREAMS = 2
_UNUSED_WIDTH = 64
"""The width of the mixers and of a shared expert of zeros. Servers' kernels want an aligned one."""
_READS_BRANCH_INPUT = re.compile(
    r"(\.(in_proj_\w+|[qkv]_proj|index_qk_proj|gate_proj|up_proj|gate|shared_expert_gate)\.weight|\.gate_up_proj)$"
)
_NORMS = {
    "input_layernorm": "attn_hyper_connection.hc_norm",
    "post_attention_layernorm": "mlp_hyper_connection.hc_norm",
    "model.norm": "model.hyper_connection_mixer.hc_norm",
}


class QwenAsQwen4(Target):
    """A hybrid of Qwen's that `convert` has given indexers. Inside a multimodal model, it keeps the vision tower."""

    rewrites = True

    @override
    def obstacle(self) -> str | None:
        config = self.config
        if config.model_type not in _EXACT_TYPES:
            return f"no stock sparse type is known to compute what {config.model_type} does"
        has_dense_layers = getattr(config, "mlp_only_layers", None) or getattr(config, "decoder_sparse_step", 1) > 1
        if self.sizes.experts and has_dense_layers:
            return "qwen4_exp has the same MLP in every layer, and this model has experts only in some"
        if self.program == "mlx":
            return "the type qwen4_exp is unknown there"
        return stock_obstacle(self)

    @override
    def stock_config(self) -> PreTrainedConfig:
        config, sizes = self.config, self.sizes
        own = {field.name for field in fields(Qwen4ExpTextConfig)} - {field.name for field in fields(PreTrainedConfig)}
        settings = {key: value for key, value in config.to_dict().items() if key in own}
        if not sizes.experts:
            settings |= {"num_experts": 1, "num_experts_per_tok": 1, "moe_intermediate_size": config.intermediate_size}
            settings["shared_expert_intermediate_size"] = _UNUSED_WIDTH
        settings |= {
            "tie_word_embeddings": False,
            "hc_count": _STREAMS,
            "hc_lowrank": _UNUSED_WIDTH,
            "output_gate_type": "silu",
            "indexer_n_heads": sizes.index_heads,
            "indexer_kv_heads": 1,
            "indexer_head_dim": sizes.index_dim,
            "indexer_budget": sizes.topk,
            "indexer_compress_ratio": sizes.pool_size,
        }
        return Qwen4ExpTextConfig.from_dict(settings)

    @override
    def rewrite(self, weights: Weights) -> Weights:
        items, dtype = Weights(), weights["lm_head.weight"].dtype
        for name, item in weights.items():
            if norm := next((norm for norm in _NORMS if name.endswith(f"{norm}.weight")), None):
                items[name.replace(norm, _NORMS[norm])] = joined(name, [item] * _STREAMS)
            else:
                is_doubled = name == "lm_head.weight" or _READS_BRANCH_INPUT.search(name)
                items[name] = scaled(item, _STREAMS) if is_doubled else item
        for number in range(self.sizes.layers):
            if not self.sizes.experts:
                _as_one_expert(items, f"model.layers.{number}.mlp.")
            prefix = f"model.layers.{number}.linear_attn."
            if f"{prefix}in_proj_qkvz.weight" in items:
                self._split_projections(items, prefix)
        stock = build_on_meta(self.stock_config())
        return {name: items.get(name) or _zeros(name, tuple(each.shape), dtype) for name, each in named_tensors(stock)}

    def _split_projections(self, items: Weights, prefix: str) -> None:
        assert self.sizes.linear is not None
        heads, key_heads, key, value, *_ = self.sizes.linear
        group = heads // key_heads

        def parts(name: str, widths: list[int]) -> list[Item]:
            fused, starts = items[f"{prefix}{name}.weight"], [sum(widths[:n]) for n in range(len(widths))]
            return [
                joined(name, [rows_of(fused, head * sum(widths) + start, width) for head in range(key_heads)])
                for start, width in zip(starts, widths, strict=True)
            ]

        *convolved, gate = parts("in_proj_qkvz", [key, key, group * value, group * value])
        found = [joined(prefix, convolved), gate, *parts("in_proj_ba", [group, group])]
        items |= {
            f"{prefix}in_proj_{name}.weight": item for name, item in zip(("qkv", "z", "b", "a"), found, strict=True)
        }

    @override
    def layout(self, stock: PreTrainedModel, multimodal: Multimodal | None) -> list[StoredTensor]:
        spec = spec_of(stock.config)
        assert isinstance(spec, TextModelSpec)
        return stored_tensors(stock, multimodal=spec.multimodal if multimodal else None)

    @override
    def carried(self, source: WeightFiles) -> list[str]:
        """The prediction layer is left out, since that of `qwen4_exp` has another form."""
        return [key for key in source.entries if source.is_carried(key) and not source.is_prediction_layer(key)]

    @override
    def write_config(self, stock: PreTrainedModel, source: WeightFiles, folder: Path, dtype: torch.dtype) -> None:
        stated = {"dtype": str(dtype).removeprefix("torch."), "tie_word_embeddings": False}
        text = json.loads(stock.config.to_json_string()) | stated
        text["layer_types"] = self.config.layer_types  # the names that the release has, and that servers read
        settings = text | {"architectures": [type(stock).__name__]}
        if source.multimodal:
            given = read_json(source.folder / model_files.CONFIG)
            kept = {key: value for key, value in given.items() if key.endswith("_token_id")}
            vision = (given.get("vision_config") or {}) | {"model_type": "qwen4_exp_vision"}
            outer = {"model_type": "qwen4_exp", "architectures": ["Qwen4ExpForConditionalGeneration"]}
            settings = outer | stated | kept | {"vision_config": vision, TEXT_CONFIG: text}
        write_json(folder / model_files.CONFIG, settings)


def _as_one_expert(items: Weights, mlp: str) -> None:
    gate, up, down = (items[f"{mlp}{name}_proj.weight"] for name in ("gate", "up", "down"))
    for name, item in {"gate_up_proj": joined(mlp, [gate, up]), "down_proj": down}.items():
        key = f"{mlp}experts.{name}"
        items[key] = stacked([replace(item, key=key)])


def _zeros(key: str, shape: tuple[int, ...], dtype: torch.dtype) -> Item:
    return Item(key, shape, dtype, lambda rows: torch.zeros(rows.stop - rows.start, *shape[1:]))
