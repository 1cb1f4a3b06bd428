"""One step of a Hugging Face model in one process, a document at a time. It uses none of longshard's kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div
from transformers import PreTrainedModel

from ..spec import is_indexer
from .outcome import Choices, Document, Outcome, ReferenceChoices
from .tap import IndexerCall, IndexerRecorder


def reference_step(
    model: PreTrainedModel,
    documents: Sequence[Document],
    stage: str,
    choices: Sequence[Choices] | None = None,
    weights: tuple[float, float] = (1.0, 1.0),
) -> tuple[Outcome, list[ReferenceChoices]]:
    """Run forward and backward with transformers' eager attention.

    Args:
        model: The model. The parameters that the stage does not train are frozen in place.
        documents: The step's documents.
        stage: `"base"`, `"dense"`, `"sparse"` or `"frozen"`.
        choices: For each document, the keys and experts to take in place of the model's own.
        weights: The weights of the LM loss and the indexer loss.

    Returns:
        The losses and gradients, and if `choices` is given, what the model itself would have chosen.
    """
    model.set_attn_implementation("eager")
    for name, parameter in model.named_parameters():
        trains = stage in ("dense", "sparse") if is_indexer(name) else stage != "dense"
        parameter.requires_grad_(trains and parameter.requires_grad)
    labels = max(1, sum(int((document["labels"][1:] >= 0).sum()) for document in documents))
    tokens = sum(len(document["input_ids"]) for document in documents)
    losses, logits, own_choices = [], [], []
    with IndexerRecorder(model, dense=stage in ("base", "dense")) as tap:
        for number, document in enumerate(documents):
            tap.records.clear()
            if choices:
                own_choices.append(tap.follow(choices[number]))
            document_logits = model(input_ids=document["input_ids"][None].to(model.device), use_cache=False).logits[0]
            upcast = document_logits[:-1].to(torch.promote_types(document_logits.dtype, torch.float32))
            lm_loss = cross_entropy(upcast, document["labels"][1:].to(model.device), reduction="sum") / labels
            divergences = map(_divergence, tap.records if stage in ("dense", "sparse") else [])
            indexer_loss = sum(divergences, lm_loss.new_zeros(())) / tokens
            (weights[0] * lm_loss + weights[1] * indexer_loss).backward()
            losses.append(torch.stack([lm_loss, indexer_loss]).detach().cpu())
            logits.append(document_logits.detach().cpu())
    gradients = {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    lm_loss, indexer_loss = torch.stack(losses).sum(0)
    return Outcome(lm_loss, indexer_loss, gradients, logits), own_choices


def _divergence(record: IndexerCall) -> Tensor:
    """Sum, over the queries, the KL divergence of the indexer's softmax from attention's on the attended keys.

    A window or a sink takes a different share of each head's probability. So the heads are summed first, and the sum is
    then normalised. A query that sees none of the indexer's keys adds 0. With blocks, each key head has its own
    selection and its own divergence, and their mean counts.
    """
    unused, keys = record.indices < 0, record.indices.long().clamp_min(0)
    limits = torch.finfo(record.scores.dtype)
    predicted = record.scores.gather(1, keys).masked_fill(unused, limits.min).log_softmax(1).masked_fill(unused, 0)
    mass = record.probabilities.transpose(0, 1).flatten(0, 1).gather(1, keys).masked_fill(unused, 0)
    total = kl_div(predicted, mass / mass.sum(1, keepdim=True).clamp_min(torch.finfo(mass.dtype).tiny), reduction="sum")
    return total / len(record.probabilities)
