"""What a run shows: a progress bar, and the indexers' recall."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table

from longshard.train import Recall

from ..retrieval import Answer, retrieval_table

_SECONDS_BETWEEN_LINES = 10
_COUNT_AND_BAR = 30
"""The columns of a line that the figures cannot use."""
_IDLE_STEPS = 10
"""After so many steps in a row with idle experts, a message says what to do."""

Sample = list[Any]
"""A measurement as checkpoints store it: when it was taken, the LM loss, and the fields of a `Recall` or `None`."""


class StepMetrics(NamedTuple):
    """One line of metrics.jsonl."""

    step: int
    stage: str
    lm_loss: float
    indexer_loss: float
    learning_rate: float
    grad_norm: float
    tokens: int
    tokens_per_second: float
    peak_memory_gib: float
    indexer_grad_norm: float | None = None
    aux_loss: float | None = None
    prediction_loss: float | None = None
    expert_overload: float | None = None
    idle_experts: int | None = None
    eval_lm_loss: float | None = None
    eval_indexer_loss: float | None = None
    eval_prediction_loss: float | None = None
    eval_prediction_accuracy: float | None = None
    tflops: float | None = None
    seconds_left: float | None = None

    def measured(self) -> dict[str, object]:
        """Return the metrics that have a value in this step."""
        return {name: value for name, value in self._asdict().items() if value is not None}


class Display:
    """Shows a progress bar on a terminal, or a line every few seconds if the output goes to a file.

    Args:
        steps: The run's number of steps.
        quiet: Whether to show nothing, as on all ranks but the first.
    """

    def __init__(self, steps: int, *, quiet: bool) -> None:
        self._console = Console(quiet=quiet, markup=False, highlight=False)
        # On a narrow terminal the figures wrap, and the count keeps its place.
        count = MofNCompleteColumn(table_column=Column(no_wrap=True))
        text = TextColumn("{task.description}", markup=False, table_column=Column())
        self._bar = Progress(count, BarColumn(10), text, console=self._console, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("", total=steps)
        self._steps = steps
        self._next_line = 0.0
        self._idle_steps, self._said_idle = 0, False

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def say(self, message: str) -> None:
        """Print a message above the progress bar."""
        with suppress(OSError):  # the output may be a file on a disk that is full
            self._console.print(message, soft_wrap=True)

    def step(self, metrics: StepMetrics) -> None:
        """Show a step's metrics."""
        losses = f"{metrics.stage:6} LM {metrics.lm_loss:.3f}  indexer {metrics.indexer_loss:.3f}"
        if metrics.prediction_loss is not None:
            losses += f"  prediction {metrics.prediction_loss:.3f}"
        if metrics.expert_overload is not None:
            losses += f"  expert load {metrics.expert_overload:.1f}x"
        if metrics.idle_experts:
            losses += f", {metrics.idle_experts} idle"
        speed = f"{metrics.tokens_per_second:,.0f} tok/s  {metrics.peak_memory_gib:.1f} GiB"
        if metrics.tflops is not None and metrics.seconds_left is not None:
            speed += f"  {metrics.tflops:.3g} TFLOPS  {_duration(metrics.seconds_left)} left"
        gap = "  " if self._console.width >= _COUNT_AND_BAR + len(losses) + len(speed) else "\n"
        self._bar.update(self._task, completed=metrics.step, description=f"{losses}{gap}{speed}")
        if self._bar.disable and (time.monotonic() >= self._next_line or metrics.step == self._steps):
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            self.say(f"step {metrics.step}/{self._steps}  {losses}  {speed}")
        self._idle_steps = self._idle_steps + 1 if metrics.idle_experts else 0
        if self._idle_steps == _IDLE_STEPS and not self._said_idle:
            self._said_idle = True
            self.say(
                f"Some experts have been idle for {_IDLE_STEPS} steps: {metrics.idle_experts} got no token in step "
                f"{metrics.step}, and so do not learn. If that lasts, balance them with --routing-bias-rate, or with "
                "--router-loss-per-layer and a larger --router-loss-weight."
            )
        if metrics.eval_lm_loss is not None:
            self.held_out(metrics.step, metrics.measured())

    def held_out(self, step: int, results: Mapping[str, object]) -> None:
        """Print the results on the held-out data, which have the names of `StepMetrics`."""
        line = "held out: LM {eval_lm_loss:.3f}  indexer {eval_indexer_loss:.3f}"
        if "eval_prediction_loss" in results:
            line += "  prediction {eval_prediction_loss:.3f}, {eval_prediction_accuracy:.1%} right"
        self.say(f"step {step}/{self._steps}  {line.format_map(results)}")

    def recall(self, rows: list[Sample], topk: int) -> None:
        """Print a table of the indexers' recall, beside that of two simple ways to choose `topk` keys."""
        if not rows:
            return
        table = Table("", "LM loss", "Recall", f"Random {topk}", f"Last {topk}", "Peaks")
        for moment, lm_loss, recall in rows:
            shares = [f"{share:.1%}" for share in recall or ()]
            table.add_row(moment, f"{lm_loss:.3f}", *shares, *["-"] * (len(Recall._fields) - len(shares)))
        self._console.print(table)
        self.say(
            f"The recall is the share of dense attention on the indexers' {topk} keys, and the next two columns are "
            "baselines. Peaks is the share of attention's distant peaks that the indexers find, on which retrieval "
            f"depends. All are measured on a fixed sample, for the queries that see more than {topk} keys."
        )

    def retrieval(self, answers: list[Answer], length: int) -> None:
        """Print how well the trained model finds facts in contexts of `length` tokens."""
        self._console.print(retrieval_table(answers, ("task",)))
        self.say(
            f"These facts were planted in {length:,} tokens of text. For longer contexts, run longshard eval "
            "--retrieval."
        )


def _duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"
