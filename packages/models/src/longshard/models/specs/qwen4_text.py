"""Qwen4: Qwen3.5's layers with gated residual streams, and with indexers that select pools."""

from dataclasses import replace

from transformers import PreTrainedConfig

from longshard.dtensor import UserError

from ..attention.gated import QWEN_PATHS, QWEN_PREDICTION_NAMES, inside_qwen, qwen_sizes, qwen_spec
from ..attention.linear import LINEAR
from ..layers.parts import GatedStreamParts
from ..layers.prediction import PredictionLayout, stored_under
from ..multimodal import TextModelSpec
from ..sizes import Sizes


def _sizes(config: PreTrainedConfig) -> Sizes:
    if config.indexer_n_heads is None and set(config.layer_types) != {LINEAR}:
        raise UserError(f"A {config.model_type} model needs indexer_n_heads, and its indexers' other settings.")
    return replace(qwen_sizes(config), streams=config.hc_count)


def _split_keys(config: PreTrainedConfig) -> dict[str, tuple[str, ...]]:
    parts = range(getattr(config, "split_ngram_parts", 0))
    return {"ngram_embedding": tuple(f"ngram_embedding.shard_{part}" for part in parts)}


def qwen4_spec(model_type: str, class_prefix: str) -> TextModelSpec:
    """Make the spec of a type with Qwen4's layers, which may also have experts and n-gram embeddings."""
    layer_class = f"{class_prefix}DecoderLayer"
    spec = qwen_spec(model_type, class_prefix, layer_class)
    spec = replace(
        spec,
        sizes=_sizes,
        lora_targets=(*spec.lora_targets, "index_qk_proj"),
        layer_parts={layer_class: GatedStreamParts},
        paths=replace(QWEN_PATHS, branch_starts=("attn_hyper_connection", "mlp_hyper_connection"), ngrams="ple"),
        stores_indexers_apart=False,
        added_pool_size=0,
        split_keys=_split_keys,
        prediction=PredictionLayout(
            stored_prefixes=stored_under("mtp.", **QWEN_PREDICTION_NAMES, e_proj="fc_embedding.", h_proj="fc_hidden.")
            | {"hyper_connection_mixer.": "mtp.hyper_connection_mixer."},
            layer_settings={"layer_types": "indexed_attention"},
            join="hyper_connection_mixer",
        ),
    )
    return inside_qwen(spec)


SPEC = qwen4_spec("qwen4_text", "Qwen4Text")
