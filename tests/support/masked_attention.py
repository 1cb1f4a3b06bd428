"""The definition of a sparse grouped-query model: transformers' eager attention under a mask of the top-k keys."""

from types import SimpleNamespace

import torch
from torch.nn import functional


def masked_step(model, documents, stage, lm_weight=1.0, indexer_weight=1.0):
    """One step, a document at a time. It hooks `model`, and freezes what the stage does not train."""
    model.set_attn_implementation("eager")
    trains_indexers = stage in ("dense", "sparse")
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= trains_indexers if ".indexer." in name else stage != "dense"
    layers = [MaskedLayer(layer.self_attn, stage in ("sparse", "frozen")) for layer in model.model.layers]
    lm_sum = indexer_sum = torch.zeros(())
    for document in documents:
        logits = model(input_ids=document["input_ids"][None], use_cache=False).logits[0]
        lm_sum = lm_sum + functional.cross_entropy(logits[:-1], document["labels"][1:], reduction="sum")
        indexer_sum = indexer_sum + sum(layer.divergence() for layer in layers if trains_indexers)
    lm_loss = lm_sum / max(1, sum(int((document["labels"][1:] >= 0).sum()) for document in documents))
    indexer_loss = indexer_sum / sum(len(document["input_ids"]) for document in documents)
    (lm_weight * lm_loss + indexer_weight * indexer_loss).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return SimpleNamespace(lm_loss=lm_loss.detach(), indexer_loss=indexer_loss.detach(), gradients=gradients)


class MaskedLayer:
    """After each call it holds the index `scores`, the `selected` and the `seen` keys, and the `probabilities`."""

    def __init__(self, attention, sparse):
        self.sparse = sparse
        if hasattr(attention, "indexer"):
            attention.register_forward_pre_hook(self._mask, with_kwargs=True)
            attention.register_forward_hook(self._record)

    def divergence(self):
        predicted = self.scores.masked_fill(~self.seen, -torch.inf).log_softmax(1).masked_fill(~self.seen, 0)
        return (torch.xlogy(self.probabilities, self.probabilities) - self.probabilities * predicted).sum()

    def _mask(self, attention, args, kwargs):
        hidden, angles = kwargs["hidden_states"].detach(), kwargs["position_embeddings"]
        (query, weights), key = attention.indexer.query(hidden, angles), attention.indexer.key(hidden, angles)
        products = torch.einsum("sid,td->sit", query[0], key[0, :, 0])
        self.scores = (weights[0, :, :, None] * functional.relu(products)).sum(1)
        causal = kwargs["attention_mask"][0, 0] == 0  # within any sliding window
        order = self.scores.masked_fill(~causal, -torch.inf).argsort(dim=1, descending=True, stable=True)
        self.selected = causal & (order.argsort(1) < attention.config.index_topk)
        self.seen = self.selected if self.sparse else causal
        mask = hidden.new_zeros(causal.shape).masked_fill(~self.seen, -torch.inf)
        return args, kwargs | {"attention_mask": mask[None, None]}

    def _record(self, _attention, _args, outputs):
        self.heads = outputs[1].detach()[0]
        self.probabilities = self.heads.mean(0)
