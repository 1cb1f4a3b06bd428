"""What the Triton kernels can reach on a Hopper GPU, by their machine code. It needs no GPU."""

import os
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path


def static(triton: str = "3.6,3.9", models: str = "deepseek,glm,v4", only: str = "", kernels: bool = False) -> None:
    """Compile the kernels for Hopper with each version of Triton, and fail if a figure misses its target.

    `only` limits it to the operators whose names start so, and `kernels` also prints each kernel's counts.
    """
    options = ["--models", models, "--only", only, *["--kernels"] * kernels]
    failed = [
        subprocess.run([sys.executable, "-m", f"{__name__}.table", *options], env=_with_triton(wanted)).returncode
        for wanted in triton.split(",")
    ]
    sys.exit(any(failed))


def _with_triton(wanted: str) -> dict[str, str]:
    """The variables of a process that compiles with this version. Any but the environment's own gets a folder there."""
    variables = {**os.environ, "TRITON_INTERPRET": "0"}
    try:
        if f"{version('triton')}.".startswith(f"{wanted}."):
            return variables
    except PackageNotFoundError:
        pass
    folder = Path(sys.prefix, f"triton-{wanted}")
    if not folder.exists():
        print(f"Installing Triton {wanted} into {folder} ...", flush=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={folder}"]
        if subprocess.run([*pip, f"triton=={wanted}.*"]).returncode:
            sys.exit(f"Triton {wanted} could not be installed; pip's message is above.")
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
