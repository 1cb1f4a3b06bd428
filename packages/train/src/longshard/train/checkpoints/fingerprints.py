"""Identify the frozen weights under an adapter, in a way that depends on neither the mesh nor the precision."""

import zlib
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longshard.collectives import agree
from longshard.models.weight_files import row_chunks

from ..parallel.lora import trains_under_lora
from ..parallel.state import parallel_state
from ..weights.pieces import pieces_of

BUFFERS = "buffers"
_PRIME = 2**31 - 1
_BITS = {"bfloat16": torch.int16, "float32": torch.int32}


def base_fingerprints(model: nn.Module) -> dict[str, int]:
    """Hash every value of the base weights. Every rank calls this, and hashes its own rows.

    Returns:
        A hash of the values rounded to `bfloat16`, which a model in bf16 shares with the same one in fp32. If no weight
        is narrower than that, also a hash of the exact `float32` values. Under `BUFFERS`, one of the routers' buffers.
    """
    group, pieces = parallel_state(model).group, list(pieces_of(cast(PreTrainedModel, model)))
    frozen = [p for p in pieces if isinstance(p.tensor, nn.Parameter) and not trains_under_lora(model, p.name)]
    is_wide = all(piece.tensor.dtype.itemsize >= 4 for piece in frozen)
    sums: dict[str, Tensor | int] = dict.fromkeys(_BITS if is_wide else ["bfloat16"], 0)
    for piece in frozen:
        salt, own = zlib.crc32(piece.key.encode()), piece.replicas[0].get(group.rank(), range(0))
        for rows in row_chunks(own, piece.shape):
            values = piece.local(rows).reshape(rows.stop - rows.start, -1)
            for precision in sums:
                bits = values.to(getattr(torch, precision)).view(_BITS[precision])
                sums[precision] += _weighted_sum(bits, rows.start + salt)
    parts = agree(group, {}, [int(part) % _PRIME for part in sums.values()])
    buffers = [piece.tensor for piece in pieces if not isinstance(piece.tensor, nn.Parameter)]
    listed = [(buffer.bfloat16() if buffer.is_floating_point() else buffer).tolist() for buffer in buffers]
    hashes = {precision: sum(of_ranks) % _PRIME for precision, of_ranks in zip(sums, parts, strict=True)}
    return hashes | {BUFFERS: zlib.crc32(repr(listed).encode())}


def _weighted_sum(bits: Tensor, first_row: int) -> Tensor:
    """Each integer times a factor for its row and its column, modulo a prime, so that any split sums to the same."""
    rows, columns = (torch.arange(size, device=bits.device) for size in bits.shape)
    by_row = (bits * (1 + columns % 8191)).sum(1) % _PRIME
    return (by_row * (1 + (first_row + rows) % 1_000_003) % _PRIME).sum() % _PRIME
