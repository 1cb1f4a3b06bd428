"""Hand-written grouped-query attention on packed documents, made context-parallel.

Run it with `torchrun --nproc-per-node 2 docs/examples/dense_attention.py`.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

from longshard.context_parallel import AsyncContextParallel
from longshard.dtensor import SequenceLayout, init_mesh, mesh_device
from longshard.fully_shard import fully_shard

HIDDEN, DOCUMENTS = 32, [50, 9, 37]


class Attention(nn.Module):
    def forward(self, query, key, value, layout):
        # The style reads `layout`, and keeps this call causal within each document.
        heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (
            nn.Sequential(nn.Linear(HIDDEN, 8 * n), nn.Unflatten(2, (n, 8))) for n in (8, 4, 4)
        )
        self.attention, self.out = Attention(), nn.Linear(64, HIDDEN, bias=False)

    def forward(self, hidden, layout):
        return self.out(self.attention(self.query(hidden), self.key(hidden), self.value(hidden), layout).flatten(2))


mesh = init_mesh(cp=int(os.environ.get("WORLD_SIZE", "1")))["cp"]
torch.manual_seed(0)
layer = Layer()

AsyncContextParallel().apply(layer.attention, mesh, q_proj=layer.query, k_proj=layer.key, v_proj=layer.value)
# Each rank computes its tokens' part of every parameter's gradient, so the parts are summed, not averaged.
fully_shard(layer, mesh=mesh, gradient_reduction="sum")

optimizer, layout = (
    torch.optim.SGD(layer.parameters(), lr=0.1),
    SequenceLayout.balanced(sum(DOCUMENTS), mesh, DOCUMENTS),
)
hidden = layout.shard(torch.randn(1, layout.length, HIDDEN), 1).to(mesh_device(mesh))
for step in range(5):
    error = (layer(hidden, layout) - hidden).square().sum() / layout.length
    error.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(error.detach())
    if dist.get_rank() == 0:
        print(f"step {step}: error {error.item():.5f}")
dist.destroy_process_group()
