"""How soon `longshard train` answers, beside the time that importing torch and transformers takes."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

LONGSHARD = str(Path(sys.executable).with_name("longshard"))
IMPORTS = "import torch, transformers.models.deepseek_v32.modeling_deepseek_v32; print(flush=True)"
_IMPORTING, _TYPO, _FIRST_STEP = "Importing torch and the model's code", "A mistyped --data fails", "Step 1 is logged"
_MOST_SECONDS_FOR_A_TYPO, _MOST_RATIO_FOR_A_STEP = 1.0, 1.5


def startup(rounds: int = 5) -> None:
    """The seconds from starting a command to its first line, its error or its first step on two ranks."""
    seconds = defaultdict[str, list[float]](list)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        variables = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
        _first_step(folder / "warm-up", variables)  # it compiles the kernels, and tokenizes the data
        for number in range(rounds):  # the cases take turns, so that a change in the machine's load meets them all
            found = {_IMPORTING: _importing(), _TYPO: _typo(folder)} | _first_step(folder / str(number), variables)
            for case, value in found.items():
                seconds[case].append(value)
    medians = {case: statistics.median(values) for case, values in seconds.items()}
    print(f"{'':40}{'Seconds':>8}{'Range':>16}{'Over importing':>16}")
    for case, median in medians.items():
        spread = f"{min(seconds[case]):.2f} to {max(seconds[case]):.2f}"
        print(f"{case:40}{median:8.2f}{spread:>16}{median / medians[_IMPORTING]:16.2f}")
    if medians[_TYPO] > _MOST_SECONDS_FOR_A_TYPO or medians[_FIRST_STEP] > _MOST_RATIO_FOR_A_STEP * medians[_IMPORTING]:
        sys.exit(f"The targets are {_MOST_SECONDS_FOR_A_TYPO} s for the typo, and {_MOST_RATIO_FOR_A_STEP} for step 1.")


def _importing() -> float:
    """Time the imports alone, without the interpreter's exit, which takes a while too."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", IMPORTS], stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            sys.exit("The imports have failed.")
        return time.perf_counter() - began


def _typo(folder: Path) -> float:
    began = time.perf_counter()
    words = [LONGSHARD, "train", "--output", "run", "--cp", "2", "--data", "trian.jsonl"]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if "No file matches trian.jsonl" not in done.stderr:
        sys.exit(f"The typo was not refused: {done.stderr}")
    return time.perf_counter() - began


def _first_step(output: Path, variables: dict[str, str]) -> dict[str, float]:
    """Time a run of the preset with every default, which measures the recall before its first step."""
    began, lines, times = time.perf_counter(), [], []
    words = [LONGSHARD, "train", "--output", str(output), "--cp", "2", "--steps", "2"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=variables) as process:
        for line in process.stdout:
            lines.append(line)
            times.append(time.perf_counter() - began)
    if process.returncode:
        sys.exit("".join(lines))

    def time_of(start: str) -> float:
        return next(moment for moment, line in zip(times, lines, strict=True) if line.startswith(start))

    return {
        "The first line is shown": times[0],
        "The inputs are read": time_of("Starting 2 ranks"),
        "The ranks have built the model": time_of("--data:"),
        _FIRST_STEP: time_of("step 1/"),
    }
