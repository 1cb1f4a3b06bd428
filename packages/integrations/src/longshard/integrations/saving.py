"""A trainer's checkpoints and exports, for a model whose weights are sharded.

checkpoint-500/
    config.json, *.safetensors   an export of the model, or of its adapter
    longshard/                   the weights and the optimizer, as `Checkpoints` writes them
    scheduler.pt, rng_state*.pth, trainer_state.json   as the parent trainer writes them
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedTokenizerBase
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, rotate_checkpoints
from typing_extensions import override

from longshard.collectives import failing_together
from longshard.dtensor import UserError
from longshard.models.internal import WeightFiles
from longshard.storage import durable
from longshard.train import Checkpoints, export_adapter, export_pretrained, parallel_state
from longshard.train.internal import adapter_of, check_restorable, read_adapter, read_weights

_STATE = "longshard"
_STAGING = "_saving"
"""Where a checkpoint is written until it is complete. `push_to_hub` leaves out names that begin with `_`."""


class ShardedSaving(transformers.Trainer):
    """The part of `ParallelTrainerMixin` that saves and resumes."""

    model: Any
    args: Any
    ref_model: Any
    _staging: Path | None = None

    @override
    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        folder, given = Path(output_dir or self.args.output_dir), self.processing_class
        tokenizer = (
            given if isinstance(given, PreTrainedTokenizerBase) else getattr(self.data_collator, "tokenizer", None)
        )
        _export(self.model, folder, tokenizer, self._source())
        with self._together() as leads:
            if leads:
                torch.save(self.args, folder.expanduser() / TRAINING_ARGS_NAME)

    @override
    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Let the parent write elsewhere, so that a kill leaves no partial checkpoint for the next run to find."""
        run = Path(self.args.output_dir)
        folder = run / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        staged = run / _STAGING / folder.name
        with self._together() as leads:
            if leads:
                shutil.rmtree(staged.parent, ignore_errors=True)
        self._staging = staged.parent
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self._staging = None
        best = run / f"{PREFIX_CHECKPOINT_DIR}-{self.state.best_global_step}"
        if best == folder or best.exists():  # the parent has looked in the staging folder
            self.state.best_model_checkpoint = str(best)
        with self._together():
            pass  # until every rank has written its random state
        with self._together() as leads:
            if leads:
                self.state.save_to_json(str(staged / TRAINER_STATE_NAME))
                durable.publish(staged, folder, replace_folder=True)
                staged.parent.rmdir()
                rotate_checkpoints(str(run), self.args.save_total_limit, self.state.best_model_checkpoint, True)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))

    @override
    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step == 1 and self.args.save_strategy != "no" and not self.args.save_only_model:
            check_restorable(self.model, self._plain_optimizer)  # now that it has a state, and not at the first save
        super()._maybe_log_save_evaluate(*args, **kwargs)

    @override
    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or super()._get_output_dir(trial))

    @override
    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is None:
            super()._push_from_checkpoint(checkpoint_folder)

    @override
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._checkpoints(output_dir).save(self.state.global_step)
        with self._together() as leads:
            if leads and self.lr_scheduler is not None:
                torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
        if self._moves_reference:
            self.ref_model.save(output_dir, self.state.global_step)

    @override
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Only check the folder. The weights are read later, together with the optimizer."""
        folder = Path(resume_from_checkpoint)
        with self._together():
            if not folder.is_dir():
                raise UserError(f"There is no checkpoint at {folder}.")
            if not any(folder.glob(f"{_STATE}/step-*")):
                raise UserError(
                    f"{folder} has no optimizer state from longshard: save_only_model was set, or another trainer "
                    "wrote it. To start a new run from its weights, pass it to load_pretrained."
                )

    @override
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and self._moves_reference:
            self.ref_model.resume(checkpoint)
        if checkpoint is not None and self.lr_scheduler is not None:
            try:
                self._checkpoints(checkpoint).resume()
            except UserError as error:
                advice = "To go back to an earlier checkpoint, pass its folder as resume_from_checkpoint."
                raise UserError(f"{checkpoint} cannot be resumed. {error} {advice}") from error
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))

    @override
    def _load_best_model(self) -> None:
        folder = Path(str(self.state.best_model_checkpoint))
        if adapter_of(self.model):
            read_adapter(self.model, folder)
        else:
            read_weights(self.model, WeightFiles(folder))

    @contextmanager
    def _together(self) -> Iterator[bool]:
        """Yield whether this is the first rank. All ranks leave the block together, and with the same error."""
        group = parallel_state(self.model).group
        with failing_together(group):
            yield group.rank() == 0

    @property
    def _moves_reference(self) -> bool:
        """Whether training changes TRL's reference, so that a checkpoint must hold it."""
        return bool(getattr(self.args, "sync_ref_model", False))

    @property
    def _plain_optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)  # without accelerate's wrapper

    def _checkpoints(self, folder: str) -> Checkpoints:
        return Checkpoints(Path(folder, _STATE), self.model, self._plain_optimizer)

    def _source(self) -> str:
        """Return the model whose files an export carries over. Rotation may have deleted the one that was loaded."""
        loaded = Path(self.model.name_or_path or "").expanduser()
        if loaded.resolve().parent == Path(self.args.output_dir).resolve() and not loaded.exists():
            return get_last_checkpoint(self.args.output_dir) or ""
        return str(parallel_state(self.model).snapshot or self.model.name_or_path or "")


def export_on_save_pretrained(model: Any) -> None:
    """Let `model.save_pretrained(folder)`, with which many scripts end, export. Its error would lose the run."""

    def save_pretrained(original: Any, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("state_dict") is None:
            _export(model, Path(save_directory), None, None)
        else:
            original(save_directory, *args, **kwargs)

    model.save_pretrained = partial(save_pretrained, model.save_pretrained)


def _export(model: Any, folder: Path, tokenizer: PreTrainedTokenizerBase | None, source: str | None) -> None:
    if adapter_of(model):
        export_adapter(model, folder, tokenizer=tokenizer, overwrite=True)
    else:
        export_pretrained(model, folder, tokenizer=tokenizer, source=source, overwrite=True)
    with failing_together(group := parallel_state(model).group):
        if group.rank() == 0:
            _update_generation_config(model, folder.expanduser())


def _update_generation_config(model: Any, folder: Path) -> None:
    """An export has the source's generation settings. Add what the trainer or the script has set on the model."""
    file = folder / "generation_config.json"
    written = json.loads(file.read_bytes()) if file.exists() else {}
    settings = written | model.generation_config.to_diff_dict()
    ends = [each.get("eos_token_id") for each in (written, settings)]
    if stops := [token for end in ends for token in ([end] if isinstance(end, int) else end or ())]:
        settings["eos_token_id"] = list(dict.fromkeys(stops))
    settings.pop("_from_model_config", None)  # it lets transformers derive the settings from config.json again
    durable.write_text(file, json.dumps(settings, indent=2) + "\n")
