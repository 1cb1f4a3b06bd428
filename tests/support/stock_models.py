"""Tiny stock models, and what they compute in one process, a document at a time."""

import copy
import inspect
import sys
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening

MODEL_TYPES = ["deepseek_v32", "glm_moe_dsa"]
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


def tiny_model(model_type="deepseek_v32", **changes):
    """The same weights in every process. No norm is the identity, and no bias is zero."""
    if model_type == "glm_moe_dsa":
        changes.setdefault("indexer_types", ["full", "full", "shared"])
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(_SHAPE | changes)))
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
    rows = [{name: values.tolist() for name, values in document.items()} for document in documents]
    return dict(DataCollatorWithFlattening(**options)(rows))


def padded(documents, side="right"):
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    return {
        "input_ids": pad([d["input_ids"] for d in documents], padding_value=1),
        # Labelled, to show that the mask alone keeps padding out of the loss.
        "labels": pad([d["labels"] for d in documents], padding_value=1),
        "attention_mask": pad([torch.ones_like(d["input_ids"]) for d in documents]),
    }


class Expected(NamedTuple):
    lm_loss: torch.Tensor
    indexer_loss: torch.Tensor
    gradients: dict
    logits: list


def one_process(model, documents, stage, lm_weight=1.0, indexer_weight=1.0):
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    for name, parameter in model.named_parameters():
        trains = stage in ("dense", "sparse") if "indexer" in name else stage != "dense"
        parameter.requires_grad_(trains and parameter.requires_grad)
    with IndexerTap(model, dense=stage in ("base", "dense")) as tap:
        logits = [model(input_ids=d["input_ids"][None], use_cache=False).logits[0] for d in documents]
    targets = torch.cat([d["labels"][1:] for d in documents])
    predictions = torch.cat([rows[:-1] for rows in logits]).to(torch.promote_types(logits[0].dtype, torch.float32))
    lm_loss = torch.nn.functional.cross_entropy(predictions, targets, reduction="sum")
    lm_loss = lm_loss / max(1, int((targets >= 0).sum()))
    indexer_loss = torch.zeros(())
    if stage in ("dense", "sparse"):
        indexer_loss = sum(_divergence(*record) for record in tap.records) / sum(map(len, logits))
    (lm_weight * lm_loss + indexer_weight * indexer_loss).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return Expected(lm_loss.detach(), indexer_loss.detach(), gradients, [rows.detach() for rows in logits])


def _divergence(scores, indices, probabilities):
    total = 0
    for row, chosen, target in zip(scores, indices.long(), probabilities.float().mean(0), strict=True):
        chosen = chosen[chosen >= 0]
        total = total + torch.nn.functional.kl_div(row[chosen].log_softmax(0), target[chosen], reduction="sum")
    return total


class IndexerTap:
    """Lets the stock indexers run with gradients, and records (scores, indices, attention probabilities) a call."""

    def __init__(self, model, dense):
        self.records = []
        source = sys.modules[type(model).__module__]
        select, self._pending = source.select_indexer_tokens, None

        def select_and_record(scores, mask, budget, **_):
            indices = select(scores.detach(), mask, scores.shape[-1] if dense else budget)
            self._pending = (scores[0], indices[0])
            return indices

        self._patch = mock.patch.multiple(
            source,
            select_indexer_tokens=select_and_record,
            select_topk_indices=partial(source.select_topk_indices, deterministic=True),
        )
        for attention in (layer.self_attn for layer in model.model.layers):
            if attention.indexer is not None:
                attention.indexer.forward = partial(self._score, attention.indexer)
                attention.register_forward_hook(self._record)

    @staticmethod
    def _score(indexer, hidden_states, q_resid, **others):
        return inspect.unwrap(type(indexer).forward)(indexer, hidden_states.detach(), q_resid.detach(), **others)

    def _record(self, _attention, _inputs, outputs):
        self.records.append((*self._pending, outputs[1][0].detach()))

    def __enter__(self):
        self._patch.start()
        return self

    def __exit__(self, *_):
        self._patch.stop()
