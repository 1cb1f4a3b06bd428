"""The bytes around a layer's two branches: the residual streams, their hyper-connections, and the norms' gates."""

from .job import Job


def hidden_bytes(job: Job) -> int:
    """Of a branch's input or output, for all of a rank's tokens."""
    return job.tokens * job.itemsize * job.sizes.hidden


def residual_bytes(job: Job) -> int:
    """Of what passes from layer to layer."""
    return job.sizes.streams * hidden_bytes(job)


def mixing_kept(job: Job, tokens: int) -> int:
    """What a hyper-connection keeps: the streams, and the branch's output in fp32."""
    return 0 if job.sizes.streams == 1 else tokens * job.sizes.hidden * (job.sizes.streams * job.itemsize + 4)


def collapse_kept(job: Job) -> int:
    """Joining the streams after the last layer keeps them, and an fp32 copy."""
    return 0 if job.sizes.streams == 1 else residual_bytes(job) * (1 + (job.itemsize < 4) * 4 // job.itemsize)


def mixing_work(job: Job, tokens: int) -> int:
    """Adding a branch's output to the streams takes three fp32 tensors of their size, in forward and in backward."""
    return 0 if job.sizes.streams == 1 else 12 * tokens * job.sizes.streams * job.sizes.hidden


def gate_kept(job: Job, tokens: int) -> int:
    """A gated norm also keeps the ungated values, and the gate in fp32."""
    return job.sizes.gated_norms * tokens * job.sizes.hidden * (job.itemsize + 4)
