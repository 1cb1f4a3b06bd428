"""The bytes around a layer's two branches: the residual streams, their hyper-connections, and the norms' gates."""

from .job import Job


def hidden_bytes(job: Job) -> int:
    """Count the bytes of the input or the output of attention or the MLP, for all of a rank's tokens."""
    return job.tokens * job.itemsize * job.sizes.hidden


def residual_bytes(job: Job) -> int:
    """Count the bytes of the residual streams that pass from layer to layer."""
    return job.sizes.streams * hidden_bytes(job)


def mixing_kept(job: Job, tokens: int) -> int:
    """Count the bytes that a hyper-connection saves: the streams, and the branch's output."""
    sizes = job.sizes
    return 0 if sizes.streams == 1 else tokens * sizes.hidden * (sizes.streams * job.itemsize + _sum_itemsize(job))


def collapse_kept(job: Job) -> int:
    """Count the bytes that are saved when the streams are joined after the last layer."""
    return 0 if job.sizes.streams == 1 else residual_bytes(job)


def mixing_work(job: Job, tokens: int) -> int:
    """Count the workspace for adding a branch's output to the streams: three tensors of the streams' size."""
    return 0 if job.sizes.streams == 1 else 3 * _sum_itemsize(job) * tokens * job.sizes.streams * job.sizes.hidden


def gate_kept(job: Job, tokens: int) -> int:
    """Count the extra bytes that a gated norm saves: the ungated values, and the gate in fp32."""
    return job.sizes.gated_norms * tokens * job.sizes.hidden * (job.itemsize + 4)


def _sum_itemsize(job: Job) -> int:
    return 4 if job.sizes.fp32_stream_sums else job.itemsize
