"""Turn numbered sequences into this rank's micro-batches."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from longshard.data import SequenceStream
from longshard.train import shard_microbatches
from longshard.train.internal import MicroBatch


def micro_batches(sequences: SequenceStream, numbers: range, batch_size: int, mesh: DeviceMesh) -> list[MicroBatch]:
    """Split a step's sequences into micro-batches of `batch_size`, whose sequences the data ranks take in turn."""
    cp = mesh["cp"].size()
    data_rank, data_ranks = dist.get_rank() // cp, mesh.size() // cp
    shares = (
        numbers[start : start + batch_size][data_rank::data_ranks] for start in range(0, len(numbers), batch_size)
    )
    return shard_microbatches([sequences.batch(share) for share in shares], mesh)
