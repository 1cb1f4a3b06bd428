"""Time each kernel with up to a dozen block sizes, and write a table of the fastest.

The trials first run side by side on small inputs, where they compile and are checked. Then they are timed one after
another, and checked again. A candidate that has a race or does not fit is never launched.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from unittest import mock

import torch
import triton

from longshard.kernels.triton import launching
from longshard.kernels.triton.launching import Blocks, Budget
from tests.support.block_sizes import BLOCK_SIZES, BlockSize
from tests.support.dsa_inputs import SIZES, Size
from tests.support.triton_compile import Launched, objection

from . import TRIALS, cases
from .blocks import TINY_SIZE, BlockOperands
from .candidates import candidate
from .cases import TOLERANCE, Case, Operands, size_of
from .tasks import Settings
from .timing import event


class _RefusedError(Exception):
    """A kernel has lost its candidate, so the work must start again."""


class Trial:
    """Gives every kernel its candidate of this number, and times its launches. Trial `TRIALS` has today's blocks."""

    def __init__(self, number: int, refused: dict[str, str]) -> None:
        self.number, self.refused = number, refused
        """The launches that have their usual blocks instead, each with the reason."""
        self.blocks: dict[str, Blocks] = {}
        self.events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = defaultdict(list)
        self._choose, self._run = launching.choose_blocks, launching.run

    def error(self, case: Case) -> float:
        """Run a case without timing it, and return its error."""
        while True:
            with suppress(_RefusedError), self._patched(self._checked_launch):
                return case.error(case.prepare("triton")())

    def time(self, case: Case) -> None:
        """Time a case whose launches `error` has checked."""
        with self._patched(self._run):
            work = case.prepare("triton")
        with self._patched(self._timed_launch):
            work()

    def milliseconds(self) -> Iterator[tuple[str, Blocks, float]]:
        """Yield each launch that has kept its blocks throughout, with its time so far."""
        event().synchronize()
        for name, blocks in self.blocks.items():
            if name not in self.refused and self.events[name]:
                yield name, blocks, sum(start.elapsed_time(end) for start, end in self.events[name])

    @contextmanager
    def _patched(self, run: object) -> Iterator[None]:
        with mock.patch.multiple(launching, choose_blocks=self._candidate, run=run):
            yield

    def _candidate(self, name: str, budget: Budget, *others: object) -> Blocks:
        own = None if name in self.refused else candidate(name, budget, self.number)
        self.blocks[name] = own or self._choose(name, budget, *others)
        return self.blocks[name]

    def _checked_launch(self, *launch: object) -> None:
        name = (launched := Launched(*launch)).name
        if name in self.blocks and not triton.knobs.runtime.interpret and (reason := objection(launched)):
            if name in self.refused:
                raise RuntimeError(f"Even with its usual blocks, {name} {reason}.")
            self.refused[name] = reason
            raise _RefusedError
        self._run(*launch)

    def _timed_launch(self, name: str, *launch: object) -> None:
        start = event()
        self._run(name, *launch)
        self.events[name].append((start, event()))


def check(settings: Settings, number: int) -> None:
    """Compile one trial's kernels, and let the trial go on to be timed only if all results are right."""
    trial, (queries, keys) = Trial(number, {}), (2, 5) if settings.is_rehearsal else (320, 2720)
    error = max(trial.error(case) for size in _sizes(settings).values() for case in _cases(size, queries, keys, keys))
    racing = [name for name, reason in trial.refused.items() if "race" in reason]
    settings.report.compare(f"trial {number}", error, TOLERANCE, refused=len(trial.refused), racing=racing)
    if error <= TOLERANCE:
        (settings.scratch / f"trial-{number}.json").write_text(json.dumps(trial.refused))


def time_trials(settings: Settings, numbers: list[int]) -> None:
    """Time the trials that have passed, and write the table again after each model."""
    files = {number: settings.scratch / f"trial-{number}.json" for number in numbers}
    trials = [Trial(number, json.loads(file.read_text())) for number, file in files.items() if file.exists()]
    trials.append(Trial(TRIALS, {}))
    lengths, shown = (2, 4, 5) if settings.is_rehearsal else (4096, 4096, 2**17), dict[str, Blocks]()
    for model, size in _sizes(settings).items():
        for case in _cases(size, *lengths):
            for trial in list(trials):
                if (error := trial.error(case)) <= TOLERANCE:
                    trial.time(case)
                else:
                    settings.report.compare(f"trial {trial.number}, {model}, {case.name}", error, TOLERANCE)
                    trials.remove(trial)
        ranked = _ranked(trials)
        for name, times in ranked.items():
            if shown.get(name) != (best := next(iter(times))):
                shown[name] = best
                today = times.get(trials[-1].blocks.get(name), float("nan"))
                settings.report.add(name, blocks=list(best), ms=times[best], speedup=today / times[best])
        table = json.loads(launching.TUNED_FILE.read_text()) | shown
        lines = (f'  "{name}": {list(blocks)}' for name, blocks in sorted(table.items()))
        settings.report.file.with_name(launching.TUNED_FILE.name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _ranked(trials: list[Trial]) -> dict[str, dict[Blocks, float]]:
    """Return each launch's blocks with their times, the fastest first."""
    ranked: dict[str, dict[Blocks, float]] = defaultdict(dict)
    for name, blocks, took in sorted((row for trial in trials for row in trial.milliseconds()), key=lambda row: row[2]):
        ranked[name].setdefault(blocks, took)
    return ranked


def _sizes(settings: Settings) -> dict[str, Size | BlockSize]:
    if settings.is_rehearsal:
        return {"deepseek": size_of("deepseek", tiny=True), "blocks": TINY_SIZE}
    return {**SIZES, **{f"{model} with blocks": size for model, size in BLOCK_SIZES.items()}}


def _cases(size: Size | BlockSize, queries: int, short: int, long: int) -> Iterator[Case]:
    """Yield each operator. Sparse attention gathers on the long document, and is masked on the short one."""
    if isinstance(size, BlockSize):
        yield from BlockOperands(size, queries, long).cases()
        return
    yield cases.selection(x := Operands(size, queries, long))
    yield from cases.sparse(x)
    yield from cases.dense(Operands(size, queries, short, expanded=True))
    yield from cases.documents(Operands(size, queries, short))
