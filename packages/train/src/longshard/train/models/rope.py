"""The two rotary layouts, for `[batch, tokens, heads, width]`. Both turn the leading values and keep the rest."""

import torch
from torch import Tensor

Angles = tuple[Tensor, Tensor]
"""The cosines and sines of transformers' rotary embedding: `[batch, tokens, rope width]`, each angle twice."""


def rotate_halves(tensor: Tensor, angles: Angles) -> Tensor:
    """Value `i` of the first half turns with value `i` of the second."""
    width = angles[0].shape[-1]
    return _rotate(tensor[..., : width // 2], tensor[..., width // 2 : width], tensor[..., width:], angles)


def rotate_pairs(tensor: Tensor, angles: Angles) -> Tensor:
    """Neighbours turn together. They come out as halves, which no product of a query and a key can tell."""
    width = angles[0].shape[-1]
    return _rotate(tensor[..., 0:width:2], tensor[..., 1:width:2], tensor[..., width:], angles)


def _rotate(x: Tensor, y: Tensor, rest: Tensor, angles: Angles) -> Tensor:
    cos, sin = (values[:, :, None, : x.shape[-1]] for values in angles)
    return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], -1).to(x.dtype)
