"""Meshes over the ranks of a test."""

import torch.distributed as dist

from longshard.dtensor import init_mesh


def cp_mesh():
    return init_mesh(cp=dist.get_world_size())["cp"]
