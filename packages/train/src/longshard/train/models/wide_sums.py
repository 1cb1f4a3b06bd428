"""Two stock modules whose weight gradients a CPU sums over the tokens in bf16, where long sequences drown them."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def layer_norm(module: nn.LayerNorm, values: Tensor) -> Tensor:
    wide = torch.promote_types(values.dtype, torch.float32)
    weight, bias = module.weight.to(wide), module.bias.to(wide)
    return functional.layer_norm(values.to(wide), module.normalized_shape, weight, bias, module.eps).to(values.dtype)


def embedding(module: nn.Embedding, input_ids: Tensor) -> Tensor:
    if not input_ids.is_cpu or module.weight.itemsize >= 4:
        return nn.Embedding.forward(module, input_ids)
    distinct, places = input_ids.unique(return_inverse=True)
    return functional.embedding(places, nn.Embedding.forward(module, distinct).float()).to(module.weight.dtype)
