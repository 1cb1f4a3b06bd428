"""One step of a stock model in one process, a document at a time. It shares no arithmetic with longshard."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div
from transformers import PreTrainedModel

from .outcome import Choices, Outcome
from .subject import Document
from .tap import IndexerTap, Record


class Reference(NamedTuple):
    outcome: Outcome
    shortfall: float
    """See `IndexerTap`."""
    rerouted: float
    """The share of tokens that were given other experts than the model would pick."""


def stock_step(
    model: PreTrainedModel,
    documents: Sequence[Document],
    stage: str,
    choices: Sequence[Choices] | None = None,
    weights: tuple[float, float] = (1.0, 1.0),
) -> Reference:
    """`weights` are those of the LM loss and the indexer loss. It freezes what the stage does not train."""
    model.set_attn_implementation("eager")
    for name, parameter in model.named_parameters():
        trains = stage in ("dense", "sparse") if "indexer" in name else stage != "dense"
        parameter.requires_grad_(trains and parameter.requires_grad)
    labels = max(1, sum(int((document["labels"][1:] >= 0).sum()) for document in documents))
    tokens = sum(len(document["input_ids"]) for document in documents)
    losses, logits = [], []
    with IndexerTap(model, dense=stage in ("base", "dense")) as tap:
        for number, document in enumerate(documents):
            tap.choices, tap.records = choices[number] if choices else None, []
            rows = model(input_ids=document["input_ids"][None].to(model.device), use_cache=False).logits[0]
            wide = rows[:-1].to(torch.promote_types(rows.dtype, torch.float32))
            lm_loss = cross_entropy(wide, document["labels"][1:].to(model.device), reduction="sum") / labels
            divergences = map(_divergence, tap.records if stage in ("dense", "sparse") else [])
            indexer_loss = sum(divergences, lm_loss.new_zeros(())) / tokens
            (weights[0] * lm_loss + weights[1] * indexer_loss).backward()
            losses.append(torch.stack([lm_loss, indexer_loss]).detach().cpu())
            logits.append(rows.detach().cpu())
    gradients = {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    lm_loss, indexer_loss = torch.stack(losses).sum(0)
    return Reference(
        Outcome(lm_loss, indexer_loss, gradients, logits), tap.shortfall, tap.rerouted / max(1, tap.routed)
    )


def _divergence(record: Record) -> Tensor:
    unused, places = record.indices < 0, record.indices.long().clamp_min(0)
    predicted = record.scores.gather(1, places).masked_fill(unused, -torch.inf).log_softmax(1).masked_fill(unused, 0)
    return kl_div(predicted, record.probabilities[0].gather(1, places).masked_fill(unused, 0), reduction="sum")
