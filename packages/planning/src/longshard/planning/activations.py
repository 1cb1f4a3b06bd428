"""The bytes that a layer keeps for backward, and those that it needs only while it runs."""

from typing import NamedTuple

from longshard.kernels.backend import DENSE_WEIGHTS, SPARSE_SCRATCH
from longshard.kernels.latent.absorbed import queries_a_piece
from longshard.kernels.short_documents import MOST_QUERIES
from longshard.train.parallel.head import vocabulary_slice_size

from .job import Job


class LayerBytes(NamedTuple):
    """One layer's activations on one rank, in bytes."""

    attention: int
    """What attention keeps, for this rank's tokens."""
    mlp: int
    keys: int
    """The gathered keys that are kept, for the whole sequence."""
    boundary: int
    """What is left of these three if the layer is checkpointed."""
    attention_work: int
    """Scratch space during backward, as are the next two."""
    key_work: int
    mlp_work: int


def layer_bytes(job: Job, moe: bool, owns_indexer: bool) -> LayerBytes:
    """Estimate one layer's activations."""
    sizes, itemsize, tokens = job.sizes, job.itemsize, job.tokens
    indices = 4 * sizes.topk * (job.selects and owns_indexer)
    attention = _norm(job, sizes.hidden) + itemsize * (sizes.query + sizes.output) + 8 * sizes.heads + indices
    attention += sum(_norm(job, width) for width in sizes.norms)
    if not sizes.latent:
        attention -= itemsize * sum(sizes.norms)  # these norms feed RoPE, which keeps no input
    if not job.selects and itemsize < 4:
        attention += itemsize * sizes.output  # dense attention keeps what rounding took from its output
    if job.selects and not job.on_cpu:
        attention += itemsize * sizes.heads * sizes.latent  # a GPU keeps the absorbed output
    mlp, mlp_work = _mlp(job, moe)
    keys = itemsize * sizes.keys

    learns = job.stage.trains_indexers and owns_indexer
    if not job.stage.trains_model:
        attention, mlp_work, mlp, keys = itemsize * (sizes.hidden + sizes.query_latent) * learns, mlp, 0, 0
    if learns:
        # An indexer without a query latent keeps its rescaled input too.
        attention += 2 * itemsize * sizes.index_dim + (0 if sizes.query_latent else 4 * sizes.hidden)
    if learns and not (job.checkpointed and job.stage.trains_model):
        # An indexer loss keeps its gradients, in fp32. A recomputed layer has no loss.
        attention += 4 * sizes.index_heads * (sizes.index_dim + 1)
        keys += 4 * sizes.index_dim

    # The keys in one table, and its gradient: as the kernel sums it, as the pieces add up, and on its way out.
    key_work = job.length * sizes.keys * (2 * itemsize + (12 if job.on_cpu else 8))
    if job.refetch_keys and job.cp > 1 and not job.checkpointed:
        attention, key_work, keys = attention + keys, key_work + 2 * job.length * itemsize * sizes.keys, 0
    boundary = itemsize * sizes.hidden + indices
    index_query = sizes.index_heads * sizes.index_dim
    # So that its loss runs once, a checkpointed layer keeps the gradients of the index key, of the head weights, and
    # of the index query's projection. Under LoRA that is an adapter, unless the indexer was added and trains whole.
    boundary += learns * (itemsize * sizes.index_dim + 4 * sizes.index_heads)
    projection = 0 if job.lora and sizes.query_latent else itemsize * index_query * (sizes.query_latent or sizes.hidden)
    kept = (tokens * attention, tokens * mlp, job.length * keys, tokens * boundary + learns * projection)
    return LayerBytes(*kept, _attention_work(job), key_work, tokens * mlp_work)


def head_bytes(job: Job) -> tuple[int, int]:
    """Return the bytes that the last norm and the loss keep, and their scratch space."""
    hidden = job.sizes.hidden
    logits = job.tokens * min(vocabulary_slice_size(job.tokens, on_cpu=job.on_cpu), job.sizes.vocabulary)
    return job.tokens * _norm(job, hidden), 12 * logits + job.tokens * hidden * (4 + 2 * job.itemsize)


def _attention_work(job: Job) -> int:
    sizes, tokens = job.sizes, job.tokens
    # The query's gradient exists both in its parts and joined.
    work = tokens * job.itemsize * (2 * sizes.query + sizes.output + 2 * sizes.hidden)
    if absorbed := sizes.heads * sizes.latent:
        # The absorbed form holds the query, the output and their gradients for some queries at a time.
        work += 5 * job.itemsize * absorbed * min(tokens, queries_a_piece(absorbed, job.length, on_cpu=job.on_cpu))
        if not job.selects:
            work += tokens * 4 * sizes.query  # the expanded form sums over its blocks in fp32
    if job.on_cpu:
        return work
    # The dense kernels, which short documents take in every stage, hold the logits' gradients for a chunk.
    dense = job.itemsize * min(DENSE_WEIGHTS, tokens * job.length * sizes.heads)
    if not sizes.latent:
        # They sum the query's gradient in fp32. Under a mask they also compute the output and its residual again.
        masked = min(tokens, MOST_QUERIES) * (4 * sizes.query + 2 * job.itemsize * sizes.output)
        dense += masked if job.selects else tokens * 4 * sizes.query
    if job.selects:
        # Each selected key has a probability and a logit's gradient for every head, and a row of the keys' gradient.
        return work + max(
            dense, job.itemsize * min(SPARSE_SCRATCH, tokens * sizes.topk * (2 * sizes.heads + sizes.keys))
        )
    return work + dense


def _norm(job: Job, width: int) -> int:
    """RMSNorm keeps its input, and the next projection its output."""
    return 2 * width * job.itemsize


def _mlp(job: Job, moe: bool) -> tuple[int, int]:
    """Return the bytes that an MLP keeps for a token, and its scratch space."""
    sizes, itemsize = job.sizes, job.itemsize
    # The gate before and after its activation, the other branch, and for a weight that trains, their product.
    gated = itemsize * (3 if job.lora else 4)
    if not moe:
        return _norm(job, sizes.hidden) + gated * sizes.mlp, itemsize * 2 * (sizes.mlp + sizes.hidden)
    router = 8 * sizes.experts + (4 * sizes.hidden if itemsize < 4 else 0)
    rows = sizes.experts_per_token * sizes.hidden * itemsize
    inner = sizes.expert_width * sizes.experts_per_token + sizes.shared_width
    kept = _norm(job, sizes.hidden) + router + gated * inner + rows * (1 if job.lora else 2)
    return kept, rows * (5 if job.ep > 1 else 3)
