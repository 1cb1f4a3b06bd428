"""Run ranks on this machine, end them all when one fails, and say which one that was.

torch's elastic launcher is not used. After a failure it sends SIGTERM, on which a rank tries to save, and waits 30
seconds. It blames a stall on a rank that waited, listens on all interfaces, and leaves its ranks running if it is
killed. docs/development.md has the measurements.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path

from rich.console import Console

from longshard.dtensor import UserError

from .rank import SIGNALS, STOP_FILE, Inputs, Job, Options, Report, run_forked
from .stalls import is_timeout, stall_message

_SECONDS_TO_SETTLE = 2
"""The wait after the first failure. A killed rank's peers can exit before it does, and a stalled rank never exits."""
_OMP_PAUSE_SOFT = 1


def run_ranks(job: Job[Options, Inputs], inputs: Inputs, ranks: int) -> int:
    """Run a job's work in forked processes.

    Args:
        job: The job. Its functions must be importable, for ranks that need a new interpreter.
        inputs: What the job's `prepare` has returned.
        ranks: The number of processes.

    Returns:
        The largest code that the work returned.

    Raises:
        UserError: If a rank fails. The message names the rank and the cause.
    """
    with tempfile.TemporaryDirectory(prefix="longshard-") as name, ExitStack() as stack:
        folder, processes = Path(name), list[BaseProcess]()
        stack.enter_context(_handling_signals(folder / STOP_FILE if job.options.saves_on_sigterm else None))
        stack.callback(_kill, processes)
        reuse = _make_fork_safe()
        with _blocking_signals():
            for rank in range(ranks):
                arguments = (job, inputs, folder, os.getpid(), _variables(rank, ranks), reuse)
                (process := multiprocessing.get_context("fork").Process(target=run_forked, args=arguments)).start()
                processes.append(process)
        codes = _wait(processes)
        reports = [Report.read(folder, rank) for rank in range(ranks)]
    if any(code != 0 for code in codes):
        raise UserError(explain(codes, reports, job.options.timeout))
    return max(report.code if report else 1 for report in reports)


def explain(codes: Sequence[int | None], reports: Sequence[Report | None], timeout: int) -> str:
    """Say which rank caused a failure, and how. The exit code of a rank that was still running is `None`."""
    errors = {rank: report for rank, report in enumerate(reports) if report and report.error is not None}
    unreported = [rank for rank, code in enumerate(codes) if code and rank not in errors]
    running = ", ".join(str(rank) for rank, code in enumerate(codes) if code is None and rank not in errors)
    if unreported:
        # NCCL aborts the ranks that have lost a peer, or have waited too long for one.
        culprit = min(unreported, key=lambda rank: codes[rank] == -signal.SIGABRT)
        if (code := codes[culprit] or 0) > 0:
            return f"Rank {culprit} exited with code {code}."
        hints: dict[int, str] = {
            signal.SIGKILL: " The system does that when it runs out of memory.",
            signal.SIGABRT: f" If it waited --timeout {timeout} seconds, rank {running} stalled." if running else "",
        }
        return f"Rank {culprit} was killed by signal {-code} ({signal.strsignal(-code)}).{hints.get(-code, '')}"
    first = min(errors, key=lambda rank: errors[rank].failed_at)
    messages = [str(report.error) for report in errors.values()]
    if any(map(is_timeout, messages)):
        return stall_message(f"Rank {running}" if running else "A rank", timeout)
    if messages == messages[:1] * len(codes):
        return messages[0]
    return f"Rank {first} failed: {errors[first].error}"


def _make_fork_safe() -> bool:
    """Stop OpenMP's threads, for which a forked process would wait forever. Returns whether a fork can then compute."""
    if sys.platform != "linux":  # macOS's system libraries do not survive a fork
        return False
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)  # OpenMP 5 has it, and torch has loaded that
    return pause is not None and pause(_OMP_PAUSE_SOFT) == 0


def _variables(rank: int, ranks: int) -> dict[str, str]:
    """Return the environment variables that a rank gets on top of the supervisor's."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = os.environ.get("OMP_NUM_THREADS") or max(1, cores // ranks)
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return {name: str(value) for name, value in {**variables, "OMP_NUM_THREADS": threads}.items()}


@contextmanager
def _handling_signals(stop_file: Path | None) -> Iterator[None]:
    """Treat a hang-up and SIGTERM like Ctrl-C. With a `stop_file`, SIGTERM instead asks the ranks to save and stop."""
    # A signal that `nohup` or a shell's `&` has turned off stays off.
    handled = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in handled}
    if stop_file:
        signal.signal(signal.SIGTERM, lambda *_: stop_file.touch())
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _blocking_signals() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _wait(processes: Sequence[BaseProcess]) -> list[int | None]:
    """Wait until all have ended, or until a short while after the first failure. Returns their exit codes."""
    deadline = float("inf")
    while None in (codes := [process.exitcode for process in processes]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + _SECONDS_TO_SETTLE)
        time.sleep(0.05)
    return codes


def _kill(processes: Sequence[BaseProcess]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        Console().show_cursor()  # the progress bar has hidden it
