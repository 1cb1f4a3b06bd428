"""The bytes around a layer's two branches: the residual streams, their hyper-connections, and the norms' gates."""

from .job import Job


def hidden_bytes(job: Job) -> int:
    """Of a branch's input or output, for all of a rank's tokens."""
    return job.tokens * job.itemsize * job.sizes.hidden


def residual_bytes(job: Job) -> int:
    """Of what passes from layer to layer."""
    return job.sizes.streams * hidden_bytes(job)


def mixing_kept(job: Job, tokens: int) -> int:
    """What a hyper-connection keeps: the streams, and the branch's output."""
    sizes = job.sizes
    return 0 if sizes.streams == 1 else tokens * sizes.hidden * (sizes.streams * job.itemsize + _sum_itemsize(job))


def collapse_kept(job: Job) -> int:
    """Joining the streams after the last layer keeps them."""
    return 0 if job.sizes.streams == 1 else residual_bytes(job)


def mixing_work(job: Job, tokens: int) -> int:
    """Adding a branch's output to the streams takes three tensors of their size, in forward and in backward."""
    return 0 if job.sizes.streams == 1 else 3 * _sum_itemsize(job) * tokens * job.sizes.streams * job.sizes.hidden


def gate_kept(job: Job, tokens: int) -> int:
    """A gated norm also keeps the ungated values, and the gate in fp32."""
    return job.sizes.gated_norms * tokens * job.sizes.hidden * (job.itemsize + 4)


def _sum_itemsize(job: Job) -> int:
    return 4 if job.sizes.fp32_stream_sums else job.itemsize
