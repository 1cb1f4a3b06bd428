"""The life of one rank: how it starts, what it needs from its launcher, and how it reports its end."""

import atexit
import gc
import json
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from ..errors import describe
from ..rank_options import RankOptions

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

Options = TypeVar("Options", bound=RankOptions)
Inputs = TypeVar("Inputs")

# The supervisor and its ranks talk through files, in a temporary folder that only the user can enter.
JOB_FILE, STOP_FILE = "job", "stop"
SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM)
"""The signals that the supervisor handles. It blocks them while it forks, until each rank has its own handlers."""


class Report(NamedTuple):
    """How a rank ended: its exit code, its error, and the time of that error. A rank that is killed writes none."""

    code: int
    error: str | None = None
    failed_at: float = 0.0

    def write(self, folder: Path, rank: int) -> None:
        """Write the report, so that it appears whole or not at all."""
        (partial := folder / f"report-{rank}.partial").write_text(json.dumps(self))
        partial.rename(partial.with_suffix(""))

    @classmethod
    def read(cls, folder: Path, rank: int) -> Self | None:
        """Return a rank's report, if it wrote one."""
        file = folder / f"report-{rank}"
        return cls(*json.loads(file.read_text())) if file.exists() else None


class Launcher:
    """What a rank needs from whatever launched it: the rendezvous with the other ranks, and whether to stop.

    Args:
        options: The command's options.
        folder: The supervisor's temporary folder, if the command has started this rank.
        store: The store for the rendezvous, if torchrun has started it.
    """

    def __init__(self, options: RankOptions, folder: Path | None = None, store: "Store | None" = None) -> None:
        self._folder = folder
        self.init_method = None if folder is None else (folder / "ranks").as_uri()
        self.store = store
        self._timeout = options.timeout
        self._terminated = threading.Event()
        if options.saves_on_sigterm:
            signal.signal(signal.SIGTERM, lambda *_: self._terminated.set())

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Enclose a rank's reading of the inputs, which may take hours and leaves nothing to save.

        SIGTERM ends it at once. Under torchrun, ranks that are ready wait for as long as another makes progress.
        """
        from longshard.collectives.internal import waiting_for_all

        with ExitStack() as stack:
            if self._folder is None:  # a supervisor's ranks find everything in the cache
                stack.enter_context(ending_on_sigterm())
                if self._terminated.is_set():
                    signal.raise_signal(signal.SIGTERM)
            if self.store is not None:
                stack.enter_context(waiting_for_all(self.store, int(os.environ["WORLD_SIZE"]), self._timeout))
            yield

    def stop_requested(self) -> bool:
        """Return whether this rank or its supervisor has received SIGTERM."""
        return self._terminated.is_set() or (self._folder is not None and (self._folder / STOP_FILE).exists())


@dataclass(frozen=True)
class Job(Generic[Options, Inputs]):
    """What a command does on its ranks.

    Attributes:
        options: The command's options.
        prepare: Reads and checks the inputs, and returns them. It takes the options, and the number of ranks that this
            process will fork afterwards, or `None` if this process is itself a rank. It must not use an accelerator.
        work: Runs on each rank with the options, the inputs and the launcher, and returns the rank's exit code.
    """

    options: Options
    prepare: Callable[[Options, int | None], Inputs]
    work: Callable[[Options, Inputs, Launcher], int]

    def prepare_and_work(self, launcher: Launcher) -> int:
        """Run the job on a rank that has to read the inputs itself."""
        with launcher.preparing():
            inputs = self.prepare(self.options, None)
        return self.work(self.options, inputs, launcher)


@contextmanager
def ending_on_sigterm() -> Iterator[None]:
    """Exit on SIGTERM. Its default action would leave a partial cache, and a container's first process ignores it."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def importing(*, quiet: bool = False) -> Iterator[None]:
    """Enclose a command's slow imports: say that they have begun, and pause garbage collection, which slows them."""
    if "torch" in sys.modules:  # another program has imported it, and then called the command
        yield
        return
    if not quiet and os.environ.get("LOCAL_RANK", "0") == "0":
        print("Loading torch and transformers...", file=sys.stderr, flush=True)
    # Otherwise `torch.cuda.is_available()` initializes CUDA, which a forked rank then cannot use.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # or the next collection would visit every imported object, and in a forked rank copy its page
        atexit.register(gc.unfreeze)  # or Triton would report its frozen objects as leaks
        gc.enable()


def hide_progress_bars() -> None:
    """Turn off the progress bars of datasets, transformers and the hub in this process."""
    import datasets
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()


def run_forked(
    job: Job[Options, Inputs], inputs: Inputs, folder: Path, supervisor: int, variables: dict[str, str], reuse: bool
) -> None:
    """Run a job in a process that the supervisor has just forked.

    The rank goes on with the supervisor's imports and inputs if it can. Otherwise it turns into a new interpreter,
    which imports and reads them again.

    Args:
        job: The job.
        inputs: What the job's `prepare` returned in the supervisor.
        folder: The supervisor's temporary folder.
        supervisor: The supervisor's process id.
        variables: The rank's environment variables.
        reuse: Whether the supervisor's state is safe to go on with.
    """
    os.environ.update(variables)
    for number in SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    if not (reuse and _can_use_device(job.options)):
        (folder / f"{JOB_FILE}-{variables['RANK']}").write_bytes(pickle.dumps(job))
        program = f"from {__name__} import run_executed; run_executed()"
        # -P: the working directory may be a model's folder, and nothing in one is to be imported.
        os.execv(sys.executable, [sys.executable, "-P", "-c", program, str(folder), str(supervisor)])
    with _reporting_errors(folder, supervisor) as rank:
        Report(job.work(job.options, inputs, _set_up(job.options, folder))).write(folder, rank)


def run_executed() -> None:
    """Run the supervisor's job in a new interpreter. Its arguments are the supervisor's folder and process id."""
    folder = Path(sys.argv[1])
    with _reporting_errors(folder, int(sys.argv[2])) as rank:
        with importing(quiet=True):
            job: Job[Any, Any] = pickle.loads((folder / f"{JOB_FILE}-{rank}").read_bytes())
        Report(job.prepare_and_work(_set_up(job.options, folder))).write(folder, rank)


def _can_use_device(options: RankOptions) -> bool:
    """Select this rank's device. That fails if some library has initialized the accelerator before the fork."""
    import torch

    from longshard.dtensor import get_device_handle

    if hasattr(torch, "npu"):  # counting the devices has called Ascend's runtime, which may hang after a fork
        return False
    try:
        if torch.cuda.is_available():  # torch's optimizers ask CUDA for its stream even with --device cpu
            torch.cuda.init()
        get_device_handle(options.device and options.device.value).set_device(int(os.environ["LOCAL_RANK"]))
    except RuntimeError:
        return False
    return True


def _set_up(options: RankOptions, folder: Path) -> Launcher:
    use_threads_of_environment()
    hide_progress_bars()
    launcher = Launcher(options, folder)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the supervisor ends the ranks, without a traceback each
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    return launcher


def use_threads_of_environment() -> None:
    """Give torch the threads of `OMP_NUM_THREADS`. On its own, it reads that variable only when it is imported."""
    import torch

    if (threads := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]).isdecimal() and int(threads):
        torch.set_num_threads(int(threads))


@contextmanager
def _reporting_errors(folder: Path, supervisor: int) -> Iterator[int]:
    """Yield this rank's number. If the block fails, report the error and exit."""
    threading.Thread(target=_exit_with, args=(supervisor,), daemon=True).start()
    rank = int(os.environ["RANK"])
    try:
        yield rank
    except Exception as error:
        try:
            # This rank's connections are still open, so the report is earlier than any error that its end causes.
            Report(1, describe(error), time.monotonic()).write(folder, rank)
            sys.stdout.flush()
        finally:
            os._exit(1)  # an orderly exit would wait for threads that wait for other ranks


def _exit_with(supervisor: int) -> None:
    """Exit when the supervisor is gone. Otherwise this rank would go on writing beside the next command's ranks."""
    while os.getppid() == supervisor:
        time.sleep(0.05)
    os._exit(1)
