"""Work for the command's launcher, in which rank 1 goes wrong."""

import os
import time
from datetime import timedelta

import torch.distributed as dist


def _rendezvous(options, launcher):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", launcher.init_method, timedelta(seconds=120), size, rank)
    group = dist.new_group(timeout=timedelta(seconds=options.timeout))
    dist.barrier()
    return rank, group


def raises(options, _inputs, launcher):
    """Rank 0's connection breaks, and rank 2 is busy with something that takes long."""
    rank, group = _rendezvous(options, launcher)
    if rank == 1:
        raise ZeroDivisionError("planted")
    if rank == 2:
        time.sleep(600)
    dist.barrier(group)


def stalls(options, _inputs, launcher):
    rank, group = _rendezvous(options, launcher)
    if rank == 1:
        time.sleep(600)
    dist.barrier(group)
