"""Compile every launch of the full-size shapes for one GPU architecture, without a GPU.

`python -m tests.support.triton_compile 90` prints each launch's shared memory, registers and spills.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from longshard import kernels
from longshard.kernels import triton as backend
from longshard.kernels.triton import launching
from tests.support.dsa_inputs import FULL_SIZES, dsa_layer, leaves, sized_inputs, with_gradients

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
_POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}


def launches(architecture):
    """Runs the backend with kernels that do nothing, and returns what it would have launched."""
    found = {}

    def record(kernel, grid, blocks, arguments):
        constants = {name: value for name, value in arguments.items() if name.isupper()}
        signature = {name: _type_of(name, arguments[name]) for name in kernel.arg_names}
        found[kernel.__name__, blocks, *constants.items(), *signature.values()] = (kernel, blocks, constants, signature)

    with (
        mock.patch.multiple(launching, run=record, shared_memory=lambda _: SHARED_BYTES[architecture]),
        mock.patch.object(backend, "objection", return_value=None),
    ):
        for deterministic in (False, True):
            torch.use_deterministic_algorithms(deterministic)
            for size in FULL_SIZES.values():
                for topk, expanded in ((size.topk, False), (None, False), (None, True)):
                    x = leaves(sized_inputs(size, 16, 16, torch.bfloat16, expanded=expanded))
                    x["weights"] = x["weights"].float()  # as in training
                    with_gradients(dsa_layer(kernels, x, topk=topk, backend="triton"), x)
    return found.values()


def _type_of(name, value):
    if name.isupper():
        return "constexpr"
    return _POINTERS[value.dtype] if torch.is_tensor(value) else "fp32" if isinstance(value, float) else "i32"


def compile_launch(architecture, kernel, blocks, constants, signature):
    # As at run time: torch's allocations are aligned, and so are the full-size strides.
    aligned = [n for n, name in enumerate(signature) if signature[name][0] == "*" or name.endswith("stride")]
    source = ASTSource(kernel, signature, constants, {(n,): [["tt.divisibility", 16]] for n in aligned})
    options = {"num_warps": blocks.warps, "num_stages": blocks.stages}
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    shape = {name: constants[name] for name in ("N", "G", "D", "SPARSE") if name in constants}
    launch = f"{kernel.__name__} {shape} {tuple(blocks)}{' deterministic' * ('*i64' in signature.values())}"
    return {"launch": launch, "shared": compiled.metadata.shared, "registers": registers, "spilled": spilled}


if __name__ == "__main__":
    for each in launches(int(sys.argv[1])):
        print(json.dumps(compile_launch(int(sys.argv[1]), *each)), flush=True)
