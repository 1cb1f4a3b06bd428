"""Small networks to shard."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 5), nn.LayerNorm(5))


def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


class Branches(nn.ModuleList):
    def forward(self, branch):
        return self[branch](torch.full((3,), branch + 1.0)).square().sum()
