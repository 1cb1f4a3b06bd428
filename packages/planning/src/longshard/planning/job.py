"""A training job on one mesh, and its parameters as FSDP will hold them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from longshard.models import Sizes, spec_of
from longshard.train.parallel.units import expert_shard_dim
from longshard.train.stages import Stage


class Weight(NamedTuple):
    shape: torch.Size
    trains: bool
    routed: bool
    """Whether it belongs to the routed experts."""


class Unit(NamedTuple):
    """Parameters that are gathered together. The counts are of values, with FSDP's padding."""

    values: int
    trained: int
    ranks: int
    """How many ranks they are sharded over."""


@dataclass(frozen=True)
class Weights:
    """A model's parameters, by the module that FSDP gathers them for."""

    embedding: tuple[Weight, ...]
    head: tuple[Weight, ...]
    """Empty if the head is tied to the embedding."""
    layers: tuple[tuple[Weight, ...], ...]
    owns_indexer: tuple[bool, ...]

    @classmethod
    def of(cls, model: PreTrainedModel, stage: Stage) -> "Weights":
        """List the parameters of a model, which may be on the meta device and may have an adapter."""
        spec = spec_of(model.config)
        # A tied parameter is listed once, so only the first module that asks gets it.
        unclaimed = {parameter: name for name, parameter in model.named_parameters()}
        routed = {parameter for moe in spec.moes(model) for parameter in moe.experts.parameters()}

        def claim(module: nn.Module) -> tuple[Weight, ...]:
            own = [(p, unclaimed.pop(p)) for p in module.parameters() if p in unclaimed]
            return tuple(Weight(p.shape, stage.trains(name) and p.requires_grad, p in routed) for p, name in own)

        return cls(
            claim(spec.embedding(model)),
            claim(spec.head(model)),
            tuple(claim(layer.module) for layer in spec.layers(model)),
            tuple(layer.indexer is not None for layer in spec.layers(model)),
        )


@dataclass(frozen=True)
class Job:
    """A job in which each CP group takes one document a micro-batch, which is the most costly case."""

    sizes: Sizes
    weights: Weights
    stage: Stage
    length: int
    devices: int
    cp: int = 1
    ep: int = 1
    replicas: int = 1
    itemsize: int = 2
    """The bytes of a value in the compute dtype."""
    lora: bool = False
    checkpointed: bool = False
    refetch_keys: bool = False
    accumulates: bool = False
    on_cpu: bool = False

    @property
    def tokens(self) -> int:
        """The tokens on the fullest rank."""
        return -(-self.length // self.cp)

    @property
    def selects(self) -> bool:
        """Whether attention runs on top-k keys, and not on all."""
        return self.stage.attends_sparsely and self.length > self.sizes.topk

    def units(self, weights: tuple[Weight, ...]) -> list[Unit]:
        """Return a module's own unit, and then its experts' if those are split."""
        ranks = self.devices // self.replicas
        if self.ep == 1 or not (routed := [w for w in weights if w.routed]):
            return [_unit(list(weights), ranks)]
        own = [w._replace(shape=torch.Size([w.shape[0] // self.ep, *w.shape[1:]])) for w in routed]
        return [_unit([w for w in weights if not w.routed], ranks), _unit(own, ranks // self.ep)]


def _unit(weights: list[Weight], ranks: int) -> Unit:
    def padded(weight: Weight) -> int:
        size = weight.shape[expert_shard_dim(weight.shape, ranks) if weight.routed else 0]
        return math.prod(weight.shape) // size * (size + -size % ranks)

    return Unit(sum(map(padded, weights)), sum(padded(w) for w in weights if w.trains), ranks)
