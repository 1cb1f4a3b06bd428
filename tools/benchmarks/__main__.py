"""The benchmarks. Each prints ratios of cases that it measures itself; memory is read from Linux's /proc."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import typer

from .gpu import report
from .measure import in_fresh_process
from .step import Step, expected_gradient, run_step
from .weights import load_and_export, save_models

app = typer.Typer(no_args_is_help=True, add_completion=False)


@app.command()
def stock(tokens: int = 4096, repeats: int = 3) -> None:
    """A step in stage frozen, beside stock transformers. Fresh processes take turns, and make three steps each."""
    runs = [[in_fresh_process(run_step, tokens, stage, 2) for stage in (None, "frozen")] for _ in range(repeats)]
    theirs, ours = (_summary(steps) for steps in zip(*runs, strict=True))
    print(f"{'':13}{'fastest':>10}{'median':>12}{'first step':>12}{'peak memory':>14}")
    print("transformers {:8.2f} s{:10.2f} s{:10.2f} s{:10.2f} GiB".format(*theirs))
    print("longshard    {:8.2f} s{:10.2f} s{:10.2f} s{:10.2f} GiB".format(*ours))
    print("ratio        {:8.1f} x{:10.1f} x{:10.1f} x{:10.1f} x".format(*theirs / ours), flush=True)
    expected = in_fresh_process(expected_gradient, tokens)
    error = np.linalg.norm(runs[0][1].gradient - expected) / np.linalg.norm(expected)
    print(f"The gradients differ by {error:.1e} of their norm.")
    if not error < 1e-3:
        raise typer.Exit(1)


def _summary(steps: tuple[Step, ...]) -> np.ndarray:
    later = [seconds for step in steps for seconds in step.later_seconds]
    return np.array([min(later), np.median(later), *np.median([step.first for step in steps], 0)])


@app.command()
def length(short: int = 4096, long: int = 40960) -> None:
    """How the time and the peak memory of a step grow with the length, in stages sparse and dense."""
    for stage in ("sparse", "dense"):
        first, second = (in_fresh_process(run_step, tokens, stage).first for tokens in (short, long))
        for tokens, cost in ((short, first), (long, second)):
            print(f"{stage:6} {tokens:7,} tokens {cost.seconds:7.1f} s  {cost.gib:5.2f} GiB")
        print(f"{stage:6} {long / short:.0f}x the tokens take {second.gib / first.gib:.1f}x the memory", flush=True)


@app.command()
def weights(ranks: int = 4) -> None:
    """What loading and exporting a model adds to each rank's peak memory, as a share of the whole model."""
    with tempfile.TemporaryDirectory() as folder:
        gib = in_fresh_process(save_models, Path(folder))
        torch.multiprocessing.spawn(load_and_export, (ranks, Path(folder), gib), ranks)


@app.command()
def gpu(tests: bool = True) -> None:
    """Run the device tests, then print each kernel's TFLOPS beside the torch backend and two yardsticks."""
    if not torch.cuda.is_available():
        raise typer.BadParameter("there is no CUDA device")
    files = ["packages/kernels/tests/test_triton.py", "packages/kernels/tests/test_choice.py", "tests/test_device.py"]
    if (
        tests
        and subprocess.run([sys.executable, "-m", "pytest", *files, "-k", "not compiles and not ascend"]).returncode
    ):
        raise typer.Exit(1)
    print(torch.cuda.get_device_name())
    for keys in (8 * 1024, 128 * 1024):
        report(8 * 1024, keys, "cuda")


if __name__ == "__main__":
    app(prog_name="tools/benchmark")
