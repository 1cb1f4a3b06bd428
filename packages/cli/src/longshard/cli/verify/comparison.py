"""Measure how far a step on the mesh is from the reference's, and how much of that rounding can explain."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from longshard.models import ModelSpec, is_indexer, spec_of
from longshard.models.internal import Choices, Outcome, ReferenceChoices, is_valid_selection, reference_step
from longshard.train import ParallelOptions
from longshard.train.internal import BF16, add_lora

from .case import Case

_ROUNDING = 4
"""In bf16, an error may be this many times that of the reference in bf16, on top of its limit."""


class Check(NamedTuple):
    """One comparison of a loss, a gradient, the top-k keys or the chosen experts."""

    group: str
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        """Whether the error is within its limit."""
        return self.error <= self.limit  # false for NaN


def compare(
    case: Case, options: ParallelOptions, ours: Outcome, choices: Sequence[Choices], device: torch.device
) -> list[Check]:
    """Run the reference on `device`, and check the mesh's outcome against it.

    `choices` has an entry for each document of each data rank, in their order.
    """
    data_ranks = len(choices) // len(case.documents(0))
    documents = [document for rank in range(data_ranks) for document in case.documents(rank)]
    # The longest document goes first, while no gradients take up memory yet.
    order = sorted(range(len(documents)), key=lambda number: -len(documents[number]["input_ids"]))
    documents, choices = [documents[number] for number in order], [choices[number] for number in order]
    model, stage, bf16 = case.model(), options.stage, options.mp_policy == BF16
    spec = spec_of(case.config)
    if lora := options.lora:
        add_lora(model, lora)
        case.fill_adapters(model)
    model.set_experts_implementation("eager")
    nn.Module.to(model, device)
    exact, references = reference_step(model, documents, stage, choices)
    checks = _differences(ours, exact, spec, bf16=bf16) + _disagreements(choices, references, bf16=bf16)
    if not bf16:
        return checks
    _downcast(model, spec)
    rounded, theirs = reference_step(model, documents, stage, choices)
    noise = _differences(rounded, exact, spec, bf16=bf16)
    noise += _disagreements([own.choices for own in theirs], references, bf16=bf16)
    # One small tensor's error is a poor sample of its rounding, so its group's mean counts too.
    means = {group: fmean(c.error for c in noise if c.group == group) for group in {c.group for c in noise}}
    allowed = {check.name: _ROUNDING * max(check.error, means[check.group]) for check in noise}
    return [check._replace(limit=check.limit + allowed.get(check.name, 0)) for check in checks]


def _downcast(model: nn.Module, spec: ModelSpec) -> None:
    """Downcast to bf16 as `from_pretrained` does. The buffers stay as they are, and so do the type's fp32 parts."""
    spared = {parameter for name, parameter in model.named_parameters() if spec.is_fp32_parameter(name)}
    for name, module in model.named_modules():
        if spec.stays_fp32(name):
            spared |= set(module.parameters())
            if isinstance(module, nn.Linear):  # not every type casts the input for it
                module.register_forward_pre_hook(lambda _module, inputs: inputs[0].float())
    for parameter in set(model.parameters()) - spared:
        parameter.data = parameter.data.bfloat16()


def _group_of(name: str, spec: ModelSpec) -> str:
    """Return the row of the report in which a parameter's gradient counts."""
    groups = {spec.paths.attention: "attention", spec.paths.linear_attention: "attention", spec.paths.mlp: "MLPs"}
    if is_indexer(name):
        return "indexers"
    return next((group for part, group in groups.items() if f".{part}." in name), "others")


def _differences(found: Outcome, expected: Outcome, spec: ModelSpec, *, bf16: bool) -> list[Check]:
    losses = {"LM loss": (found.lm_loss, expected.lm_loss), "Indexer loss": (found.indexer_loss, expected.indexer_loss)}
    checks = [Check(name, name, _error(*pair, floor=1e-2), 1e-2 if bf16 else 1e-4) for name, pair in losses.items()]
    # A gradient that is zero in theory consists of rounding errors, so its relative error needs a floor.
    floor = 1e-4 * max(float(gradient.norm()) for gradient in expected.gradients.values())
    for name in expected.gradients | found.gradients:
        group = _group_of(name, spec)
        ours, theirs = found.gradients.get(name), expected.gradients.get(name)
        error = math.inf if ours is None or theirs is None else _error(ours, theirs, floor)
        # The indexer's ReLU has a kink: rounding a dot product across zero switches a whole term of its gradient.
        checks.append(Check(f"Gradients: {group}", name, error, 1e-2 if bf16 or group == "indexers" else 1e-3))
    return checks


def _error(found: Tensor, expected: Tensor, floor: float) -> float:
    return float((found.float() - expected).norm() / expected.norm().clamp_min(floor))


def _disagreements(choices: Sequence[Choices], references: Sequence[ReferenceChoices], *, bf16: bool) -> list[Check]:
    """Check the choices that the reference has followed: they must be its own, except at near-ties."""
    shortfalls, rerouted = [], []
    for given, own in zip(choices, references, strict=True):
        shortfalls += [
            _shortfall(own.scores[layer], given.keys[layer], keys) for layer, keys in own.choices.keys.items()
        ]
        for layer, experts in own.choices.experts.items():
            rerouted.append((given.experts[layer].sort().values != experts.sort().values).any(1))
    checks = [("Top-k keys", torch.stack(shortfalls).max(), 0.1 if bf16 else 1e-3)] if shortfalls else []
    if rerouted:
        checks.append(("Chosen experts", torch.cat(rerouted).float().mean(), 0.05 if bf16 else 0.02))
    return [Check(name, name, float(error), limit) for name, error, limit in checks]


def _shortfall(scores: Tensor, given: Tensor, own: Tensor) -> Tensor:
    """Return the most that a selected key scores below an unselected one, in standard deviations of its row."""
    if not is_valid_selection(given, scores, own.shape[1]):
        return torch.tensor(math.inf)
    visible = scores.isfinite()  # a block that must be selected has the score inf
    chosen = visible.new_zeros(len(scores), scores.shape[1] + 1).scatter(1, given.long() + 1, True)[:, 1:]
    gaps = scores.masked_fill(chosen, -math.inf).amax(1) - scores.masked_fill(~chosen, math.inf).amin(1)
    seen = scores.masked_fill(~visible, math.nan)
    deviations = (seen - seen.nanmean(1, keepdim=True)).square().nanmean(1).sqrt().where(visible.any(1), 0)
    # A query whose scores are nearly all alike must not magnify their rounding.
    return (gaps.clamp_min(0) / deviations.clamp_min(deviations.mean() + 1e-30)).max()
