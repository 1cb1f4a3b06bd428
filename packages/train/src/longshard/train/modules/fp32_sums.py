"""Accumulate the weight gradients of layer norms and embeddings in fp32.

A CPU would accumulate them in bf16, which rounds away most of the terms of a long sequence.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


def layer_norm(module: nn.LayerNorm, values: Tensor) -> Tensor:
    """Replace the `forward` of a layer norm with one that computes in at least fp32."""
    dtype = torch.promote_types(values.dtype, torch.float32)
    weight, bias = module.weight.to(dtype), module.bias.to(dtype)
    return functional.layer_norm(values.to(dtype), module.normalized_shape, weight, bias, module.eps).to(values.dtype)


def embedding(module: nn.Embedding, input_ids: Tensor) -> Tensor:
    """Replace the `forward` of an embedding. On a CPU, the gradients of a repeated token id are summed in fp32."""
    if not input_ids.is_cpu or module.weight.itemsize >= 4:
        return nn.Embedding.forward(module, input_ids)
    distinct, inverse = input_ids.unique(return_inverse=True)
    return functional.embedding(inverse, nn.Embedding.forward(module, distinct).float()).to(module.weight.dtype)
