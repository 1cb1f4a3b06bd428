"""What the Triton kernels' machine code for a Hopper GPU shows. It needs no GPU."""

import subprocess
import sys

from tests.support.triton_compile import with_triton

VERSIONS = "3.6,3.7,3.9"
"""The versions of Triton that come with torch 2.11, 2.13 and 2.16."""
MODELS = "deepseek,glm,v4,qwen3,minimax"
"""The last two select blocks of keys."""


def static(triton: str = VERSIONS, models: str = MODELS, only: str = "", kernels: bool = False) -> None:
    """Compile the kernels for Hopper with each version of Triton, and fail if a figure misses its target.

    `only` limits it to the operators whose names start so, and `kernels` also prints each kernel's counts.
    """
    _run_with_each(triton, "table", "--models", models, "--only", only, *["--kernels"] if kernels else [])


def races(triton: str = VERSIONS, kernel: str = "") -> None:
    """Compile every kernel that the models and the tuner can launch on Hopper, and fail if one has a race.

    `kernel` limits it to the kernels whose names start so.
    """
    _run_with_each(triton, "scan", "--kernel", kernel)


def _run_with_each(versions: str, module: str, *options: str) -> None:
    command = [sys.executable, "-m", f"{__name__}.{module}", *options]
    codes = [subprocess.run(command, env=with_triton(wanted)).returncode for wanted in versions.split(",")]
    sys.exit(any(codes))
