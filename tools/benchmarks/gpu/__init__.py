"""`tools/benchmark gpu`: everything that needs a CUDA device. It imports no torch, so that it can fail at once."""

import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from .environment import problems
from .report import Report
from .tasks import Runner, Settings, Task

MODELS = ["deepseek", "qwen3", "glm"]
BLOCK_MODELS = ["qwen3", "minimax"]
TRIALS = 12
"""The most block sizes that the tuner tries for a kernel."""


class Part(StrEnum):
    """The parts in the order in which they run, which is the worst risk first."""

    RACE = "race"
    JOB = "job"
    TESTS = "tests"
    KERNELS = "kernels"
    STEPS = "steps"
    TUNE = "tune"


_NEEDS = {
    Part.TESTS: ["pytest", "transformers"],
    Part.STEPS: ["transformers"],
    Part.JOB: ["longshard"],
}
"""The distributions that a part needs besides torch and Triton. `longshard` stands for all of its dependencies."""


def gpu(
    parts: Annotated[list[Part] | None, typer.Argument(help="By default, all but tune.")] = None,
    output: Annotated[Path, typer.Option(help="The folder for results.jsonl and a tuned table.")] = Path("runs/gpu"),
    minutes: Annotated[float, typer.Option(help="Each part is stopped after this time.")] = 9,
    profile: Annotated[bool, typer.Option(help="List the kernels that the time goes to.")] = False,
    rehearse: Annotated[bool, typer.Option(help="Run every part on the CPU, at a tiny size.")] = False,
) -> None:
    """Check and time longshard on one CUDA device. It needs no network, and installs nothing."""
    chosen = [part for part in Part if (part in parts if parts else rehearse or part is not Part.TUNE)]
    needed = ["torch", "triton", *(name for part in chosen for name in _NEEDS.get(part, []))]
    if found := problems(needed, with_gpu=not rehearse):
        raise SystemExit("\n".join(["This environment cannot run the benchmark:", *found]))
    output.mkdir(parents=True, exist_ok=True)
    failed = []
    for part in chosen:
        with tempfile.TemporaryDirectory(prefix="longshard-gpu-") as scratch:
            report = Report(output.resolve() / "results.jsonl", part, rehearse)
            runner = Runner(Settings(report, Path(scratch), rehearse, profile), 60 * minutes)
            groups = _tasks(part, rehearse)
            for group in groups:
                runner.run(group, is_last=group is groups[-1])
            failed += runner.finish()
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}. The details are in {output / 'results.jsonl'}.")


def _tasks(part: Part, rehearse: bool) -> list[list[Task]]:
    """List a part's tasks, in groups that run at the same time."""
    models = MODELS[:2] if rehearse else MODELS  # at a tiny size, GLM-5 is like DeepSeek-V3.2
    match part:
        case Part.RACE:
            return [[Task(".race:repeat_backward")]]
        case Part.JOB:
            on_device = [[Task(f".job:{name}")] for name in ("convert", "train", "resume", "export", "evaluate")]
            return [*on_device, [Task(".job:follow_the_cpu", on_device=False)]] if rehearse else on_device
        case Part.TESTS:
            return [[Task(".tests:run_tests", on_device=False)]]
        case Part.KERNELS:
            tokens = [[Task(".kernels:time_operators", (model,))] for model in models]
            with_blocks = BLOCK_MODELS[:1] if rehearse else BLOCK_MODELS
            return [[Task(".blocks:time_blocks", (model,))] for model in with_blocks] + tokens
        case Part.STEPS:
            return [[Task(".steps:time_steps", (model,))] for model in models]
        case Part.TUNE:
            trials = list(range(2 if rehearse else TRIALS))
            return [[Task(".tune:check", (trial,)) for trial in trials], [Task(".tune:time_trials", (trials,))]]
