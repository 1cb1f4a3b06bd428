"""Run tasks in processes of their own, so that a crash, a hang or a broken CUDA context costs only that task."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from .report import Report

_SHARE_OF_A_TASK = 2 / 3
"""While others wait, a task may use this share of the time that its part has left."""
_PRELOADED = ["longshard.cli.train.run", "longshard.cli.eval.run", "longshard.kernels.triton", "torch._dynamo"]


class Settings(NamedTuple):
    """What every task gets as its first argument."""

    report: Report
    scratch: Path
    """A folder that the tasks of one part share."""
    is_rehearsal: bool
    profile: bool


class Task(NamedTuple):
    function: str
    """`module:function`. A module that starts with a dot is in this package."""
    arguments: tuple[object, ...] = ()
    on_device: bool = True
    """Whether a rehearsal gives it the pretend accelerator."""

    def __str__(self) -> str:
        return " ".join([self.function.partition(":")[2], *map(str, self.arguments)])


class Runner:
    """Runs one part's tasks, for `seconds` at most."""

    def __init__(self, settings: Settings, seconds: float) -> None:
        self._settings, self._began, self._seconds = settings, time.monotonic(), seconds
        self._earlier_entries = len(settings.report.entries())
        # A fork saves a rehearsal the imports. On a GPU, an import could have initialized CUDA, which no fork survives.
        self._context = multiprocessing.get_context("forkserver" if settings.is_rehearsal else "spawn")
        if settings.is_rehearsal:
            os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
            self._context.set_forkserver_preload(_PRELOADED)
        print(f"\n== {settings.report.part}", flush=True)

    def run(self, tasks: list[Task], *, is_last: bool) -> None:
        """Run these tasks at the same time, and record those that crash or run out of time."""
        left = self._began + self._seconds - time.monotonic()
        deadline = time.monotonic() + left * (1 if is_last else _SHARE_OF_A_TASK)
        processes = [self._context.Process(target=_run, args=(task, self._settings)) for task in tasks]
        try:
            for process in processes:
                process.start()
            for task, process in zip(tasks, processes, strict=True):
                process.join(max(0, deadline - time.monotonic()))
                if (code := process.exitcode) != 0:
                    failure = "it ran out of time" if code is None else f"its process ended with the code {code}"
                    self._settings.report.add(str(task), failure=failure)
        finally:
            for process in (each for each in processes if each.pid):
                with suppress(ProcessLookupError):  # with the processes that it has started
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()

    def finish(self) -> list[str]:
        """Record the part's time, and return the names of its failures."""
        report = self._settings.report
        failed = [entry["name"] for entry in report.entries()[self._earlier_entries :] if "failure" in entry]
        report.add("the whole part", seconds=time.monotonic() - self._began, failures=len(failed))
        return failed


def _run(task: Task, settings: Settings) -> None:
    os.setpgid(0, 0)
    with settings.report.attempt(str(task)):
        if settings.is_rehearsal and task.on_device:
            import_module(".rehearsal", __package__).install()
        module, _, name = task.function.partition(":")
        getattr(import_module(module, __package__), name)(settings, *task.arguments)
