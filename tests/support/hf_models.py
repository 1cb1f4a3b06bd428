"""Tiny Hugging Face models, batches for them, and what they compute in one process, a document at a time."""

import copy
from functools import partial

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, DataCollatorWithFlattening

from longshard.models import spec_of
from longshard.models.attention.indexer import add_indexers
from longshard.models.causal_lm import causal_lm
from longshard.models.reference.step import reference_step
from longshard.models.reference.tap import IndexerRecorder as IndexerRecorder
from tests.support.compressed_models import tiny_compressed_model
from tests.support.hybrid_models import ADDED_POOLS, CONVERTED_TYPES, HYBRID_TYPES, tiny_hybrid_model
from tests.support.masked_attention import masked_step

LATENT_TYPES = ["deepseek_v32", "glm_moe_dsa"]
GATED_TYPES = ["hy_v4", "axk2"]
"""Latent attention as in `LATENT_TYPES`, with a gate on its output."""
GROUPED_TYPES = ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"]
MINIMAX, HY_VL = "minimax_m3_vl_text", "hy_v4_vl_text"
VOCABULARY, TOPK = 61, 6
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 40,
    "moe_intermediate_size": 8,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 20,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 6,
    "index_n_heads": 16,
    "index_head_dim": 12,
    "index_topk": TOPK,
    "initializer_range": 0.2,
}
_GROUPED_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
}
_NO_TOKENS = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
_STREAMS = {"hc_mult": 2, "hc_magnitude": 1.7, "hc_eps": 0.01}
_MINIMAX = {
    "layer_types": ["full_attention", "indexed_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "intermediate_size": 8,
    "dense_intermediate_size": 40,
    "shared_intermediate_size": 16,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "partial_rotary_factor": 0.5,
    "index_n_heads": 2,
    "index_head_dim": 12,
    "index_block_size": 2,
    "index_topk_blocks": TOPK // 2,
}
_OF_TYPE = {
    "axk2": _NO_TOKENS | {"gated_norm_rank": 5, "n_group": None, "topk_group": None},
    "hy_v4": _NO_TOKENS | _STREAMS | {"swiglu_limit": 1.5, "learnable_sink_init": 1.0},
    MINIMAX: _NO_TOKENS | _MINIMAX,
    "mistral": {"sliding_window": None},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
}
_OF_TYPE[HY_VL] = _OF_TYPE["hy_v4"] | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
ADDED_INDEXERS = {"index_topk": TOPK, "index_n_heads": 16, "index_head_dim": 8, "added_indexers": True}
ADDED_BLOCKS = {
    "index_topk": 9,
    "index_n_heads": 2,
    "index_head_dim": 12,
    "index_block_size": 3,
    "index_local_blocks": 1,
}
"""With these changes, `tiny_model` gives a grouped-query model the indexers of `convert(..., block_size=3)`."""


def stored_weights(folder):
    """The tensors of a model's folder, from however many files."""
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def tiny_model(model_type="deepseek_v32", **changes):
    """The same weights in every process. No norm is the identity, and no bias is zero."""
    if model_type == "deepseek_v4":
        return tiny_compressed_model(**changes)
    if model_type in HYBRID_TYPES:
        return tiny_hybrid_model(model_type, **(ADDED_POOLS if model_type in CONVERTED_TYPES else {}) | changes)
    if model_type in ("glm_moe_dsa", "hy_v4", HY_VL):
        changes.setdefault("indexer_types", ["full", "full", "shared"])
    if model_type not in (*LATENT_TYPES, *GATED_TYPES, HY_VL, MINIMAX):
        changes = ADDED_INDEXERS | changes
    return _random_model(model_type, changes)


def tiny_dense_model(model_type, **changes):
    """A grouped-query model without indexers."""
    return _random_model(model_type, changes)


def tiny_settings(model_type):
    shape = _SHAPE if model_type in (*LATENT_TYPES, *GATED_TYPES, HY_VL) else _GROUPED_SHAPE
    return copy.deepcopy(shape | _OF_TYPE.get(model_type, {}))


def _random_model(model_type, changes):
    torch.manual_seed(1)
    model = causal_lm(AutoConfig.for_model(model_type, **(tiny_settings(model_type) | changes)))
    add_indexers(model)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)
    return model.train()


def random_documents(lengths, unlabelled=0.3):
    generator = torch.Generator().manual_seed(sum(lengths))
    documents = []
    for length in lengths:
        tokens = torch.randint(VOCABULARY, (length,), generator=generator)
        labels = tokens.masked_fill(torch.rand(length, generator=generator) < unlabelled, -100)
        documents.append({"input_ids": tokens, "labels": labels})
    return documents


def packed(documents, **options):
    """Collate the documents into one row, with transformers' collator."""
    rows = [{name: values.tolist() for name, values in document.items()} for document in documents]
    return dict(DataCollatorWithFlattening(**options)(rows))


def padded(documents, side="right"):
    """Collate the documents into one row each."""
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    return {
        "input_ids": pad([d["input_ids"] for d in documents], padding_value=1),
        # Labelled, to show that the mask alone keeps padding out of the loss.
        "labels": pad([d["labels"] for d in documents], padding_value=1),
        "attention_mask": pad([torch.ones_like(d["input_ids"]) for d in documents]),
    }


def one_process(model, documents, stage, lm_weight=1.0, indexer_weight=1.0):
    """Return the reference's losses, gradients and logits. It runs on a copy, so the model is left as it is."""
    sizes = (spec := spec_of(model.config)).sizes(model.config)
    if spec.stores_indexers_apart and not (sizes.block_size or sizes.linear):
        return masked_step(copy.deepcopy(model), documents, stage, lm_weight, indexer_weight)
    return reference_step(copy.deepcopy(model), documents, stage, weights=(lm_weight, indexer_weight))[0]
