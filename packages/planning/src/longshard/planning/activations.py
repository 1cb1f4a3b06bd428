"""Estimate what a layer saves for backward, and what it holds at the moments that may be a step's peak."""

import math
from typing import NamedTuple

from longshard.train.modules.head import vocabulary_slice_size

from .attention import attention_of
from .job import Job, LayerInfo
from .mlp import dispatch_of, mlp_bytes
from .residual import collapse_kept, gate_kept, hidden_bytes, mixing_kept, mixing_work, residual_bytes


class Moment(NamedTuple):
    """The bytes that a layer holds at one moment, including what it has saved for backward."""

    activations: float
    keys: float = 0
    gradients: float = 0
    """The gradients of the gathered weights."""
    in_mlp: bool = False


class Activations(NamedTuple):
    """The activations of the embedding, a layer or the head, on one rank."""

    kept: float = 0
    """The bytes that stay from its forward to its backward, without fetched keys."""
    kept_keys: float = 0
    """The bytes of fetched keys that stay as long."""
    selection: float = 0
    """The bytes of top-k indices that stay until the whole backward ends."""
    forward: tuple[Moment, ...] = ()
    """The candidate peaks of forward. They are listed only if the model does not train, as backward needs more."""
    backward: tuple[Moment, ...] = ()
    """The candidate peaks of backward."""


def layer_activations(job: Job, layer: LayerInfo) -> Activations:
    """Estimate the activations of one decoder layer."""
    if not job.stage.trains_model:
        return _in_warm_up(job, layer)
    return _in_chunks(job, layer, chunk) if (chunk := job.chunk(layer)) else _unchunked(job, layer)


def head_activations(job: Job) -> Activations:
    """Estimate the activations of the last norm, the head and the loss."""
    stream, sizes = hidden_bytes(job), job.sizes
    logits = job.tokens * min(vocabulary_slice_size(job.tokens, on_cpu=job.on_cpu), sizes.vocabulary)
    # The last layer's saved tensors never leave the device.
    kept = 2 * stream + collapse_kept(job)
    upcast = 4 * job.tokens * sizes.hidden * (job.head_itemsize > job.itemsize)
    held = kept + upcast + 10 * logits + job.activations_on_host * sum(saved_tensors(job, job.weights.layers[-1]))
    if not job.stage.trains_model:
        return Activations(forward=(Moment(held + stream),))
    gradient = job.head_itemsize * sum(math.prod(weight.shape) for weight in job.weights.head if weight.trains)
    return Activations(kept, backward=(Moment(held + 4 * job.tokens * sizes.hidden + stream, 0, gradient),))


def saved_tensors(job: Job, layer: LayerInfo) -> list[int]:
    """List the bytes of each tensor that a layer in chunks saves. Offloading moves these to the host."""
    attention, chunk = attention_of(job, layer), job.chunk(layer) or job.tokens
    # Forward backpropagates the indexer loss to the indexer's weights, and saves those gradients.
    saved = [job.itemsize * math.prod(w.shape) for w in layer.weights if w.of_indexer and w.trains]
    if not job.stage.trains_model:
        return saved
    saved += [residual_bytes(job), attention.selection, hidden_bytes(job) * job.splits_experts(layer)]
    if attention.spares_second_forward:
        for first in range(0, job.tokens, chunk):
            saved += [min(chunk, job.tokens - first) * size for size in attention.results_per_token()]
    return saved


def _unchunked(job: Job, layer: LayerInfo) -> Activations:
    attention, tokens, stream = attention_of(job, layer), job.tokens, residual_bytes(job)
    keys: float = attention.kept_for_keys
    own, own_keys = _indexer_bytes(job, layer)
    own += 2 * hidden_bytes(job) + _before_attention(job, tokens) + tokens * attention.kept_per_token()
    mlp, work = mlp_bytes(job, layer, tokens), attention.backward_work(tokens)
    gradients, refetches = (
        job.itemsize * _trained_values(job, layer),
        job.refetch_keys and job.cp > 1 and not job.checkpointed,
    )
    if refetches:
        # It keeps only its own rows, and backward fetches a layer ahead.
        own, own_keys, keys = own + (keys + own_keys) * tokens / attention.fetch.held, 0, 2 * keys
    moments = (
        Moment(own + mlp.kept + mlp.backward_work + stream, own_keys + keys, _mlp_gradients(job, layer), in_mlp=True),
        Moment(own + mlp.kept + mixing_work(job, tokens) + stream, own_keys + keys, in_mlp=True),
        Moment(own + work.queries + stream, own_keys + keys + work.keys, gradients),
        Moment(own + stream, own_keys + keys + attention.return_work(), gradients),
    )
    if job.checkpointed:
        return Activations(_checkpoint_bytes(job, layer), 0, attention.selection, backward=moments)
    return Activations(own + mlp.kept, 0 if refetches else own_keys + keys, attention.selection, backward=moments)


def _in_chunks(job: Job, layer: LayerInfo, chunk: int) -> Activations:
    attention = attention_of(job, layer)
    stream, saved, splits = residual_bytes(job), sum(saved_tensors(job, layer)), job.splits_experts(layer)
    held = saved * (2 if job.activations_on_host else 1)  # the previous layer's are fetched ahead
    # It holds the gradients of the output and the input, the normed input, and that one's gradient for the earlier
    # chunks.
    outer = held + 2 * stream + hidden_bytes(job) * (2 - chunk / job.tokens)
    inner = outer + _before_attention(job, chunk) + chunk * attention.kept_per_token()
    # The keys' and the weights' gradients are summed over the chunks in fp32.
    keys, sums = attention.kept_for_keys + 4 * attention.key_values, 4 * _trained_values(job, layer)
    gradients = sums * (chunk < job.tokens) + job.itemsize * _trained_values(job, layer)
    mlp, work = mlp_bytes(job, layer, job.tokens if splits else chunk), attention.backward_work(chunk)
    in_mlp = Moment(inner + mlp.kept + mlp.backward_work, keys, gradients, in_mlp=True)
    mixing = Moment(inner + mlp.kept + mixing_work(job, chunk), keys, sums, in_mlp=True)
    if splits:  # the experts take all tokens at once, before attention's chunks begin
        # What attention's hyper-connection keeps is among the saved tensors.
        in_mlp = Moment(held + stream + mlp.kept + mlp.backward_work, 0, _mlp_gradients(job, layer), in_mlp=True)
        mixing = Moment(held + stream + mlp.kept + mixing_work(job, job.tokens), in_mlp=True)
    moments = (
        in_mlp,
        mixing,
        Moment(inner + work.queries, keys + work.keys, gradients),
        Moment(outer, keys + attention.return_work(), sums),
    )
    return Activations(0 if job.activations_on_host else saved, backward=moments)


def _in_warm_up(job: Job, layer: LayerInfo) -> Activations:
    """Estimate stage dense. Only the indexers train, and their gradients are ready when the layer's forward ends."""
    chunk, kept_keys = job.chunk(layer), 0.0
    if chunk:
        kept: float = 0 if job.activations_on_host else sum(saved_tensors(job, layer))
    elif job.checkpointed:
        kept = _checkpoint_bytes(job, layer)
    else:
        kept, kept_keys = _indexer_bytes(job, layer)
        kept += layer.owns_indexer * job.tokens * job.itemsize * (job.sizes.hidden + job.sizes.query_latent)
    # It holds the embedding's output, the layer's input, the normed input and the residual.
    streams = 2 * residual_bytes(job) + 2 * hidden_bytes(job)
    work = attention_of(job, layer).warm_up_work(chunk or job.tokens)
    at_once = chunk if chunk and not job.splits_experts(layer) else job.tokens
    moments = (
        Moment(streams + work.queries, work.keys),
        Moment(streams + mlp_bytes(job, layer, at_once).forward_work, in_mlp=True),
        Moment(streams + mixing_work(job, at_once)),
    )
    return Activations(kept, kept_keys, forward=moments)


def _indexer_bytes(job: Job, layer: LayerInfo) -> tuple[float, float]:
    """Count the bytes that an unchunked layer's indexer saves for this rank's tokens, and for the fetched keys."""
    if not (job.stage.trains_indexers and layer.owns_indexer):
        return 0, 0
    sizes = job.sizes
    # The head weights come from an fp32 copy of the input, which an indexer without a query latent also rescales.
    own = 2 * job.itemsize * sizes.index_dim + 4 * sizes.hidden * (job.itemsize < 4 or not sizes.query_latent)
    if job.checkpointed:  # a recomputed layer has no loss
        return job.tokens * own, 0
    # The loss keeps its gradients, in fp32.
    keys = attention_of(job, layer).index_keys
    return job.tokens * (own + 4 * sizes.index_heads * (sizes.index_dim + 1)), keys * 4 * sizes.index_dim


def _checkpoint_bytes(job: Job, layer: LayerInfo) -> float:
    """Count the bytes that a checkpointed, unchunked layer saves, without the top-k indices."""
    if not (job.stage.trains_indexers and layer.owns_indexer):
        return residual_bytes(job)
    # So that its loss runs once, it keeps the gradients of the index key, of the head weights, and of the index
    # query's projection. Under LoRA that is an adapter, unless the indexer was added and trains in full.
    sizes = job.sizes
    projection = sizes.index_heads * sizes.index_dim * (sizes.query_latent or sizes.hidden)
    by_token = job.tokens * (job.itemsize * sizes.index_dim + 4 * sizes.index_heads)
    return residual_bytes(job) + by_token + (0 if job.lora and sizes.query_latent else job.itemsize * projection)


def _mlp_gradients(job: Job, layer: LayerInfo) -> float:
    if not job.splits_experts(layer):
        return job.itemsize * _trained_values(job, layer)
    # Chunks are summed in fp32. The last of the three matrices is still in the compute dtype when the others are
    # upcast.
    in_chunks = 4 + job.itemsize / 3 * (job.itemsize < 4) if dispatch_of(job).chunks > 1 else 0
    return (job.itemsize + in_chunks) * job.units(layer.weights)[1].trained


def _trained_values(job: Job, layer: LayerInfo) -> int:
    return job.units(layer.weights)[0].trained


def _before_attention(job: Job, tokens: int) -> int:
    """Count the bytes that are saved before attention, besides the input and the output of its norm."""
    return mixing_kept(job, tokens) + gate_kept(job, tokens)
