"""A rank's memory at the fullest moment of a step, found by walking through backward."""

from collections.abc import Iterator
from typing import NamedTuple

from .activations import head_bytes, layer_bytes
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
        return sum(self)


class _Block(NamedTuple):
    """The embedding, a layer or the head."""

    units: list[Unit]
    kept: int = 0
    kept_keys: int = 0
    moments: tuple[tuple[int, int], ...] = ((0, 0),)
    """Its activations and its keys, at the moments of its backward that may be the fullest."""


def peak_memory(job: Job) -> Memory:
    """Estimate the memory of the fullest rank at its fullest moment."""
    return max(_moments(job), key=sum)


def _moments(job: Job) -> Iterator[Memory]:
    blocks, itemsize = list(_blocks(job)), job.itemsize
    units = [unit for block in blocks for unit in block.units]
    trained = sum(unit.trained / unit.ranks for unit in units)
    frozen = sum((unit.values - unit.trained) / unit.ranks for unit in units)
    parameters, optimizer = 4 * trained + (itemsize if job.lora else 4) * frozen, 8 * trained
    yield Memory(parameters, 4 * trained, optimizer, 0, 0, 0)

    kept, keys = sum(block.kept for block in blocks), sum(block.kept_keys for block in blocks)
    gradients, reducing = 4 * trained * job.accumulates, 0
    embedding, is_tied = units[0], not job.weights.head
    for block, earlier in zip(blocks[::-1], [*blocks[-2::-1], None], strict=True):
        kept, keys = kept - block.kept, keys - block.kept_keys
        whole = arriving = itemsize * sum(unit.values for unit in block.units)
        ahead = itemsize * earlier.units[0].values if earlier else 0
        largest = max(block.units, key=lambda unit: unit.trained)

        # A tied embedding arrives for the head's backward, and stays whole, with its gradient, until its own.
        tied = itemsize * (embedding.values + embedding.trained) if is_tied and earlier else 0
        if is_tied and block is blocks[-1]:
            arriving = itemsize * (embedding.values - embedding.trained)  # its gradient does not exist yet
        if earlier is blocks[0] and (is_tied or not job.stage.trains_model):
            ahead = 0  # the embedding is whole already, or backward does not reach it

        def at(buffers: float, activations: int, own_keys: int) -> Memory:
            return Memory(parameters, gradients, optimizer, tied + buffers, kept + activations, keys + own_keys)  # noqa: B023

        # The block's weights arrive in one buffer and are copied out. gloo gathers into one more of its own.
        yield at(reducing + whole + max(arriving, ahead * (2 if job.on_cpu else 1)), block.kept, block.kept_keys)
        # It computes, while the block before it arrives and the one after it is reduced.
        for activations, own_keys in block.moments:
            yield at(reducing + whole + ahead + itemsize * largest.trained, activations, own_keys)
        # Its gradients are copied into one fp32 buffer. gloo copies that, and its result, once more.
        reducing = 4 * largest.trained
        if not job.accumulates:
            gradients += 4 * sum(unit.trained / unit.ranks for unit in block.units)
        copies = 4 + 4 / largest.ranks if job.on_cpu and largest.ranks > 1 else itemsize
        yield at(ahead + reducing + copies * largest.trained, 0, 0)
        reducing = 4 * block.units[0].trained


def _blocks(job: Job) -> Iterator[_Block]:
    weights = job.weights
    yield _Block(job.units(weights.embedding))
    for layer, owns_indexer in zip(weights.layers, weights.owns_indexer, strict=True):
        size = layer_bytes(job, any(weight.routed for weight in layer), owns_indexer)
        moments = (
            (size.attention + size.mlp + size.mlp_work, size.keys),
            (size.attention + size.attention_work, size.keys + size.key_work),
        )
        kept = (size.boundary, 0) if job.checkpointed else (size.attention + size.mlp, size.keys)
        yield _Block(job.units(layer), *kept, moments)
    kept_by_head, work = head_bytes(job)
    yield _Block(job.units(weights.head), kept_by_head, 0, ((kept_by_head + work, 0),))
