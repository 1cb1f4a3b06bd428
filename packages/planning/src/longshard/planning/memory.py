"""Estimate a rank's peak memory by stepping through forward and backward."""

from collections.abc import Iterator
from typing import NamedTuple

from .activations import Activations, Held, head_activations, layer_activations
from .job import Job, Unit


class Memory(NamedTuple):
    """A rank's bytes at one moment, by kind."""

    parameters: float
    gradients: float
    optimizer: float
    fsdp_buffers: float
    activations: float
    gathered_keys: float

    @property
    def total(self) -> float:
        """The sum over all kinds."""
        return sum(self)


class _Block(NamedTuple):
    """The embedding, a layer or the head."""

    units: tuple[Unit, ...]
    """Its own FSDP unit, followed by that of its experts if they are split."""
    activations: Activations
    reduces_router: bool = False
    """Whether its router is an FSDP unit too. Reducing that one frees the previous unit's gradient buffer."""
    gathers_twice: bool = False
    """Whether its attention has an FSDP unit of fp32 weights. Gathering that one frees the previous gather buffer."""
    table: float = 0
    """The bytes of the gradient of this rank's shard of its n-gram table."""


class _Tracker:
    """What a rank holds as a step goes on."""

    def __init__(self, job: Job) -> None:
        self._on_device = not job.weights_on_host
        self.trained = job.total(lambda unit: unit.trained / unit.ranks)
        self._parameters = job.total(lambda unit: job.stored_bytes(unit) / unit.ranks)
        self.gradients, self.kept, self.keys = 4 * self.trained * job.accumulates, 0.0, 0.0

    def at(self, buffers: float, moment: Held) -> Memory:
        shards = (size * self._on_device for size in (self._parameters, self.gradients, 8 * self.trained))
        return Memory(*shards, buffers + moment.gradients, self.kept + moment.activations, self.keys + moment.keys)  # type: ignore[call-arg]

    def gather_buffer(self, unit: Unit) -> int:
        """Count the bytes of the buffer that a unit is gathered into, and then copied out of."""
        return unit.gathered * (unit.ranks > 1)


def peak_memory(job: Job) -> Memory:
    """Estimate the peak device memory of the most loaded rank during a step.

    Args:
        job: The job and its mesh.

    Returns:
        The bytes of `parameters`, `gradients`, `optimizer`, `fsdp_buffers`, `activations` and `gathered_keys` at the
        peak, and their `total`. Fragmentation and the communication library's buffers are not included.
    """
    weights, tracker = job.weights, _Tracker(job)
    distinct = {
        layer: _Block(
            job.units(layer.weights),
            layer_activations(job, layer),
            layer.has_fp32_router and job.itemsize < 4 and job.stage.trains_model and not job.lora,
            (layer.owns_indexer or layer.is_linear) and job.itemsize < 4,
            4 * job.table(layer).trained / job.devices,
        )
        for layer in weights.distinct_layers
    }
    blocks = [
        _Block(job.units(weights.embedding), Activations()),
        *(distinct[layer] for layer in weights.layers),
        _Block(job.units(weights.head), head_activations(job)),
    ]
    return max([*_forward(job, blocks, tracker), *_backward(job, blocks, tracker)], key=sum)


def _forward(job: Job, blocks: list[_Block], tracker: _Tracker) -> Iterator[Memory]:
    # A tied embedding is in the root's unit, which stays unsharded.
    tied = 0 if job.weights.head else blocks[0].units[0].gathered
    for block in blocks:
        own, *experts = block.units
        # A unit's gather buffer is freed when the next unit is gathered.
        unsharded = own.gathered + (0 if block is blocks[0] else tied)
        yield tracker.at(unsharded + tracker.gather_buffer(own), Held(0))
        for moment in block.activations.forward:
            if experts and moment.in_experts:
                yield tracker.at(unsharded + tracker.gather_buffer(experts[0]) + experts[0].gathered, moment)
            else:
                yield tracker.at(unsharded + (0 if block.gathers_twice else tracker.gather_buffer(own)), moment)
        tracker.kept += block.activations.kept
        tracker.keys += block.activations.kept_keys


def _backward(job: Job, blocks: list[_Block], tracker: _Tracker) -> Iterator[Memory]:
    itemsize, embedding, is_tied, reducing = job.itemsize, blocks[0].units[0], not job.weights.head, 0
    for block, earlier in zip(blocks[::-1], [*blocks[-2::-1], None], strict=True):
        own, *experts = block.units if job.stage.trains_model else block.units[:1]
        if not job.stage.trains_model and (earlier is None or block is blocks[-1]):
            continue  # backward does not reach it
        prefetched = tracker.gather_buffer(earlier.units[0]) if earlier else 0
        if earlier is blocks[0] and (is_tied or not job.stage.trains_model):
            prefetched = 0  # the embedding is unsharded already, or backward does not reach it
        # A tied embedding is gathered for the head's backward. It and its gradient stay unsharded until its own.
        unsharded = own.gathered + (itemsize * (embedding.values + embedding.trained) if is_tied and earlier else 0)
        gathering = sum(map(tracker.gather_buffer, [own, *experts])) + sum(unit.gathered for unit in experts)
        if is_tied and block is blocks[-1]:
            gathering = itemsize * (embedding.values - embedding.trained)  # its gradient does not exist yet
        # The weights are gathered into one buffer and then copied out. gloo uses one more buffer of its own.
        yield tracker.at(reducing + unsharded + max(gathering, prefetched * (2 if job.on_cpu else 1)), Held(0))
        tracker.kept -= block.activations.kept
        tracker.keys -= block.activations.kept_keys

        # The block computes while the one before it is gathered and the one after it is reduced.
        after_experts = 0 if block.reduces_router else 4 * experts[0].trained if experts else reducing
        for moment in block.activations.backward or [Held(0, 0, itemsize * own.trained)]:
            others = reducing + sum(unit.gathered for unit in experts) if moment.in_experts else after_experts
            yield tracker.at(unsharded + prefetched + others, moment)

        # Each unit's gradients are copied into one fp32 buffer. gloo copies that, and its result, once more.
        for unit in [*experts, own]:
            tracker.gradients += 0 if job.accumulates else 4 * unit.trained / unit.ranks
            copies = 4 + 4 / unit.ranks if job.on_cpu and unit.ranks > 1 else unit.itemsize
            held = unsharded - own.gathered * (unit is own)
            yield tracker.at(held + prefetched + (4 + copies) * unit.trained, Held(0))
        # The module that joins the streams is a unit too, whose reduction frees the head's buffer.
        joins = block is blocks[-1] and job.sizes.streams > 1 and itemsize < 4
        reducing = 0 if joins else 4 * own.trained
    # The tables are looked up first, so their gradients come last. One that exists already is added to.
    yield tracker.at(reducing, Held(0, 0, sum(block.table for block in blocks)))
