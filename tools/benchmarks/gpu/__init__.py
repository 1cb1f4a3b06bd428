"""`tools/benchmark gpu`: the device tests, whole training steps and the kernels' rates, on one CUDA device."""

import os
import subprocess
import sys
import time
from enum import StrEnum
from importlib.util import find_spec
from typing import Annotated

import typer

MODELS = ["glm", "deepseek", "qwen3"]
_TESTS = ["packages/kernels/tests/test_triton.py", "packages/kernels/tests/test_choice.py", "tests/test_device.py"]
_SECONDS = 240
"""The limit for one process. A kernel that hangs then costs only its own results."""


class Part(StrEnum):
    TESTS = "tests"
    STEPS = "steps"
    KERNELS = "kernels"
    TUNE = "tune"


def gpu(
    parts: Annotated[list[Part] | None, typer.Argument(help="By default, all but tune.")] = None,
    profile: Annotated[bool, typer.Option(help="List the kernels that the time goes to.")] = False,
) -> None:
    """Run the device tests, time whole steps beside transformers, and time each kernel. Needs no network."""
    if _finish(_start("-c", "import sys, torch; sys.exit(not torch.cuda.is_available())")):
        raise typer.BadParameter("torch finds no CUDA device")
    parts, began = parts or [Part.TESTS, Part.STEPS, Part.KERNELS], time.monotonic()
    if Part.TUNE in parts and _start("-m", f"{__package__}.tune").wait():
        sys.exit("The tuning has failed.")
    timed = [part for part in parts if part in (Part.STEPS, Part.KERNELS)]
    timings = [("-m", f"{__package__}.{part}", model, *["--profile"] * profile) for part in timed for model in MODELS]

    # Compiling takes longer than measuring, so small runs of everything first fill Triton's cache side by side.
    warm_ups = [_start(*timing, "--small", quiet=True) for timing in timings]
    failed = ["tests"] if Part.TESTS in parts and _finish(_start(*_pytest())) else []
    for warm_up in warm_ups:
        _finish(warm_up)
    failed += [" ".join(timing[1:]) for timing in timings if _finish(_start(*timing))]
    print(f"\nFinished in {time.monotonic() - began:.0f} s.")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


def _pytest() -> list[str]:
    workers = ["--numprocesses", str(min(12, os.cpu_count() or 1)), "--dist", "worksteal"] if find_spec("xdist") else []
    return ["-m", "pytest", "--quiet", "--tb=short", *workers, *_TESTS, "-k", "not compiles and not ascend"]


def _start(*arguments: str, quiet: bool = False) -> subprocess.Popen[bytes]:
    output = subprocess.DEVNULL if quiet else None
    return subprocess.Popen([sys.executable, "-u", *arguments], stdout=output, stderr=output)


def _finish(process: subprocess.Popen[bytes]) -> int:
    try:
        return process.wait(_SECONDS)
    except subprocess.TimeoutExpired:
        print(f"Stopped after {_SECONDS} s.", flush=True)
        process.kill()
        return process.wait()
