"""Estimate what a layer saves for backward, and what it holds at the moments that may be a step's peak.

The layer's own tensors are measured. This adds those of its kernels, its fetched keys and its routed experts.
"""

import math
from typing import NamedTuple

from longshard.train.internal import vocabulary_slice_size

from .attention import Workspace, attention_of
from .experts import expert_bytes
from .job import Job, LayerInfo
from .measuring import Step


class Held(NamedTuple):
    """The bytes that a layer holds at one moment, including what it has saved for backward."""

    activations: float
    keys: float = 0
    gradients: float = 0
    """The gradients of the gathered weights."""
    in_experts: bool = False


class Activations(NamedTuple):
    """The activations of the embedding, a layer or the head, on one rank."""

    kept: float = 0
    """The bytes that stay from its forward to its backward, without fetched keys."""
    kept_keys: float = 0
    """The bytes of fetched keys that stay as long."""
    forward: tuple[Held, ...] = ()
    """The candidate peaks of forward. They are listed only if the model does not train, as backward needs more."""
    backward: tuple[Held, ...] = ()
    """The candidate peaks of backward."""


def layer_activations(job: Job, layer: LayerInfo) -> Activations:
    """Estimate the activations of one decoder layer."""
    policy, attention = job.policy(layer), attention_of(job, layer)
    kept, kept_keys = sum(saved_tensors(job, layer)), 0.0
    if policy.differentiates and not policy.recomputes:
        kept += job.tokens * attention.saved_per_token() + expert_bytes(job, layer).saved
        kept_keys = attention.kept_for_keys
    if job.stage.trains_indexers and layer.owns_indexer and not policy.loss_in_forward:
        kept_keys += attention.index_keys * 4 * job.sizes.index_dim  # the loss keeps this gradient, in fp32
    if job.refetches:
        kept, kept_keys = kept + kept_keys * job.tokens / attention.fetch.held, 0  # it keeps only its own rows
    kept = 0 if job.activations_on_host else kept
    if layer.table is not None:  # its embeddings are fetched before the first layer
        kept += job.tokens * layer.lookups * (8 + job.itemsize * layer.table.shape[1])
    if job.stage.trains_model:
        return Activations(kept, kept_keys, backward=_peaks(job, layer))
    return Activations(kept, kept_keys, forward=_peaks(job, layer))


def head_activations(job: Job) -> Activations:
    """Estimate the activations of the last norm, the head and the loss."""
    hidden, sizes = _hidden_bytes(job), job.sizes
    logits = job.tokens * min(vocabulary_slice_size(job.tokens, on_cpu=job.on_cpu), sizes.vocabulary)
    # The module that joins several residual streams saves them.
    kept = hidden * (2 + (sizes.streams if sizes.streams > 1 else 0))
    upcast = 4 * job.tokens * sizes.hidden * (job.head_itemsize > job.itemsize)
    held: float = kept + upcast + 10 * logits
    if job.activations_on_host:  # the last layer's saved tensors never leave the device
        held += sum(saved_tensors(job, job.weights.layers[-1]))
    if not job.stage.trains_model:
        return Activations(forward=(Held(held + hidden),))
    gradient = job.head_itemsize * sum(math.prod(weight.shape) for weight in job.weights.head if weight.trains)
    return Activations(kept, backward=(Held(held + 4 * job.tokens * sizes.hidden + hidden, 0, gradient),))


def saved_tensors(job: Job, layer: LayerInfo) -> list[float]:
    """List the bytes of each tensor that a checkpointed layer saves. Offloading moves these to the host."""
    sizes = [each.size * job.tokens / each.tokens if each.tokens else each.size for each in job.measure(layer).saved]
    return sizes + _kept_results(job, layer)


def _kept_results(job: Job, layer: LayerInfo) -> list[float]:
    """List the bytes of the kernel's results that each chunk saves, if it does not compute them again."""
    attention, chunk = attention_of(job, layer), job.chunk(layer)
    if not (chunk and attention.spares_second_forward and job.stage.trains_model):
        return []
    lengths = [min(chunk, job.tokens - first) for first in range(0, job.tokens, chunk)]
    return [length * size for length in lengths for size in attention.results_per_token()]


def _peaks(job: Job, layer: LayerInfo) -> tuple[Held, ...]:
    """Find the fullest moment outside the routed experts, and that inside. FSDP holds other buffers in each."""
    attention, experts, chunk = attention_of(job, layer), expert_bytes(job, layer), job.chunk(layer) or job.tokens
    work = {
        Step.KERNEL: attention.forward_work(chunk),
        Step.LOSS: attention.loss_work(chunk),
        Step.EXPERTS: Workspace(experts.forward_work, 0),
        Step.KERNEL_BACKWARD: attention.backward_work(chunk),
        Step.EXPERTS_BACKWARD: Workspace(experts.backward_work, 0),
        Step.FETCH_BACKWARD: Workspace(0, attention.return_work()),
    }
    throughout, kernel = _throughout(job, layer), attention.kernel_queries(chunk) * attention.saved_per_token()
    candidates: dict[bool, list[Held]] = {}
    for moment, amounts in job.measure(layer).peaks.items():
        if moment.in_backward != job.stage.trains_model:
            continue
        added, keys = work.get(moment.step, Workspace(0, 0))
        added += throughout.queries + kernel * moment.holds_kernel + experts.saved * moment.holds_experts
        in_experts = moment.holds_experts or moment.step is Step.EXPERTS
        # Split experts take all tokens at once. Their backward ends before attention's chunks fetch their keys.
        before_fetch = in_experts and job.chunk(layer) and job.splits_experts(layer)
        # A whole layer has freed the keys by the time that it sends their gradient back.
        are_freed = moment.step is Step.FETCH_BACKWARD and not (job.chunk(layer) or job.refetches)
        if not (before_fetch or are_freed):
            keys += throughout.keys
        gradients = experts.gradients if moment.step is Step.EXPERTS_BACKWARD else 0
        candidates.setdefault(in_experts, []).extend(
            Held(each.activations(job.tokens, chunk) + added, keys, each.fixed + gradients, in_experts)
            for each in amounts
        )
    return tuple(max(each, key=lambda held: sum(held[:3])) for each in candidates.values())


def _throughout(job: Job, layer: LayerInfo) -> Workspace:
    """Count what the measurement leaves out for all of a layer's backward, or for its forward if it has none."""
    if not job.stage.trains_model:
        return Workspace(_hidden_bytes(job), 0)  # the decoder holds the embedding's output
    attention = attention_of(job, layer)
    held, keys = sum(_kept_results(job, layer)), attention.kept_for_keys
    if job.activations_on_host:  # the previous layer's saved tensors come back ahead of time
        held += sum(saved_tensors(job, layer))
    if job.refetches:  # and so do its keys
        keys *= 2
    if job.chunk(layer):  # the keys' gradient is summed over the chunks in fp32
        keys += 4 * attention.key_values
    return Workspace(held, keys)


def _hidden_bytes(job: Job) -> int:
    return job.tokens * job.itemsize * job.sizes.hidden
