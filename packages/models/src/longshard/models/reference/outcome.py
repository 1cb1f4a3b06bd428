"""The inputs and results of one step, on a mesh or in one process."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

Document = dict[str, Tensor]
"""`input_ids` and unshifted `labels`, `[tokens]` each."""


class Choices(NamedTuple):
    """The discrete choices for one document, keyed by layer. Rounding can flip those that are nearly tied."""

    keys: dict[int, Tensor]
    """The indices of the selected tokens or compressed entries, `[tokens, top-k]`, with -1 in unused slots. For blocks
    it has their numbers, `[tokens * key heads, blocks]`."""
    experts: dict[int, Tensor]
    """The indices of the chosen experts, `[tokens, experts per token]`."""


class ReferenceChoices(NamedTuple):
    """What the reference would have chosen for a document if it had not been given the parallel step's choices."""

    choices: Choices
    scores: dict[int, Tensor]
    """Each indexer's scores, `[tokens, keys]`, with -inf for the keys that a query cannot see. For blocks it is
    `[tokens * key heads, blocks]`, with inf for those that are always selected."""


@dataclass
class Outcome:
    """A step's losses, and its gradients by the parameters' names."""

    lm_loss: Tensor
    indexer_loss: Tensor
    gradients: dict[str, Tensor]
    logits: list[Tensor] = field(default_factory=list)
    """Each document's logits, `[tokens, vocabulary]`. Only the reference keeps them."""


def is_valid_selection(keys: Tensor, scores: Tensor, topk: int) -> bool:
    """Whether every query has as many keys as it should, all different and all visible.

    Args:
        keys: `[tokens, top-k]`, as in `Choices`.
        scores: `[tokens, keys]`, as in `ReferenceChoices`.
        topk: The number of keys that a query selects, unless it sees fewer.
    """
    visible, ordered = (scores > -torch.inf).sum(1), keys.sort().values
    repeated = (ordered.diff() == 0) & (ordered[:, 1:] >= 0)
    counted = torch.equal((keys >= 0).sum(1), visible.clamp_max(topk))
    return counted and not (repeated.any() or (keys >= visible[:, None]).any())
