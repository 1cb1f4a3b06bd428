"""Identify the frozen weights under an adapter, in a way that depends on neither the mesh nor the precision."""

import zlib

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longshard.collectives import agree
from longshard.storage import row_chunks

from ..lora.adding import trains_under_lora
from ..weights.pieces import pieces_of
from ..weights.values import WeightValues

BUFFERS = "buffers"
_PRIME = 2**31 - 1
_BITS = {"bfloat16": torch.int16, "float32": torch.int32}


def base_fingerprints(model: PreTrainedModel, values: WeightValues) -> dict[str, int]:
    """Hash every value of the base weights. Every rank calls this, and hashes its own rows.

    Args:
        model: A model with an adapter.
        values: Reads its weights.

    Returns:
        Under `bfloat16`, a hash of the values rounded to bf16, which a model in bf16 shares with the same one in fp32.
        Under `float32`, a hash of the exact values, if all are in fp32. Under `BUFFERS`, a hash of the buffers.
    """
    group, pieces = values.group, list(pieces_of(model))
    frozen = [p for p in pieces if isinstance(p.tensor, nn.Parameter) and not trains_under_lora(model, p.name)]
    is_fp32 = all(piece.dtype.itemsize >= 4 for piece in frozen)
    sums: dict[str, Tensor | int] = dict.fromkeys(_BITS if is_fp32 else ["bfloat16"], 0)
    for piece in frozen:
        salt, own = zlib.crc32(piece.key.encode()), piece.replicas[0].get(group.rank(), range(0))
        for rows in row_chunks(own, piece.shape):
            chunk = values.read(piece, rows).reshape(rows.stop - rows.start, -1)
            for precision in sums:
                bits = chunk.to(getattr(torch, precision)).view(_BITS[precision])
                sums[precision] += _weighted_sum(bits, rows.start + salt)
    parts = agree(group, {}, [int(part) % _PRIME for part in sums.values()])
    buffers = [values.read(p, slice(0, p.shape[0])) for p in pieces if not isinstance(p.tensor, nn.Parameter)]
    listed = [(buffer.bfloat16() if buffer.is_floating_point() else buffer).tolist() for buffer in buffers]
    hashes = {precision: sum(of_ranks) % _PRIME for precision, of_ranks in zip(sums, parts, strict=True)}
    return hashes | {BUFFERS: zlib.crc32(repr(listed).encode())}


def _weighted_sum(bits: Tensor, first_row: int) -> Tensor:
    """Sum the integers, weighted by row and column, modulo a prime. The parts of any split by rows add up to this."""
    rows, columns = (torch.arange(size, device=bits.device) for size in bits.shape)
    by_row = (bits * (1 + columns % 8191)).sum(1) % _PRIME
    return (by_row * (1 + (first_row + rows) % 1_000_003) % _PRIME).sum() % _PRIME
