"""Write a run's metrics to metrics.jsonl, and pass them on to its trackers."""

from collections.abc import Callable, Mapping
from typing import Any

from longshard.storage import StepLog

from .options import TrainOptions
from .trackers import Ending, start_trackers


class Metrics:
    """Logs a run's steps on the first rank. A full disk or a failing tracker is a warning, and training goes on.

    Args:
        options: The run's options.
        steps_done: The step that the run resumes from. Later steps that an earlier command has logged are dropped.
        say: Prints a message.

    Raises:
        UserError: If a new run's tracker cannot be started.
    """

    def __init__(self, options: TrainOptions, steps_done: int, say: Callable[[str], None]) -> None:
        self._file, self._say, self._has_warned = options.output / "metrics.jsonl", say, False
        is_new = not (steps_done or (self._file.exists() and self._file.stat().st_size))
        self._trackers = start_trackers(options, steps_done, say, is_new=is_new)
        self._log = StepLog(self._file, steps_done)
        self._write(sync=False)

    def add(self, entry: Mapping[str, Any]) -> None:
        """Log one step's metrics, which include its `step`."""
        self._log.add(entry)
        self._write(sync=False)
        for tracker in self._trackers:
            tracker.log(entry)

    def flush(self) -> None:
        """Write everything out, so that the logs hold all the steps of the checkpoint that follows."""
        self._write(sync=True)
        for tracker in self._trackers:
            tracker.flush()

    def close(self, ending: Ending) -> None:
        """Tell the trackers how the run has ended."""
        for tracker in self._trackers:
            tracker.finish(ending)

    def _write(self, *, sync: bool) -> None:
        try:
            self._log.flush(sync=sync)
        except OSError as error:
            if sync or not self._has_warned:
                self._say(f"Warning: {self._file} could not be written ({error}). Its lines wait until there is room.")
            self._has_warned = True
