"""Compile the kernels at real models' shapes for one GPU architecture, without a GPU.

`python -m tests.support.triton_compile 90` prints each kernel's shared memory, registers, spills and races.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import PTXASError
from triton.tools.tensor_descriptor import TensorDescriptor

from longshard import kernels
from longshard.kernels import choice, short_documents
from longshard.kernels import triton as backend
from longshard.kernels.packing import Packing
from longshard.kernels.triton import launching
from tests.support import sass
from tests.support.block_inputs import block_layer
from tests.support.block_sizes import BLOCK_SIZES, SMALL_BLOCK_SIZES, sized_block_inputs
from tests.support.dsa_inputs import SIZES, dsa_layer, leaves, sized_inputs, with_gradients
from tests.support.side_packages import importing_from, installed_aside

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


class Launched(NamedTuple):
    name: str
    kernel: triton.JITFunction
    grid: Sequence[int]
    arguments: dict[str, Any]

    def compile(self) -> Any:
        return self.kernel.warmup(grid=self.grid, **self.arguments, **launching.OPTIONS)

    def variant(self) -> str:
        """Describe the code that it compiles to, apart from the number of heads, which changes only addresses."""
        constants = {param.name for param in self.kernel.params if param.is_constexpr} | {"num_warps", "num_stages"}
        described = {
            name: value if name in constants else _type_of(value)
            for name, value in self.arguments.items()
            if name not in ("N", "GROUP")
        }
        return f"{self.kernel.__name__} {sorted(described.items())}"


def _type_of(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return [_type_of(each) for each in argument]
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype, argument.block_shape
    if isinstance(argument, triton.language.constexpr):
        return argument.value
    return argument.dtype if torch.is_tensor(argument) else type(argument)


@contextmanager
def recording(architecture: int) -> Iterator[list[Launched]]:
    """In this block the backend sees a GPU of this architecture, and its launches are listed instead of run."""
    launches: list[Launched] = []
    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", architecture, 32))
    triton.runtime.driver.set_active(driver)
    gpu = (divmod(architecture, 10), SHARED_BYTES[architecture])
    devices = {"cpu": ["triton"], "meta": ["triton"]}
    with (
        mock.patch.multiple(launching, run=lambda *launch: launches.append(Launched(*launch)), gpu_of=lambda _: gpu),
        mock.patch.object(backend, "unsupported_reason", return_value=None),
        mock.patch.multiple(choice, _FOR_DEVICE=devices, _failed_check=lambda *_: None),
        mock.patch("longshard.kernels.arguments.require"),  # nothing has filled the indices
    ):
        yield launches


def every_call(size, dtype=torch.bfloat16):
    """Make the calls that a model of this size makes in any stage."""
    for topk, expanded in ((size.topk, False), (None, False), (None, True)):
        layer(size, topk, expanded, dtype)
    layer_with_target(size, dtype)
    masked_attention(size, dtype)


def layer(size, topk, expanded, dtype=torch.bfloat16):
    x = leaves(sized_inputs(size, 16, 16, dtype, expanded=expanded))
    x["weights"] = x["weights"].float()  # as in training
    with_gradients(dsa_layer(kernels, x, topk=topk, backend="triton"), x)


def every_block_call(size, dtype=torch.bfloat16):
    """Make the calls of a model that selects blocks: in the sparse stage, in the warm-up, and in evaluation."""
    x = sized_block_inputs(size, 16, 16, dtype)
    for blocks in (size.blocks, None):
        with_gradients(block_layer(kernels, x, block_size=size.block_size, blocks=blocks, backend="triton"), x)
    with torch.no_grad():
        block_layer(kernels, x, block_size=size.block_size, blocks=size.blocks, backend="triton")


def layer_with_target(size, dtype):
    x, indices = leaves(sized_inputs(size, 16, 16, dtype)), torch.zeros(16, 1, size.topk, dtype=torch.int32)
    tensors = (x["query"], x["key"], x.get("value", x["key"]), indices, x["query_rope"], x["key_rope"])
    lse = kernels.sparse_attention(*tensors, scale=1.0, return_lse=True, return_target=True, backend="triton")[3]
    lse.sum().backward()


def layer_with_keywords(size):
    """The variants that a given target, head weights and a dense log-sum-exp compile."""
    x = leaves(sized_inputs(size, 16, 16, torch.bfloat16))
    sides, indices = (x["query"], x["key"]), torch.zeros(16, 1, size.topk, dtype=torch.int32)
    index, options = (x["query_index"], x["key_index"], x["weights"].float()), {"scale": 1.0, "backend": "triton"}
    _, *stats, lse = kernels.dense_attention(*sides, x.get("value", x["key"]), return_lse=True, **options)
    lse.sum().backward()
    index_stats = kernels.indexer_softmax_stats(*index, backend="triton")
    kernels.dense_indexer_loss(*sides, *index, *stats, *index_stats, head_weights=lse, **options)
    for given in ({"head_weights": lse}, {"target": indices.float()}):
        kernels.sparse_indexer_loss(*sides, *index, indices, *stats, **given, **options)


def masked_attention(size, dtype):
    x = leaves(sized_inputs(size, 16, 16, dtype, expanded=True))
    indices, ranges = torch.zeros(16, 1, size.topk, dtype=torch.int32), torch.tensor([[0, 16]] * 16)
    tensors = (x["query"], x["key"], x["value"], indices, x["query_rope"], x["key_rope"])
    forced = short_documents.FORCE_MASK.set(True)
    kernels.sparse_attention(*tensors, scale=1.0, key_ranges=ranges, backend="triton")[0].sum().backward()
    short_documents.FORCE_MASK.reset(forced)


def cuobjdump(compiled: Any, option: str) -> str:
    tools = triton.knobs.nvidia
    variables = os.environ | {"NVDISASM_PATH": str(Path(tools.nvdisasm.path).parent)}
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [tools.cuobjdump.path, option, file.name]
        return subprocess.run(command, text=True, env=variables, capture_output=True, check=True).stdout


def resources(compiled: Any) -> dict[str, int]:
    registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", cuobjdump(compiled, "-res-usage"))[0])
    return {"shared": compiled.metadata.shared, "registers": registers, "spilled": spilled}


@cache
def races(compiled: Any) -> list[str]:
    """List the kernel's instructions that overwrite an operand of a running matmul. See `sass.py`."""
    # Disassembling takes as long as compiling, and only a left operand in registers is at risk.
    if not re.search(r"wgmma\.mma_async[^;{]*\{[^}]*\},\s*\{", compiled.asm["ptx"]):
        return []
    return [str(each) for each in sass.races(cuobjdump(compiled, "-sass"))]


def objection(launch: Launched) -> str | None:
    """Compile a launch for the active GPU without running it, and say why it must not run, if so."""
    try:
        compiled = launch.compile()
    except PTXASError:
        return "needs too many registers"
    device = next(value.device for value in launch.arguments.values() if torch.is_tensor(value))
    if compiled.metadata.shared > launching.gpu_of(device)[1]:
        return "needs too much shared memory"
    return "has a race" if races(compiled) else None


def with_triton(wanted: str) -> dict[str, str]:
    """The variables of a process that compiles with this version. Any but the environment's own gets a folder there."""
    variables = {**os.environ, "TRITON_INTERPRET": "0"}
    if f"{version('triton')}.".startswith(f"{wanted}."):
        return variables
    return importing_from(variables, installed_aside(f"triton-{wanted}", f"triton=={wanted}.*"))


def with_query_gradients_race(folder: Path) -> dict[str, str]:
    """The variables of a process whose sparse backward lacks its wait, under a Triton that then makes it race."""
    variables = with_triton("3.7")
    planted = shutil.copytree(Path(kernels.__file__).parent, folder / "longshard/kernels")
    source = planted / "triton/sparse_kernels.py"
    source.write_text(source.read_text().replace("awaited(", "("))
    return importing_from(variables, folder)


if __name__ == "__main__":
    with recording(int(sys.argv[1])) as launches:
        for size in (SIZES[name] for name in ("deepseek", "glm", "qwen3")):
            every_call(size)
        layer_with_keywords(size)
        for block_size in (BLOCK_SIZES["qwen3"], SMALL_BLOCK_SIZES["smollm2"]):
            every_block_call(block_size)
        for bits, block, factor_size in ((8, 128, 4), (4, 32, 1)):
            packing = Packing(bits=bits, columns=4096, block=block, factor_size=factor_size, dtype=torch.bfloat16)
            packed = torch.empty(2048, packing.row_bytes, dtype=torch.uint8)
            backend.unpack(packed, packing, torch.empty(2048, 4096, dtype=torch.bfloat16))
        torch.use_deterministic_algorithms(True)
        layer(size, size.topk, False)
    for launch in {launch.variant(): launch for launch in launches}.values():
        compiled = launch.compile()
        print(json.dumps({"launch": launch.name, **resources(compiled), "races": races(compiled)}))
