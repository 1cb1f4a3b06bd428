"""Apply rotary position embeddings (RoPE).

Each function takes `[batch, tokens, heads, width]`, and rotates as many channels as it is given angles.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from longshard.dtensor import to_device

Angles = tuple[Tensor, Tensor]
"""The cosines and sines of transformers' rotary embedding: `[batch, tokens, rope width]`, each angle twice."""


class TokenAngles(tuple[Tensor, Tensor]):
    """The `Angles` of one token in each row of a batch. `rotate_halves` applies them as one product with `matrix`."""

    @cached_property
    def matrix(self) -> Tensor:
        """The rotation, `[batch, 1, rope width, rope width]`."""
        cos, sin = self
        identity = torch.eye(cos.shape[-1], dtype=cos.dtype, device=cos.device)
        return rotate_halves(identity.expand(len(cos), 1, -1, -1), (cos, sin))


def rope_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """List a config's `rope_parameters`: one set, or one for each kind of layer."""
    rope = dict(getattr(config, "rope_parameters", None) or {})
    return [each for each in (rope, *rope.values()) if isinstance(each, dict) and "rope_type" in each]


def rotated_channels(config: PreTrainedConfig) -> int:
    """Return how many of a head's channels RoPE rotates, in a type that follows `partial_rotary_factor`."""
    return int(config.head_dim * dict(config.rope_parameters or {}).get("partial_rotary_factor", 1))


def keep_frequencies_exact(rotary: nn.Module, config: PreTrainedConfig) -> None:
    """Make a rotary embedding recompute its frequencies when they have been rounded or were never set.

    `model.to(bfloat16)` rounds them, which ruins long positions, and no checkpoint holds them for a meta model.
    """

    def restore(device: torch.device) -> None:
        with torch.device("cpu"):
            for name, buffer in type(rotary)(config).named_buffers():
                setattr(rotary, name, to_device(buffer, device))

    # They are restored now and again at the first call, because `to_empty` in between leaves them uninitialized.
    if unset := any(buffer.is_meta for buffer in rotary.buffers()):
        restore(torch.device("cpu"))

    def check(_module: nn.Module, args: tuple[Tensor, ...]) -> None:
        nonlocal unset
        if unset or any(buffer.dtype.itemsize < 4 for buffer in rotary.buffers()):
            restore(args[0].device)
            unset = False

    rotary.register_forward_pre_hook(check)


def rotate_halves(tensor: Tensor, angles: Angles) -> Tensor:
    """Rotate channel `i` of the first half with channel `i` of the second.

    Args:
        tensor: The heads, `[B, S, heads, width]`.
        angles: The cosines and the sines, `[B, S, R]` each. The first `R` channels are rotated.

    Returns:
        The rotated heads, in the shape and the dtype of `tensor`.
    """
    if isinstance(angles, TokenAngles) and (tensor.shape[-1], tensor.dtype) == (angles[0].shape[-1], angles[0].dtype):
        return tensor @ angles.matrix
    half = angles[0].shape[-1] // 2
    x, y, rest = tensor.split([half, half, tensor.shape[-1] - 2 * half], -1)
    return _rotate(x, y, rest, angles)


def rotate_pairs(tensor: Tensor, angles: Angles) -> Tensor:
    """Rotate neighbouring channels together. They come out as two halves, which changes no dot product.

    Args:
        tensor: The heads, `[B, S, heads, width]`.
        angles: The cosines and the sines, `[B, S, R]` each. The first `R` channels are rotated.

    Returns:
        The rotated heads, in the shape and the dtype of `tensor`.
    """
    width = angles[0].shape[-1]
    pairs, rest = tensor.split([width, tensor.shape[-1] - width], -1)
    x, y = pairs.unflatten(-1, (-1, 2)).unbind(-1)
    return _rotate(x, y, rest, angles)


def unrotated(tensor: Tensor, _angles: object) -> Tensor:
    """Stand for a rotation in a type without RoPE."""
    return tensor


def rotate_last_pairs(tensor: Tensor, angles: Angles) -> Tensor:
    """Rotate neighbouring pairs of the last channels, in at least fp32. The angles and the result are interleaved."""
    width, dtype = angles[0].shape[-1], torch.promote_types(tensor.dtype, torch.float32)
    cos, sin = (values[:, :, None, ::2].to(dtype) for values in angles)
    rest, pairs = tensor.split([tensor.shape[-1] - width, width], -1)
    x, y = pairs.to(dtype).unflatten(-1, (-1, 2)).unbind(-1)
    pairs = torch.stack([torch.addcmul(x * cos, y, -sin), torch.addcmul(y * cos, x, sin)], -1).flatten(-2)
    return torch.cat([rest, pairs.to(tensor.dtype)], -1)


def _rotate(x: Tensor, y: Tensor, rest: Tensor, angles: Angles) -> Tensor:
    cos, sin = (values[:, :, None, : x.shape[-1]] for values in angles)
    return torch.cat([torch.addcmul(x * cos, y, -sin), torch.addcmul(y * cos, x, sin), rest], -1).to(x.dtype)
