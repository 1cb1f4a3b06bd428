"""Scan every kernel with matmuls that the models and the tuner can launch, under this process's Triton."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from typing import Any
from unittest import mock

import torch
import triton
import typer
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.errors import PTXASError

from longshard.kernels.triton import launching
from longshard.kernels.triton.launching import Blocks, Budget
from tests.support import triton_compile
from tests.support.block_sizes import BLOCK_SIZES, SMALL_BLOCK_SIZES, BlockSize
from tests.support.dsa_inputs import SIZES, Size
from tests.support.triton_compile import SHARED_BYTES, Launched, every_block_call, every_call, races, recording

from ..gpu import TRIALS
from ..gpu.candidates import candidate
from . import cases
from .launches import launched

_WITH_MATMULS = ("sparse_", "index_", "block_", "dense_forward", "dense_backward", "dense_matmul", "dense_target")
_UNTUNED_SIZES = {
    "kimi_k2": Size(64, 512, 64, 128, 128, 32, 128, 2048),
    "glm4_moe_lite": Size(20, 512, 64, 192, 256, 32, 128, 2048),
    "hy_v4": Size(32, 512, 64, 192, 256, 16, 128, 2048),
    "axk2": Size(32, 128, 32, 64, 64, 16, 128, 2048),
    "llama-405b": Size(128, 0, 0, 128, 128, 32, 128, 2048, key_heads=8),
    "64 heads without a rope part": Size(64, 128, 0, 128, 128, 32, 64, 2048),
    "128 heads without a rope part": Size(128, 256, 0, 64, 64, 128, 128, 2048),
}
_UNTUNED_BLOCK_SIZES = [*SMALL_BLOCK_SIZES.values(), BlockSize(32, 8, 128, 64, 32), BlockSize(8, 8, 128, 32, 16)]


class _CannotRaceError(Exception):
    """Ends a compilation early. The message says why the machine code is not needed."""


def main(kernel: str = "") -> None:
    launches = {
        (launch.variant(), launch.arguments.get("N"), launch.arguments.get("GROUP")): launch
        for launch in _launches()
        if launch.name.startswith(_WITH_MATMULS) and launch.name.startswith(kernel)
    }
    if not launches:
        sys.exit(f"No kernel's name starts with {kernel!r}.")
    with mock.patch.object(CUDABackend, "make_llir", partialmethod(_lower_if_at_risk, CUDABackend.make_llir)):
        verdicts = Counter(map(_verdict, launches.values()))
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    print(f"Triton {triton.__version__}: {verdicts['race']} of {len(launches)} kernels race. {counts}.", flush=True)
    if not (kernel or verdicts["are clean"]):
        sys.exit("No machine code was read. This version of Triton must have another name for its matmuls.")
    sys.exit(verdicts["race"] > 0)


def _verdict(launch: Launched) -> str:
    try:
        found = races(launch.compile())
    except _CannotRaceError as reason:
        return str(reason)
    except PTXASError:
        return "do not fit"
    if found:
        print(f"{launch.variant()} has {len(found)} races, the first at {found[0]}", flush=True)
    return "race" if found else "are clean"


def _lower_if_at_risk(backend: CUDABackend, lower: Callable[..., str], module: Any, metadata: Any, *rest: Any) -> str:
    """Replace the compiler's third stage. The later ones take most of the time, and most kernels can do without."""
    if not re.search(r"ttng\.warp_group_dot [^\n]*: tensor<[^*\n]*\* ", str(module)):
        raise _CannotRaceError("have no asynchronous matmul on registers")
    lowered = lower(backend, module, metadata, *rest)
    if metadata["shared"] > SHARED_BYTES[90]:
        raise _CannotRaceError("do not fit")
    return lowered


def _launches() -> Iterator[Launched]:
    with recording(90) as launches:
        for size in (SIZES | _UNTUNED_SIZES).values():
            every_call(size)
        for size in SIZES.values():
            triton_compile.layer_with_keywords(size)
            every_call(size, torch.float16)
        for block_size in _UNTUNED_BLOCK_SIZES:
            every_block_call(block_size)
        for block_size in BLOCK_SIZES.values():
            every_block_call(block_size)
            every_block_call(block_size, torch.float16)
        for case in cases.windowed_operators():
            launches += launched(case.call)[0]
        torch.use_deterministic_algorithms(True)
        for size in SIZES.values():
            every_call(size)
        torch.use_deterministic_algorithms(False)
    yield from launches
    for trial in range(TRIALS):
        blocks = partial(_blocks_in_trial, trial, launching.choose_blocks)
        with recording(90) as launches, mock.patch.object(launching, "choose_blocks", blocks):
            for size in SIZES.values():
                every_call(size)
            for block_size in BLOCK_SIZES.values():
                every_block_call(block_size)
        yield from launches


def _blocks_in_trial(trial: int, usual: Callable[..., Blocks], name: str, budget: Budget, *others: object) -> Blocks:
    return candidate(name, budget, trial) or usual(name, budget, *others)


if __name__ == "__main__":
    typer.run(main)
