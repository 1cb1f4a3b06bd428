"""The bytes of one layer's attention, for a number of queries."""

from typing import NamedTuple

from longshard.kernels.backend import DENSE_WEIGHTS, SCORES, SPARSE_SCRATCH
from longshard.kernels.latent.absorbed import queries_a_piece
from longshard.kernels.latent.expanded import heads_a_piece, values_a_piece
from longshard.kernels.short_documents import MOST_QUERIES

from .job import Job


class Work(NamedTuple):
    """Bytes that are needed only while attention runs."""

    queries: float
    keys: float


def kept_a_token(job: Job) -> int:
    """What backward needs of a query, between attention's normed input and its output projection."""
    sizes, itemsize = job.sizes, job.itemsize
    # A norm keeps its input, and the next projection its output. With grouped queries RoPE follows, which keeps none.
    norms = sum(sizes.norms) * (2 if sizes.latent else 1)
    kept = itemsize * (sizes.query + sizes.output + norms) + 8 * sizes.heads
    if not job.selects and itemsize < 4:
        kept += itemsize * sizes.output  # dense attention keeps what rounding took from its output
    if job.selects and not job.on_cpu:
        kept += itemsize * sizes.heads * sizes.latent  # a GPU keeps the absorbed output
    return kept


def backward_work(job: Job, queries: int) -> Work:
    """What the kernels need beside the kept tensors and the fetched keys."""
    sizes, itemsize, keys = job.sizes, job.itemsize, job.fetch.held * job.sizes.keys
    # Sparse kernels do not read the output, so its gradient takes its place.
    gradients = queries * itemsize * (sizes.query + sizes.output * (not job.selects))
    if not sizes.latent:
        # The keys in one table, and its gradient as the kernel sums it.
        return Work(gradients + _grouped_scratch(job, queries), keys * (itemsize + 4))
    if job.selects:
        # The absorbed query, its gradient and the output's, for a piece; and the last piece's gradient.
        width = sizes.heads * sizes.latent
        piece = min(queries, queries_a_piece(width, job.fetch.held, on_cpu=job.on_cpu))
        pieces = itemsize * width * piece * (3 + (piece < queries) + job.on_cpu)
        return Work(gradients + pieces + _sparse_scratch(job, piece), keys * (itemsize * (1 + (piece < queries)) + 8))
    # The expanded form takes a block of keys at a time. Over several, it sums the query's gradient in fp32.
    table, in_blocks = _expanded_table(job, queries)
    sums = queries * sizes.query * (4 - itemsize + itemsize * job.on_cpu) * in_blocks
    return Work(gradients + sums + 2 * table + _dense_scratch(job, queries), keys * (itemsize + 4))


def warm_up_work(job: Job, queries: int) -> Work:
    """The same for the dense indexer loss, which computes its gradients in forward. No other tensor is kept."""
    sizes, itemsize, index = job.sizes, job.itemsize, job.sizes.index_heads * job.sizes.index_dim
    own = queries * (itemsize * (sizes.query + sizes.output + index) + 8 * index)
    scratch = 0 if job.on_cpu else 4 * min(SCORES, 2 * queries * job.fetch.held)
    table = _expanded_table(job, queries)[0] if sizes.latent else 0
    return Work(own + scratch + table, job.fetch.held * (itemsize * sizes.keys + (itemsize + 12) * sizes.index_dim))


def return_work(job: Job) -> int:
    """The keys' gradient on its way back: as autograd hands it over, packed, and as it arrives and is unpacked."""
    return job.itemsize * job.sizes.keys * 2 * (job.fetch.held + round(job.fetch.backward))


def _expanded_table(job: Job, queries: int) -> tuple[int, bool]:
    """The bytes of one piece of expanded keys, and whether it is only a block of the keys."""
    sizes, keys = job.sizes, job.fetch.held
    width = (sizes.query + sizes.output) // sizes.heads
    whole = keys * width * heads_a_piece(sizes.heads, queries, keys, width, on_cpu=job.on_cpu)
    most = values_a_piece(job.on_cpu)
    return job.itemsize * min(whole, most), whole > most


def _grouped_scratch(job: Job, queries: int) -> int:
    if job.on_cpu:
        return 0
    # The dense kernels, which short documents take in every stage, sum the query's gradient in fp32.
    sizes, dense = job.sizes, _dense_scratch(job, queries)
    if not job.selects:
        return dense + queries * 4 * sizes.query
    # Under a mask they also compute the output and its residual again.
    masked = min(queries, MOST_QUERIES) * (4 * sizes.query + 2 * job.itemsize * sizes.output)
    return max(dense + masked, _sparse_scratch(job, queries))


def _dense_scratch(job: Job, queries: int) -> int:
    """A GPU holds the logits' gradients for a chunk of the queries."""
    return 0 if job.on_cpu else job.itemsize * min(DENSE_WEIGHTS, queries * job.longest_document * job.sizes.heads)


def _sparse_scratch(job: Job, queries: int) -> int:
    """On a GPU, each selected key has a probability and a logit's gradient a head, and a row of the keys' gradient."""
    values = queries * job.sizes.topk * (2 * job.sizes.heads + job.sizes.keys)
    return 0 if job.on_cpu else job.itemsize * min(SPARSE_SCRATCH, values)
