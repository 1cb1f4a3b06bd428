"""The output folder: which run it belongs to, and how far that has come."""

import json
import re
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch.distributed import ProcessGroup

from longshard.dtensor import UserError
from longshard.models import durable
from longshard.models.folders import exported_files, is_intact
from longshard.train.schedule import Growth
from longshard.train.stages import Stage

from ..lora import lora_config
from ..options import LONGEST, Packing
from .inputs import Inputs
from .options import TrainOptions
from .schedule import peak_rate, phases

_FORMAT, _RECORD = 1, "run.json"
_TOKENS = "the digest of --data's tokens"
_OF_DATA = {_TOKENS, "--packing", "--seq-len"}
"""The settings that `--new-data` lets change."""


def with_packing(options: TrainOptions) -> TrainOptions:
    """Fill in the default of `--packing`: that of the run in `--output`, or else `whole`."""
    earlier = _read_record(options.output)
    stored = earlier["settings"]["--packing"] if earlier and _has_begun(options.output) else Packing.WHOLE
    return replace(options, packing=Packing(options.packing or stored))


def identify_model(options: TrainOptions, inputs: Inputs, group: ProcessGroup | None = None) -> str:
    """The digest of `--model` that `run.json` holds. With a group, its ranks share the reading."""
    return inputs.model.weights.digest(group)[:16] if inputs.model.weights else options.model


class Output:
    """A run's folder. Only the first rank, which `leads`, writes to it.

    Raises:
        UserError: If the folder holds anything but this run.
    """

    def __init__(
        self, options: TrainOptions, inputs: Inputs, data_ranks: int, model_digest: str, *, leads: bool = True
    ) -> None:
        self.folder, self._options, self._inputs = options.output, options, inputs
        self._data_ranks, self._leads = data_ranks, leads
        self.checkpoints = self.folder / "checkpoints"
        self.model, self.adapter = self.folder / "model", self.folder / "adapter"
        self._model_digest = model_digest
        self._evaluation = [options.steps, inputs.held_digest, options.eval_sequences] if inputs.held_out else None
        self.read()

    def read(self) -> None:
        """Read the folder's record, and compare it with the flags. Until the folder is locked, it may change."""
        options, earlier = self._options, _read_record(self.folder) or {}
        self.wants_model = not options.lora_rank or options.merge or self.model.exists()
        """A run that has merged once merges again, or the old model would be mistaken for the new adapter's."""
        self.result = self.model if self.wants_model else self.adapter
        self._exports = [self.adapter] * bool(options.lora_rank) + [self.model] * self.wants_model
        self._wanted = [options.steps, options.export_dtype if self.wants_model else "adapter"]
        self.batch_size: int = options.batch_size or earlier.get("batch_size", self._data_ranks)
        """A default stays what it was when the run began, however many ranks there are now."""
        if (tokens := -(-self.batch_size // self._data_ranks) * options.seq_len) > LONGEST:
            raise UserError(
                f"A CP group's micro-batch would have {tokens:,} tokens, and the limit is {LONGEST:,}. "
                "Lower --batch-size, and raise --accumulate."
            )
        settings = _settings(options, self._inputs, self.batch_size, self._model_digest)
        earlier = earlier if _has_begun(self.folder) else {}
        then, self._steps_before = earlier.get("settings", settings), earlier.get("steps", options.steps)
        self.record: dict[str, Any] = {"format": _FORMAT, "exported": None, "data_since": 0, "grown": None} | earlier
        """What `run.json` is to hold. The manual describes its entries."""
        self.record |= {"settings": settings, "steps": options.steps, "batch_size": self.batch_size}
        changed = [name for name, now in settings.items() if then.get(name) != now]
        self.has_new_data = not _OF_DATA.isdisjoint(changed)
        refused = [name for name in changed if not (options.new_data and name in _OF_DATA)]
        changes = [f"{name} was {then.get(name)}, now {settings[name]}" for name in refused]
        if options.steps < self._steps_before:
            changes.append(f"--steps was {self._steps_before}, now {options.steps}, and may only grow")
        if changes and self._leads:
            advice = (
                "" if _OF_DATA.isdisjoint(refused) else " To go on with its weights on other data, pass --new-data."
            )
            raise UserError(
                f"{self.folder} holds a different run: {'; '.join(changes)}. "
                f"Repeat its settings to resume it, or choose another --output.{advice}"
            )
        self._check_steps_left((self.record["exported"] or [0])[0])

    def lock(self) -> AbstractContextManager[object]:
        """Lock the folder against other commands, until the result's `with` block ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            # The ranks of a command that was just killed take a moment to go.
            return FileLock(self.folder / ".lock").acquire(timeout=5)
        except Timeout:
            raise UserError(f"Another longshard train is writing to {self.folder}.") from None

    def begin(self, steps_done: int) -> None:
        """Record the run, and what changes from the step that it resumes from."""
        self._check_steps_left(steps_done)
        # A checkpoint from before the current data has no position in it.
        if self.has_new_data or steps_done < self.record["data_since"]:
            self.record["data_since"] = steps_done
        if (options := self._options).steps > self._steps_before:
            shorter = phases(replace(options, steps=self._steps_before), self.grown)[-1]
            is_under_way = steps_done > options.base_steps + options.dense_steps
            self.record["grown"] = Growth(steps_done, shorter.rate(steps_done)) if is_under_way else None
        self._write()

    @property
    def grown(self) -> Growth | None:
        return Growth(*self.record["grown"]) if self.record["grown"] else None

    @property
    def was_exported(self) -> bool:
        """Whether the result that the flags ask for has been exported. It may have been damaged since."""
        return bool(self.record["exported"] == self._wanted)

    def is_finished(self) -> bool:
        files = self.record.get("files", {})
        return self.was_exported and all(is_intact(each, files.get(each.name, ())) for each in self._exports)

    @property
    def lacks_evaluation(self) -> bool:
        """Whether the last step's weights have not been measured on this held-out data."""
        return self._evaluation not in (None, self.record.get("evaluated"))

    def note_end(self) -> None:
        """Record that the result is exported and evaluated."""
        files = {folder.name: exported_files(folder) for folder in self._exports}
        evaluated = self._evaluation or self.record.get("evaluated")
        self.record |= {"exported": self._wanted, "files": files, "evaluated": evaluated}
        self._write()

    def _write(self) -> None:
        try:
            if self._leads:
                durable.write_text(self.folder / _RECORD, json.dumps(self.record, indent=1))
        except OSError as error:
            raise UserError(f"{self.folder / _RECORD} could not be written. {error}") from error

    def _check_steps_left(self, steps_done: int) -> None:
        if self.has_new_data and self._options.new_data and steps_done >= self._options.steps:
            raise UserError(f"{self.folder} has made all {steps_done} steps. Raise --steps to train on the new data.")


def _has_begun(folder: Path) -> bool:
    """A run that never made a step, say for lack of memory, has nothing to lose."""
    log = folder / "metrics.jsonl"
    kept = (folder / name for name in ("checkpoints", "model", "adapter"))
    return any(path.exists() for path in kept) or (log.exists() and log.stat().st_size > 0)


def _read_record(folder: Path) -> dict[str, Any] | None:
    if (file := folder / _RECORD).exists():
        try:
            record: dict[str, Any] = json.loads(file.read_bytes())
            if record["format"] == _FORMAT and record.keys() >= {"settings", "steps", "batch_size", "exported"}:
                record["settings"].setdefault("--packing", Packing.CUT)  # the only order of release 0.1.0
                return record
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise UserError(f"{file} is not one that this longshard wrote. Choose another --output.")
    # A scheduler or a redirection may have put its log here already.
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    if not all(re.fullmatch(r"\..*|.*\.(log|out|err)|lost\+found|run\.json", name) for name in names):
        raise UserError(f"{folder} holds files that belong to no run. Choose another --output.")
    return None


def _settings(options: TrainOptions, inputs: Inputs, batch_size: int, model_digest: str) -> dict[str, object]:
    """The settings that decide a run's result, as `run.json` stores them. The mesh and the inputs' paths do not."""
    plain = ("seq_len", "packing", "seed", "base_steps", "dense_steps", "stage", "warmup", "weight_decay", "clip")
    lora = lora_config(options.lora_rank, options.lora_alpha, options.lora_targets)
    return {
        "the digest of --model": model_digest,
        _TOKENS: inputs.corpus.digest[:16],
        "--batch-size times --accumulate": batch_size * options.accumulate,
        "--base-lr": peak_rate(options, Stage.BASE),
        "--dense-lr": peak_rate(options, Stage.DENSE),
        "--routing-bias-rate": options.routing_bias_rate or None,
        "--lora-rank": options.lora_rank,
        "--lora-alpha": lora and lora.lora_alpha,
        "--lora-targets": lora and sorted(lora.target_modules or ()),
        "--lr": peak_rate(options, Stage.SPARSE),
        **{f"--{name.replace('_', '-')}": getattr(options, name) for name in (*plain, "indexer_loss_weight")},
    }
