"""Describe a training job on one mesh, and its parameters as FSDP will hold them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from longshard.dsa import KeyPattern
from longshard.dsa.internal import LayerPolicy, Pattern, selectable_keys
from longshard.kernels.internal import Packing
from longshard.models import Sizes, spec_of
from longshard.models.internal import plain_name
from longshard.train.internal import LayerTraits, Workload, expert_shard_dim, layer_policy
from longshard.train.stages import Stage

from .measuring import FIRST_CHUNK, Measurement, Setting, Specimens


class ParameterInfo(NamedTuple):
    """What the estimates need to know about one parameter."""

    shape: torch.Size
    trains: bool
    routed: bool
    """Whether it belongs to the routed experts."""
    packed_row: int = 0
    """If it stays in FP8 or FP4, the bytes of one row."""


class Unit(NamedTuple):
    """An FSDP unit: parameters that are gathered together. `values` and `trained` include FSDP's padding."""

    values: int
    """The number of values in all its parameters."""
    trained: int
    """The number of values that train."""
    ranks: int
    """How many ranks they are sharded over."""
    itemsize: int
    """The bytes per value after gathering."""
    pinned: int
    """The bytes that a rank's shards and their gradients take in pinned host memory."""
    packed: int = 0
    """The bytes of its parameters that stay in FP8 or FP4. Their values do not count in `values`."""

    @property
    def gathered(self) -> int:
        """The bytes of its unsharded parameters."""
        return self.itemsize * self.values + self.packed


class LayerInfo(NamedTuple):
    """What the estimates need to know about one decoder layer, beyond `Sizes`. Equal layers are estimated once."""

    weights: tuple[ParameterInfo, ...]
    owns_indexer: bool
    has_fp32_router: bool
    has_parts: bool
    pattern: Pattern
    """Its sliding window, with or without compressed entries, or its pools."""
    is_linear: bool = False
    table: ParameterInfo | None = None
    """Its table of n-gram embeddings, which is never gathered, and so is not among `weights`."""
    lookups: int = 0
    """The rows of that table that a token reads."""

    @property
    def has_experts(self) -> bool:
        """Whether its MLP is a mixture of experts."""
        return any(weight.routed for weight in self.weights)


@dataclass(frozen=True)
class Weights:
    """The shapes of a model's parameters, grouped by the module that FSDP gathers them for. Build it with `of`."""

    embedding: tuple[ParameterInfo, ...]
    """The embedding's parameters."""
    head: tuple[ParameterInfo, ...]
    """The head's parameters. It is empty if the head is tied to the embedding."""
    layers: tuple[LayerInfo, ...]
    """Each decoder layer's parameters and kind."""
    fp32_head: bool
    """Whether the head computes in fp32."""
    specimens: Specimens = field(compare=False, repr=False)
    """One layer of each kind on the meta device, and what has been measured on it."""

    @classmethod
    def of(cls, model: PreTrainedModel, stage: Stage, packings: Mapping[str, Packing] | None = None) -> "Weights":
        """List a model's parameters.

        Args:
            model: A model of a registered type that is not parallelized. It may be on the meta device, and may have an
                adapter.
            stage: The stage, which decides what trains.
            packings: The layouts of the weights that stay in FP8 or FP4 if they are frozen, by their names.

        Returns:
            The parameters' shapes and roles. No tensor with values is kept.

        Raises:
            UserError: If longshard does not train this model.
        """
        spec = spec_of(model.config)
        # A tied parameter is listed once, so only the first module that asks gets it.
        unclaimed = {parameter: name for name, parameter in model.named_parameters()}
        routed = {parameter for moe in spec.moes(model) for parameter in moe.experts.parameters()}
        fp32 = spec.fp32_parts(model)

        def claim(module: nn.Module) -> tuple[ParameterInfo, ...]:
            return tuple(describe(p, unclaimed.pop(p)) for p in module.parameters() if p in unclaimed)

        def describe(weight: nn.Parameter, name: str) -> ParameterInfo:
            packing = None if weight.requires_grad else (packings or {}).get(plain_name(name))
            trains = stage.trains(name) and weight.requires_grad
            return ParameterInfo(weight.shape, trains, weight in routed, packing.row_bytes if packing else 0)

        embedding, head = claim(spec.embedding(model)), claim(spec.head(model))
        layers = tuple(
            LayerInfo(
                table=None if layer.ngrams is None else claim(layer.ngrams.table)[0],
                lookups=0 if layer.ngrams is None else layer.ngrams.lookups,
                weights=claim(layer.module),
                owns_indexer=layer.indexer is not None,
                has_fp32_router=layer.moe is not None and layer.moe.router in fp32,
                has_parts=spec.parts(layer.module) is not None,
                pattern=layer.pattern,
                is_linear=layer.is_linear,
            )
            for layer in spec.layers(model)
        )
        return cls(embedding, head, layers, spec.head(model) in fp32, Specimens(model, stage, layers))

    @cached_property
    def distinct_layers(self) -> Counter[LayerInfo]:
        """Each distinct layer, and how often it occurs. Most layers are alike, and are estimated only once."""
        return Counter(self.layers)

    @property
    def blocks(self) -> list[tuple[tuple[ParameterInfo, ...], int]]:
        """The weights of the embedding, of each distinct layer and of the head, and how often each occurs."""
        layers = [(layer.weights, count) for layer, count in self.distinct_layers.items()]
        return [(self.embedding, 1), *layers, (self.head, 1)]


@dataclass(frozen=True)
class Job:
    """One training job on one mesh. The estimates assume AdamW, and routers that spread the tokens evenly.

    Attributes:
        sizes: The model's sizes, from its spec.
        weights: The model's parameters, from `Weights.of`.
        stage: The training stage.
        length: The tokens in one context-parallel (CP) group's micro-batch.
        devices: The number of devices on all machines together.
        cp: The number of ranks in a CP group.
        ep: The number of ranks that each layer's experts are split over.
        replicas: The number of copies of the parameters.
        itemsize: The bytes per value in the compute dtype.
        lora: Whether only adapters and added indexers train. The frozen weights are then stored in the compute dtype,
            unless they are packed.
        checkpointed: Whether the layers use activation checkpointing.
        refetch_keys: Whether a layer fetches its keys again for backward, instead of saving them.
        accumulates: Whether a step has several micro-batches, so that gradients exist during forward.
        device_type: `"cuda"`, `"npu"` or `"cpu"`. Their kernels need different amounts of memory.
        offloads_activations: Whether the layers' saved tensors move to the host. It needs `checkpointed` too.
        offloads_weights: Whether the parameter shards and the optimizer's state are on the host.
        document_length: The tokens in each packed document. By default one document fills the sequence, which is the
            most costly case.
        devices_per_machine: The number of devices that share a host and fast links.
    """

    sizes: Sizes
    weights: Weights
    stage: Stage
    length: int
    devices: int
    cp: int = 1
    ep: int = 1
    replicas: int = 1
    itemsize: int = 2
    lora: bool = False
    checkpointed: bool = False
    refetch_keys: bool = False
    accumulates: bool = False
    device_type: str = "cuda"
    offloads_activations: bool = False
    offloads_weights: bool = False
    document_length: int | None = None
    devices_per_machine: int = 8

    @property
    def on_cpu(self) -> bool:
        """Whether the ranks compute on CPUs."""
        return self.device_type == "cpu"

    @property
    def on_gpu(self) -> bool:
        """Whether the ranks compute on CUDA GPUs."""
        return self.device_type == "cuda"

    @property
    def on_npu(self) -> bool:
        """Whether the ranks compute on Ascend NPUs."""
        return self.device_type == "npu"

    @property
    def tokens(self) -> int:
        """The tokens on the rank that has the most."""
        return -(-self.length // self.cp)

    @property
    def longest_document(self) -> int:
        """The tokens in the longest document."""
        return min(self.document_length or self.length, self.length)

    @property
    def refetches(self) -> bool:
        """Whether `refetch_keys` has an effect."""
        return self.refetch_keys and self.cp > 1 and not self.checkpointed

    @property
    def activations_on_host(self) -> bool:
        """Whether saved tensors really leave the device. On a CPU there is nowhere to move them."""
        return self.offloads_activations and not self.on_cpu

    @property
    def weights_on_host(self) -> bool:
        """Whether the parameter shards really leave the device."""
        return self.offloads_weights and not self.on_cpu

    @property
    def frozen_itemsize(self) -> int:
        """The bytes per stored value of a parameter that does not train."""
        return self.itemsize if self.lora else 4

    @property
    def head_itemsize(self) -> int:
        """The bytes per value in the dtype that the language-model head computes in."""
        return 4 if self.weights.fp32_head else self.itemsize

    def splits_experts(self, layer: LayerInfo) -> bool:
        """Tell whether a layer has experts, and `ep` is over 1.

        Args:
            layer: One of `weights.layers`.
        """
        return self.ep > 1 and layer.has_experts

    def selects(self, layer: LayerInfo) -> bool:
        """Tell whether a layer attends to top-k keys, and not to all that it sees.

        Args:
            layer: One of `weights.layers`.
        """
        # No layer reuses another's selection of entries or of blocks.
        may_reuse = not (layer.is_linear or isinstance(layer.pattern, KeyPattern) or self.sizes.block_size)
        has_selection = layer.owns_indexer or may_reuse
        keys = selectable_keys(layer.pattern, self.longest_document)
        return has_selection and self.stage.attends_sparsely and keys > self.sizes.topk

    def chunk(self, layer: LayerInfo) -> int | None:
        """Return the tokens in a chunk of a layer, or `None` if it runs whole.

        Args:
            layer: One of `weights.layers`.
        """
        return self.policy(layer).chunk_tokens

    def policy(self, layer: LayerInfo) -> LayerPolicy:
        """Ask `longshard.train` how it would run a layer.

        Args:
            layer: One of `weights.layers`.
        """
        work = Workload(
            stage=self.stage,
            tokens=self.tokens,
            longest_document=self.longest_document,
            on_cpu=self.on_cpu,
            offloads=self.offloads_activations,
        )
        traits = LayerTraits(
            checkpointed=self.checkpointed,
            has_parts=layer.has_parts,
            has_indexer=layer.owns_indexer,
            has_entries=isinstance(layer.pattern, KeyPattern),
            splits_experts=self.splits_experts(layer),
            streams=self.sizes.streams,
        )
        return layer_policy(work, traits)

    def measure(self, layer: LayerInfo) -> Measurement:
        """Measure what a layer allocates under its policy. Jobs with the same `weights` share this.

        Args:
            layer: One of `weights.layers`.
        """
        policy = self.policy(layer)
        setting = Setting(
            kind=layer,
            itemsize=self.itemsize,
            topk=self.sizes.topk if self.selects(layer) else 0,
            policy=replace(policy, chunk_tokens=FIRST_CHUNK) if policy.chunk_tokens else policy,
            in_two_chunks=(policy.chunk_tokens or self.tokens) < self.tokens,
            splits_experts=self.splits_experts(layer),
        )
        return self.weights.specimens.measure(setting)

    def units(self, weights: tuple[ParameterInfo, ...]) -> tuple[Unit, ...]:
        """Group a module's parameters into FSDP units.

        Args:
            weights: The parameters of the embedding, of a layer or of the head.

        Returns:
            The module's own unit, followed by that of its experts if they are split.
        """
        itemsize = self.head_itemsize if weights is self.weights.head else self.itemsize
        return _units(weights, self.devices // self.replicas, self.ep, itemsize, self.frozen_itemsize)

    def table(self, layer: LayerInfo) -> Unit:
        """Describe the shards of a layer's table of n-gram embeddings, which all devices share between them.

        Args:
            layer: One of `weights.layers`. Without a table, the result has no values.
        """
        return _units((layer.table,) if layer.table else (), self.devices, 1, self.itemsize, self.frozen_itemsize)[0]

    def total(self, amount: Callable[[Unit], float]) -> float:
        """Sum an amount over all of the model's FSDP units and tables.

        Args:
            amount: Returns the amount for one unit.

        Returns:
            The sum.
        """
        tables = sum(count * amount(self.table(layer)) for layer, count in self.weights.distinct_layers.items())
        return tables + sum(count * amount(unit) for block, count in self.weights.blocks for unit in self.units(block))

    def stored_bytes(self, unit: Unit) -> int:
        """Count the bytes that an FSDP unit's parameters take when they are sharded.

        Args:
            unit: A result of `units`.

        Returns:
            The bytes of its shards on all ranks of one replica together.
        """
        return 4 * unit.trained + self.frozen_itemsize * (unit.values - unit.trained) + unit.packed


def pinned(size: int) -> int:
    """Round a size in bytes up to a power of two, as torch does for each allocation of pinned memory."""
    return 1 << (size - 1).bit_length() if size else 0


@lru_cache(maxsize=1024)  # most layers are alike
def _units(
    weights: tuple[ParameterInfo, ...], ranks: int, ep: int, itemsize: int, frozen_itemsize: int
) -> tuple[Unit, ...]:
    def unit(members: list[ParameterInfo], ranks: int) -> Unit:
        shards = [(_shard_size(weight, ranks), weight.trains) for weight in members if not weight.packed_row]
        packed = [
            _shard_size(weight, ranks) // weight.shape[-1] * weight.packed_row
            for weight in members
            if weight.packed_row
        ]
        held = sum(2 * pinned(4 * size) if trains else pinned(frozen_itemsize * size) for size, trains in shards)
        values, trained = sum(size for size, _ in shards), sum(size * trains for size, trains in shards)
        return Unit(
            ranks * values, ranks * trained, ranks, itemsize, held + sum(map(pinned, packed)), ranks * sum(packed)
        )

    if ep == 1 or not (routed := [w for w in weights if w.routed]):
        return (unit(list(weights), ranks),)
    own = [w._replace(shape=torch.Size([w.shape[0] // ep, *w.shape[1:]])) for w in routed]
    return unit([w for w in weights if not w.routed], ranks), unit(own, ranks // ep)


def _shard_size(weight: ParameterInfo, ranks: int) -> int:
    size = weight.shape[expert_shard_dim(weight.shape, ranks) if weight.routed else 0]
    return math.prod(weight.shape) // size * -(-size // ranks)
