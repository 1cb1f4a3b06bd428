"""What one step takes and gives, on a mesh or in one process."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

Document = dict[str, Tensor]
"""`input_ids` and unshifted `labels`, `[tokens]` each."""


class Choices(NamedTuple):
    """The discrete choices for one document, by layer. Rounding flips those that are nearly tied."""

    keys: dict[int, Tensor]
    """`[tokens, top-k]`: the document's tokens or compressed entries by number, and -1 for an unused slot."""
    experts: dict[int, Tensor]
    """`[tokens, experts a token]`."""


class ReferenceChoices(NamedTuple):
    """What the reference would have chosen for a document, had it not followed another program."""

    choices: Choices
    scores: dict[int, Tensor]
    """Each indexer's scores, `[tokens, keys]`, with -inf for the keys that a query cannot see."""


@dataclass
class Outcome:
    """A step's losses, and its gradients by the parameters' names."""

    lm_loss: Tensor
    indexer_loss: Tensor
    gradients: dict[str, Tensor]
    logits: list[Tensor] = field(default_factory=list)
    """`[tokens, vocabulary]` for each document. Only the reference keeps them."""


def is_valid_selection(keys: Tensor, scores: Tensor, topk: int) -> bool:
    """Whether every query has as many keys as it should, all different and all visible.

    Args:
        keys: `[tokens, top-k]`, as in `Choices`.
        scores: `[tokens, keys]`, as in `ReferenceChoices`.
        topk: How many keys a query takes, if it sees so many.
    """
    visible, ordered = (scores > -torch.inf).sum(1), keys.sort().values
    repeated = (ordered.diff() == 0) & (ordered[:, 1:] >= 0)
    counted = torch.equal((keys >= 0).sum(1), visible.clamp_max(topk))
    return counted and not (repeated.any() or (keys >= visible[:, None]).any())
