"""How far a step on the mesh is from the stock model's, and how far rounding may take it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..stages import Stage
from .outcome import Choices, Outcome
from .reference import Reference, stock_step
from .subject import Subject

_ROUNDING = 3
"""In bf16, an error may be this many times that of the stock model in bf16, on top of its limit."""
_GROUPS = {"indexer": "indexers", "self_attn": "attention", "mlp": "MLPs and experts"}


class Check(NamedTuple):
    group: str
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # false for NaN


def compare(
    subject: Subject, stage: Stage, ours: Outcome, choices: Sequence[Choices], device: torch.device, *, bf16: bool
) -> list[Check]:
    """`choices` has an entry for each document of each data rank, in their order."""
    data_ranks = len(choices) // len(subject.documents(0))
    documents = [document for rank in range(data_ranks) for document in subject.documents(rank)]
    model = subject.stock_model()
    nn.Module.to(model, device)
    exact = stock_step(model, documents, stage, choices)
    checks = _differences(ours, exact.outcome, bf16=bf16)
    if bf16:
        _narrow(model)
        rounded = stock_step(model, documents, stage, choices)
        noise = {check.name: check.error for check in _differences(rounded.outcome, exact.outcome, bf16=bf16)}
        checks = [check._replace(limit=check.limit + _ROUNDING * noise.get(check.name, 0)) for check in checks]
    return checks + _choice_checks(exact, choices[0], bf16=bf16)


def _narrow(model: nn.Module) -> None:
    """As `from_pretrained` does in bf16: the routers, the indexers' head weights and RoPE's frequencies stay."""
    for name, parameter in model.named_parameters():
        if not name.endswith(("mlp.gate.weight", "indexer.weights_proj.weight")):
            parameter.data = parameter.data.bfloat16()


def _differences(found: Outcome, expected: Outcome, *, bf16: bool) -> list[Check]:
    usual = 1e-2 if bf16 else 1e-3
    checks = [
        Check(name, name, _error(*pair, floor=1e-2), usual / (1 if bf16 else 10))
        for name, pair in (
            ("LM loss", (found.lm_loss, expected.lm_loss)),
            ("Indexer loss", (found.indexer_loss, expected.indexer_loss)),
        )
    ]
    # A gradient that is zero in theory, as that of the indexer's key bias can be, is all rounding.
    floor = 1e-4 * max(float(gradient.norm()) for gradient in expected.gradients.values())
    for name in expected.gradients | found.gradients:
        group = next((group for part, group in _GROUPS.items() if part in name.split(".")), "embeddings and norms")
        pair = (found.gradients.get(name), expected.gradients.get(name))
        error = math.inf if pair[0] is None or pair[1] is None else _error(pair[0], pair[1], floor)
        # The indexer's ReLU has a kink: rounding a product across zero switches a whole term of its gradient.
        checks.append(Check(f"Gradients: {group}", name, error, 1e-2 if group == "indexers" else usual))
    return checks


def _error(found: Tensor, expected: Tensor, floor: float) -> float:
    return float((found.float() - expected).norm() / expected.norm().clamp_min(floor))


def _choice_checks(exact: Reference, choices: Choices, *, bf16: bool) -> list[Check]:
    """The stock model was given the mesh's choices, so these must be its own but for near-ties."""
    keys = Check("Top-k keys", "Top-k keys", exact.shortfall, 0.5 if bf16 else 1e-3)
    experts = Check("Chosen experts", "Chosen experts", exact.rerouted, 0.2 if bf16 else 0.02)
    return [check for check, made in ((keys, choices.keys), (experts, choices.experts)) if made]
