"""A training job on one mesh, and its parameters as FSDP will hold them."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from longshard.dsa import KeyPattern
from longshard.models import Sizes, is_indexer, spec_of
from longshard.train.parallel.chunked import chunk_tokens
from longshard.train.parallel.units import expert_shard_dim
from longshard.train.stages import Stage

from .layouts import Fetch, fetch_of


class Weight(NamedTuple):
    shape: torch.Size
    trains: bool
    routed: bool
    """Whether it belongs to the routed experts."""
    of_indexer: bool


class Unit(NamedTuple):
    """Parameters that are gathered together. The counts are of values, with FSDP's padding."""

    values: int
    trained: int
    ranks: int
    """How many ranks they are sharded over."""
    itemsize: int
    """The bytes of a gathered value."""
    pinned: int
    """The bytes that a rank's shards and their gradients take in pinned host memory."""


class Layer(NamedTuple):
    """All that the estimates know of one decoder layer beyond the model's `Sizes`. Equal layers are estimated once."""

    weights: tuple[Weight, ...]
    owns_indexer: bool
    has_fp32_router: bool
    pattern: KeyPattern | None
    """Of a layer that sees a window and compressed entries."""

    @property
    def has_experts(self) -> bool:
        return any(weight.routed for weight in self.weights)


@dataclass(frozen=True)
class Weights:
    """A model's parameters, by the module that FSDP gathers them for."""

    embedding: tuple[Weight, ...]
    head: tuple[Weight, ...]
    """Empty if the head is tied to the embedding."""
    layers: tuple[Layer, ...]

    @classmethod
    def of(cls, model: PreTrainedModel, stage: Stage) -> "Weights":
        """List the parameters of a model, which may be on the meta device and may have an adapter."""
        spec = spec_of(model.config)
        # A tied parameter is listed once, so only the first module that asks gets it.
        unclaimed = {parameter: name for name, parameter in model.named_parameters()}
        routed = {parameter for moe in spec.moes(model) for parameter in moe.experts.parameters()}
        fp32 = {module for name, module in model.named_modules() if spec.stays_fp32(name)}

        def claim(module: nn.Module) -> tuple[Weight, ...]:
            own = [(p, unclaimed.pop(p)) for p in module.parameters() if p in unclaimed]
            return tuple(
                Weight(p.shape, stage.trains(name) and p.requires_grad, p in routed, is_indexer(name))
                for p, name in own
            )

        return cls(
            claim(spec.embedding(model)),
            claim(spec.head(model)),
            tuple(
                Layer(
                    claim(layer.module),
                    layer.indexer is not None,
                    bool(layer.moe and layer.moe.router in fp32),
                    layer.pattern,
                )
                for layer in spec.layers(model)
            ),
        )

    @cached_property
    def distinct_layers(self) -> Counter[Layer]:
        """How often each occurs. Most layers are alike, and every mesh needs its own estimates."""
        return Counter(self.layers)

    @property
    def blocks(self) -> list[tuple[tuple[Weight, ...], int]]:
        """The weights of the embedding, of each distinct layer and of the head, and how often each occurs."""
        layers = [(layer.weights, count) for layer, count in self.distinct_layers.items()]
        return [(self.embedding, 1), *layers, (self.head, 1)]


@dataclass(frozen=True)
class Job:
    """A job whose routers spread the tokens evenly. Each CP group takes `length` tokens a micro-batch."""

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
    device_type: str = "cuda"
    """Or `"cpu"` or `"npu"`, whose kernels hold other tensors."""
    offloads_activations: bool = False
    """It needs `checkpointed` too."""
    offloads_weights: bool = False
    document_length: int | None = None
    """Of the packed documents. By default one fills the sequence, which is the most costly case."""
    devices_per_machine: int = 8

    @property
    def on_cpu(self) -> bool:
        return self.device_type == "cpu"

    @property
    def on_gpu(self) -> bool:
        return self.device_type == "cuda"

    @property
    def on_npu(self) -> bool:
        return self.device_type == "npu"

    @property
    def tokens(self) -> int:
        """The tokens on the fullest rank."""
        return -(-self.length // self.cp)

    @property
    def longest_document(self) -> int:
        return min(self.document_length or self.length, self.length)

    @property
    def fetch(self) -> Fetch:
        """The rows that one fetch of keys moves."""
        return fetch_of(self.length, self.longest_document, self.cp, self.devices_per_machine)

    @property
    def activations_on_host(self) -> bool:
        return self.offloads_activations and not self.on_cpu

    @property
    def weights_on_host(self) -> bool:
        return self.offloads_weights and not self.on_cpu

    @property
    def frozen_itemsize(self) -> int:
        """The bytes in which a value that does not train is stored."""
        return self.itemsize if self.lora else 4

    @property
    def head_itemsize(self) -> int:
        return 4 if self.sizes.fp32_head else self.itemsize

    @property
    def recomputes_mlp_output(self) -> bool:
        """A hyper-connection's gradient needs it, whereas a plain sum's does not."""
        return self.checkpointed and self.sizes.streams > 1

    def splits_experts(self, layer: Layer) -> bool:
        return self.ep > 1 and layer.has_experts

    def chunk(self, layer: Layer) -> int | None:
        """The tokens in one of the layer's chunks, or `None` if it does not work in chunks."""
        size = chunk_tokens(self.tokens, self.longest_document, on_cpu=self.on_cpu)
        keeps_too_much = self.splits_experts(layer) and self.stage.trains_model and self.sizes.streams == 1
        pays = size < self.tokens and not keeps_too_much
        one_pays = self.offloads_activations or (self.sizes.mixes_streams and not self.stage.trains_model)
        return size if self.checkpointed and (one_pays or pays) else None

    def units(self, weights: tuple[Weight, ...]) -> tuple[Unit, ...]:
        """Return a module's own unit, and then its experts' if those are split."""
        itemsize = self.head_itemsize if weights is self.weights.head else self.itemsize
        return _units(weights, self.devices // self.replicas, self.ep, itemsize, self.frozen_itemsize)

    def total(self, amount: Callable[[Unit], float]) -> float:
        """Sum an amount over all of the model's units."""
        return sum(count * amount(unit) for block, count in self.weights.blocks for unit in self.units(block))

    def stored_bytes(self, unit: Unit) -> int:
        """Those of a unit's shards on all ranks together."""
        return 4 * unit.trained + self.frozen_itemsize * (unit.values - unit.trained)


def pinned(size: int) -> int:
    """torch rounds each allocation of pinned memory up to a power of two."""
    return 1 << (size - 1).bit_length() if size else 0


@lru_cache(maxsize=1024)  # most layers are alike
def _units(weights: tuple[Weight, ...], ranks: int, ep: int, itemsize: int, frozen_itemsize: int) -> tuple[Unit, ...]:
    def unit(members: list[Weight], ranks: int) -> Unit:
        shards = [(_shard_size(weight, ranks), weight.trains) for weight in members]
        held = sum(2 * pinned(4 * size) if trains else pinned(frozen_itemsize * size) for size, trains in shards)
        values, trained = sum(size for size, _ in shards), sum(size * trains for size, trains in shards)
        return Unit(ranks * values, ranks * trained, ranks, itemsize, held)

    if ep == 1 or not (routed := [w for w in weights if w.routed]):
        return (unit(list(weights), ranks),)
    own = [w._replace(shape=torch.Size([w.shape[0] // ep, *w.shape[1:]])) for w in routed]
    return unit([w for w in weights if not w.routed], ranks), unit(own, ranks // ep)


def _shard_size(weight: Weight, ranks: int) -> int:
    size = weight.shape[expert_shard_dim(weight.shape, ranks) if weight.routed else 0]
    return math.prod(weight.shape) // size * -(-size // ranks)
