"""Send a run's metrics to TensorBoard, Weights & Biases or MLflow, through accelerate's trackers.

Each tracker works in a thread of its own. A server that is slow or down then cannot hold up the first rank, for which
the other ranks would wait only until their timeout.
"""

import json
import os
import queue
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, ClassVar

from typing_extensions import override

from longshard.dtensor import UserError
from longshard.storage import durable

from .options import PROJECT, TrackerName, TrainOptions
from .stored_config import flag_values

_SECONDS_TO_START = 120
_SECONDS_TO_FLUSH = 2


class Ending(StrEnum):
    """How a run has ended. The values are MLflow's."""

    FINISHED = "FINISHED"
    STOPPED = "KILLED"
    FAILED = "FAILED"


# After a failure, the supervisor takes a rank that needs two more seconds for one that has stalled.
_SECONDS_TO_FINISH = {Ending.FINISHED: 120, Ending.STOPPED: 10, Ending.FAILED: 0.5}


class _Service(ABC):
    """One of accelerate's trackers, and what its service needs beyond that to resume and to end a run."""

    title: ClassVar[str]
    _tracker: Any

    def __init__(self, options: TrainOptions, steps_done: int, *, is_new: bool) -> None:
        self._options, self._steps_done, self._is_new = options, steps_done, is_new
        self._folder = options.output.absolute()

    @abstractmethod
    def start(self) -> None:
        """Start the run in the service, or go on with the one that an earlier command has started."""

    def log(self, step: int, values: dict[str, float]) -> None:
        self._tracker.log(values, step=step)

    def finish(self, ending: Ending) -> None:
        self._tracker.finish()

    def _stored_id(self, name: TrackerName) -> str | None:
        """Return the id of the run to continue. A moved folder keeps its run, and a copy gets one of its own."""
        run_id, origin = _read_id(self._folder, name)
        is_copy = origin.exists() and not origin.samefile(self._folder) and _read_id(origin, name)[0] == run_id
        return None if self._is_new or is_copy else run_id

    def _store_id(self, name: TrackerName, run_id: str) -> None:
        durable.write_text(self._folder / f"{name}-run.json", json.dumps({"id": run_id, "folder": str(self._folder)}))


def _read_id(folder: Path, name: TrackerName) -> tuple[str | None, Path]:
    """Return the id that a run's folder holds for a tracker, and where that folder was when it got the id."""
    file = folder / f"{name}-run.json"
    stored = json.loads(file.read_bytes()) if file.exists() else {}
    return stored.get("id"), Path(stored.get("folder", folder))


def _without_logins(problem: object) -> str:
    """Return an error's message without the user and the password that a URL in it may hold."""
    return re.sub(r"://\S*@", "://", str(problem))


class _TensorBoard(_Service):
    title = "TensorBoard"

    @override
    def start(self) -> None:
        from accelerate.tracking import TensorBoardTracker

        # TensorBoard hides what earlier commands have logged from `purge_step` on.
        self._tracker = TensorBoardTracker("tensorboard", self._folder, purge_step=self._steps_done + 1)
        self._tracker.start()


class _WeightsAndBiases(_Service):
    title = "Weights & Biases"

    @override
    def start(self) -> None:
        from accelerate.tracking import WandBTracker

        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or even an offline run may use the network
        run_id = self._stored_id(TrackerName.WANDB)
        self._tracker = WandBTracker(
            self._options.tracker_project or os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", self._folder.name),
            dir=os.environ.get("WANDB_DIR", self._folder),
            settings={"console": "off"},  # it would record every redraw of the progress bar
            **({"id": run_id, "resume": "allow"} if run_id else {}),
        )
        self._tracker.start()
        self._store_id(TrackerName.WANDB, self._tracker.run.id)
        # Offline, accelerate 1.12's own method for this would begin a second run.
        self._tracker.run.config.update(flag_values(self._options), allow_val_change=True)
        self._tracker.run.define_metric("*", step_metric="step")

    @override
    def log(self, step: int, values: dict[str, float]) -> None:
        # wandb drops whatever goes back in its own count of steps, as a resumed run does. So the step is a metric.
        self._tracker.log({"step": step, **values})

    @override
    def finish(self, ending: Ending) -> None:
        import wandb

        self._tracker.run.finish(exit_code=int(ending is not Ending.FINISHED))
        wandb.teardown()  # a forked rank runs no exit handlers


class _MLflow(_Service):
    title = "MLflow"

    @override
    def start(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # or even a local store would use the network
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        import mlflow
        from accelerate.tracking import MLflowTracker

        # MLflow's own default is in the working directory, where a resumed run may not find it.
        mlflow.set_tracking_uri(os.environ.get("MLFLOW_TRACKING_URI") or (self._folder / "mlflow").as_uri())
        run_id = self._stored_id(TrackerName.MLFLOW)
        try:
            logged = mlflow.get_run(run_id).data.params if run_id else {}
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            run_id, logged = None, {}  # the store is another one now
        self._tracker = MLflowTracker(PROJECT, run_id=run_id, run_name=self._folder.name)
        # accelerate lets the environment override its argument, whereas a flag has to win.
        self._tracker.experiment_name = self._options.tracker_project or self._tracker.experiment_name
        self._tracker.start()
        self._store_id(TrackerName.MLFLOW, self._tracker.active_run.info.run_id)
        flags = {name: str(value) for name, value in flag_values(self._options).items()}
        self._tracker.store_init_configuration({name: flags[name] for name in flags if name not in logged})
        # MLflow never changes a parameter.
        mlflow.set_tags(
            {f"resumed.{name}": flags[name] for name in flags if logged.get(name, flags[name]) != flags[name]}
        )

    @override
    def finish(self, ending: Ending) -> None:
        import mlflow

        mlflow.end_run(ending.value)


_SERVICES: dict[TrackerName, type[_Service]] = {
    TrackerName.TENSORBOARD: _TensorBoard,
    TrackerName.WANDB: _WeightsAndBiases,
    TrackerName.MLFLOW: _MLflow,
}


class Tracker:
    """Calls a service in a background thread. Its first failure is a warning, and it is tried again at every step."""

    def __init__(self, service: _Service, say: Callable[[str], None]) -> None:
        self._service, self._say, self._has_warned = service, say, False
        self._start_error: Exception | None = None
        self._calls = queue.SimpleQueue[Callable[[], object]]()
        # Unlike the threads of an executor, a daemon thread that hangs does not keep the process from exiting.
        threading.Thread(target=self._work, daemon=True).start()

    def check_started(self, seconds: float, *, must: bool) -> None:
        """Wait for the service to start. If it does not, raise `UserError` if it `must`, and otherwise warn."""
        problem = self._start_error if self._catches_up(seconds) else f"no answer in {seconds:g} seconds"
        if problem and must:
            raise UserError(f"{self._service.title} could not be started: {_without_logins(problem)}")
        if problem:
            self._warn(problem)

    def log(self, entry: Mapping[str, Any]) -> None:
        """Send the numbers in a line of metrics.jsonl, without waiting."""
        values = {name: value for name, value in entry.items() if name not in ("step", "stage")}
        self._call(lambda: self._service.log(entry["step"], values))

    def flush(self) -> None:
        """Wait briefly until all that was logged has been sent."""
        self._catches_up(_SECONDS_TO_FLUSH)

    def finish(self, ending: Ending) -> None:
        """End the run in the service, and wait for that for a limited time."""
        self._call(lambda: self._service.finish(ending))
        if not self._catches_up(_SECONDS_TO_FINISH[ending]) and ending is not Ending.FAILED:
            self._say(f"Warning: {self._service.title} does not answer, so it may lack the last steps.")

    def _call(self, call: Callable[[], object]) -> None:
        self._calls.put(lambda: self._warn(self._start_error) if self._start_error else call())

    def _catches_up(self, seconds: float) -> bool:
        """Return whether the thread gets through all calls so far within `seconds`."""
        done = threading.Event()
        self._calls.put(done.set)
        return done.wait(seconds)

    def _work(self) -> None:
        try:
            self._service.start()
        except Exception as error:
            self._start_error = error
        while True:
            try:
                self._calls.get()()
            except Exception as error:
                self._warn(error)

    def _warn(self, problem: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            cause = _without_logins(problem)
            self._say(f"Warning: {self._service.title} has failed ({cause}). metrics.jsonl still gets every step.")


def start_trackers(
    options: TrainOptions, steps_done: int, say: Callable[[str], None], *, is_new: bool
) -> list[Tracker]:
    """Start the trackers that the options name. Only the first rank calls this.

    Args:
        options: The run's options.
        steps_done: The step that the run resumes from.
        say: Prints a warning.
        is_new: Whether no earlier command has logged a step of this run.

    Returns:
        The trackers.

    Raises:
        UserError: If a tracker of a new run cannot be started. A run that resumes, perhaps unattended, goes on.
    """
    if not options.trackers:
        return []
    from accelerate import PartialState
    from accelerate.utils import patch_environment

    # accelerate's trackers need its state. If it saw the ranks, it would set their devices and threads once more.
    with patch_environment(local_rank=-1, pmi_size=1):
        PartialState(cpu=True)
    trackers = []
    for name in options.trackers:
        trackers.append(Tracker(_SERVICES[name](options, steps_done, is_new=is_new), say))
        trackers[-1].check_started(min(_SECONDS_TO_START, options.timeout / 2 / len(options.trackers)), must=is_new)
    return trackers
