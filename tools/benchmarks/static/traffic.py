"""Count the bytes that block attention moves to and from device memory, if no cache ever spares it a read."""

from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.support.triton_compile import Launched

_GATHERED = ("query", "d_output", "lses", "deltas")
_TILED = ("key", "value")


def bytes_moved(launch: Launched) -> int:
    """Every slot counts as used, and every segment that the host allows for. Other tensors pass once."""
    tensors = {name: _tensor(value) for name, value in launch.arguments.items()}
    sizes = {name: tensor.nbytes for name, tensor in tensors.items() if tensor is not None}
    if "tiles" in sizes:  # it has a program for each segment
        tile_rows = launch.grid[0] * launch.arguments["KEYS"]
        sizes |= {name: sizes[name] * launch.arguments["SLOTS"] for name in _GATHERED if name in sizes}
        sizes |= {name: tile_rows * launch.arguments[name][0, 0].nbytes for name in _TILED if name in sizes}
    if launch.name == "sum_rows":  # it reads and writes them
        sizes["sums"] *= 2
    return sum(sizes.values())


def _tensor(argument: Any) -> torch.Tensor | None:
    if isinstance(argument, TensorDescriptor):
        return argument.base
    return argument if torch.is_tensor(argument) else None
