"""Block-scaled FP8 and FP4 weights: find the scale factors of each, and dequantize it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longshard.dtensor import UserError

QUANTIZATION_KEYS = ("quantization_config", "expert_dtype")
"""The keys of a `config.json` that describe quantized weights."""

Shape = tuple[int, ...]

FP4, FP4_BLOCK = "I8", (1, 32)
"""safetensors holds FP4 as bytes. Its blocks are the same in every model."""
E4M3 = "F8_E4M3"
_FP8 = (E4M3, "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ")
_FACTORS = ("F32", "BF16", "F16", "F8_E8M0", "U8")
_QUANTIZED_PREFIXES = ("F4", "F6", "F8", "I8", "U8")
_E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


class Scaling(NamedTuple):
    """How one weight is quantized."""

    factors: str
    """The key of the matrix that holds a scale factor for each block."""
    shape: Shape
    """The shape of the dequantized matrix, or of each expert's. FP4 stores two values in a byte."""
    block: Shape
    """The rows and columns that share a scale factor."""
    dtype: str
    """The weight's stored dtype, as safetensors names it."""
    factor_dtype: str

    @property
    def has_exponents(self) -> bool:
        """Whether the factors are in E8M0, which holds only powers of two. Some writers call that dtype U8."""
        return self.factor_dtype in ("F8_E8M0", "U8")

    def for_each_row(self, factors: Tensor, rows: slice) -> Tensor:
        """Repeat the factors of `factor_rows(rows)`, so that each of these rows has its own."""
        numbers = torch.arange(rows.start, rows.stop) // self.block[0] - self.factor_rows(rows).start
        return factors.view(torch.uint8)[numbers].view(factors.dtype)

    def factor_rows(self, rows: slice) -> slice:
        """Return the rows of scale factors that these rows of the weight need."""
        return slice(rows.start // self.block[0], -(-rows.stop // self.block[0]))

    def dequantize(self, stored: Tensor, factors: Tensor, rows: slice) -> Tensor:
        """Dequantize the weight's stored `rows` to fp32. `factors` holds the scale factors' `factor_rows(rows)`."""
        values = _unpack_fp4(stored) if stored.dtype == torch.int8 else stored.float()
        factors = self.for_each_row(factor_values(factors), rows)
        full_blocks, rest = divmod(self.shape[1], self.block[1])
        values[:, : self.shape[1] - rest].unflatten(1, (full_blocks, self.block[1])).mul_(
            factors[:, :full_blocks, None]
        )
        if rest:
            values[:, -rest:].mul_(factors[:, -1:])
        return values


def factor_values(factors: Tensor) -> Tensor:
    """Convert scale factors from their stored dtype to fp32."""
    return (factors.view(torch.float8_e8m0fnu) if factors.dtype == torch.uint8 else factors).float()


def quantization_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `QUANTIZATION_KEYS` of a folder's config. A multimodal model may state them for its text model."""
    stated = {**(config.get("text_config") or {}), **config}
    return {key: stated[key] for key in QUANTIZATION_KEYS if key in stated}


def fp8_block(config: Mapping[str, Any], folder: Path) -> list[int]:
    """Return the rows and columns that share a factor according to a folder's config, or refuse its quantization."""
    quantization = quantization_settings(config).get("quantization_config") or {}
    if (method := quantization.get("quant_method", "fp8")) != "fp8":
        raise UserError(f"{folder} is quantized with {method}. Only DeepSeek's blocks of FP8 and FP4 are read.")
    block = quantization.get("weight_block_size") or [128, 128]
    if not isinstance(block, list) or len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise UserError(f"In {folder}, weight_block_size must be two positive integers, not {block!r}.")
    return block


def find_scalings(tensors: Mapping[str, tuple[Shape, str]], configured_block: Sequence[int]) -> dict[str, Scaling]:
    """Pair each quantized weight with its factors.

    Args:
        tensors: Every stored tensor's shape, and its dtype as safetensors names it.
        configured_block: The result of `fp8_block`.

    Returns:
        The scalings, by their weights' keys.

    Raises:
        UserError: If factors are missing or do not fit, or a tensor is quantized in another way.
    """
    scalings = dict[str, Scaling]()
    for dtypes, block in ((_FP8, tuple(configured_block)), ((FP4,), FP4_BLOCK)):
        found = {key: _scaling(key, tensors, block) for key, (_, dtype) in tensors.items() if dtype in dtypes}
        scalings |= _with_fitting_block(found, {key: tensors[each.factors][0][-2:] for key, each in found.items()})
    factors = {scaling.factors for scaling in scalings.values()}
    for key, (_, dtype) in tensors.items():
        if dtype.startswith(_QUANTIZED_PREFIXES) and key not in scalings and key not in factors:
            raise UserError(
                f"{key} is stored as {dtype}, and is neither a block-scaled FP8 or FP4 weight nor the factors of one."
            )
    return scalings


def _scaling(key: str, tensors: Mapping[str, tuple[Shape, str]], block: Shape) -> Scaling:
    shape, dtype = tensors[key]
    names = (f"{key}_scale_inv", f"{key.removesuffix('.weight')}.scale")
    found = [name for name in names if name in tensors]
    if len(shape) not in (2, 3):
        raise UserError(f"{key} is stored as {dtype} in the shape {list(shape)}. Only matrices may be quantized.")
    if len(found) != 1:
        raise UserError(
            f"The {dtype} weight {key} needs {names[0]} or {names[1]}, and has {'both' if found else 'neither'}."
        )
    if tensors[found[0]][1] not in _FACTORS:
        raise UserError(f"The factors {found[0]} are stored as {tensors[found[0]][1]}, not as floats or E8M0.")
    factor_shape, factor_dtype = tensors[found[0]]
    if factor_shape[:-2] != shape[:-2]:
        raise UserError(f"{found[0]} has the shape {list(factor_shape)}, which does not suit {key}'s {list(shape)}.")
    return Scaling(found[0], (shape[-2], shape[-1] * (2 if dtype == FP4 else 1)), block, dtype, factor_dtype)


def _with_fitting_block(scalings: dict[str, Scaling], factor_shapes: Mapping[str, Shape]) -> dict[str, Scaling]:
    """Infer the block size from the factors' shapes, as transformers does, if the config's does not fit them.

    One block size must fit all the weights. Otherwise some of them are damaged, and this raises `UserError`.
    """
    misfits = [key for key, each in scalings.items() if _ceil_div(each.shape, each.block) != factor_shapes[key]]
    if not misfits:
        return scalings
    if all(len(grid) == 2 and all(grid) for grid in factor_shapes.values()):
        sizes = {key: _ceil_div(each.shape, factor_shapes[key]) for key, each in scalings.items()}
        block = tuple(map(max, zip(*sizes.values(), strict=True)))
        # A block that a weight does not fill could have had several sizes.
        exact = all(
            (size == count * width) or (count == 1 and size <= width)
            for key, each in scalings.items()
            for size, count, width in zip(each.shape, factor_shapes[key], block, strict=True)
        )
        if exact:
            return {key: each._replace(block=block) for key, each in scalings.items()}
    first = scalings[misfits[0]]
    raise UserError(
        f"{first.factors} has the shape {list(factor_shapes[misfits[0]])}. For {list(first.shape)} values in blocks of "
        f"{list(first.block)}, it must be {list(_ceil_div(first.shape, first.block))}."
    )


def _ceil_div(shape: Shape, parts: Shape) -> Shape:
    return tuple(-(-size // part) for size, part in zip(shape, parts, strict=True))


def _unpack_fp4(packed: Tensor) -> Tensor:
    """Each byte holds two E2M1 values, the first in its low bits."""
    table = torch.tensor(_E2M1)
    pairs = torch.stack([table.repeat(16), table.repeat_interleave(16)], 1).view(torch.int64).flatten()
    return pairs.index_select(0, packed.view(torch.uint8).flatten().int()).view(torch.float32).view(len(packed), -1)
