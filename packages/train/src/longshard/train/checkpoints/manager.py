"""`Checkpoints`, through which both the command and your own loop save and resume."""

import json
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast
from warnings import warn

from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from longshard.collectives import agree, failing_together
from longshard.dtensor import UserError
from longshard.storage import CheckpointSaver, CheckpointStore

from ..lora.adding import adapter_of
from ..parallel.parallelize import set_stage
from ..state import parallel_state
from ..weights.values import WeightValues
from . import state
from .fingerprints import BUFFERS, base_fingerprints

_NOT_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable")
"""Entries of an optimizer's group that are not saved. The last three depend on the device, which may change."""


class Checkpoints:
    """A folder that keeps the newest states of a parallelized model and its optimizer.

    Every rank makes every call, and all ranks share the folder.

    Args:
        folder: Where the checkpoints go. It is made at the first save.
        model: A model that went through `parallelize`.
        optimizer: The model's optimizer. Its state must be scalars and tensors of their parameters' shapes.
        keep: How many checkpoints to keep. An old one is deleted only when a newer one is complete.
        keep_steps: The steps whose checkpoints are never deleted, such as the last one of a stage.

    Raises:
        UserError: If the model is not parallelized, or `keep` is not a positive integer.
    """

    def __init__(
        self,
        folder: str | Path,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        keep: int = 3,
        keep_steps: Collection[int] = (),
    ) -> None:
        if not isinstance(keep, int) or keep < 1:
            raise UserError(f"keep must be a positive integer, not {keep!r}.")
        self._model, self._optimizer, parallel = model, optimizer, parallel_state(model)
        self._device_type, self._group = parallel.mesh.device_type, parallel.group
        self._store = CheckpointStore(Path(folder).expanduser(), keep, keep_steps)
        self._saver = CheckpointSaver(self._store, self._group)

    @property
    def steps(self) -> list[int]:
        """The steps that have a checkpoint in the folder, newest first. Only `resume` checks them for damage."""
        return self._store.steps()

    @property
    def saving(self) -> bool:
        """Whether this rank is still writing a checkpoint in the background. Ranks may finish at different times."""
        return not self._saver.done

    def save(self, step: int, notes: Mapping[str, object] | None = None, *, wait: bool = True) -> None:
        """Save the weights, the optimizer, the stage, the random generators and your notes.

        Args:
            step: The checkpoint's number. It must be above those in the folder.
            notes: JSON of your own that is the same on all ranks, such as a scheduler's `state_dict()`.
            wait: Whether to return only when the checkpoint is complete. Otherwise it returns once the tensors are
                copied to the host, and they are written in the background. Call `wait` before the program ends.

        Raises:
            UserError: If the step or the notes are invalid, a weight is not finite, or the optimizer's state could not
                be restored.
            OSError: If this checkpoint, or the one in the background before it, could not be written.
        """
        self.wait()
        groups = [
            {name: _to_json_value(value) for name, value in group.items() if name not in _NOT_SETTINGS}
            for group in self._optimizer.state_dict()["param_groups"]
        ]
        with failing_together(self._group):
            newest = max(self.steps, default=-1)
            if not isinstance(step, int) or step <= newest:
                raise UserError(
                    f"step must be an integer above {newest} in {self._store.folder}, not {step!r}. "
                    "Resume from that folder, or choose another."
                )
            progress = {"step": step, "notes": _checked_notes(dict(notes or {})), "optimizer": groups}
            state.check_finite(self._model)
            state.check_restorable(self._model, self._optimizer)
            if self._group.rank() == 0:
                self._store.remove_partial()
        agree(self._group, {"the step": step, "the notes": progress["notes"]})
        parallel = parallel_state(self._model)
        progress["stages"] = [parallel.first_stage.value, parallel.stage.value]
        if self._base:
            progress["base"] = self._base
        tensors = state.collect(self._model, self._optimizer)
        self._saver.start(step, tensors, state.generators(self._device_type), progress)
        if wait:
            self.wait()

    def wait(self) -> None:
        """Wait until the checkpoint in the background, if there is one, is complete.

        Raises:
            OSError: If it could not be written. The older checkpoints are untouched, so training can go on.
        """
        self._saver.finish()

    def resume(self, *, report: Callable[[str], None] | None = None) -> tuple[int, dict[str, Any]]:
        """Load the newest intact checkpoint. Newer ones that are damaged are renamed, not deleted.

        The model enters the checkpoint's stage, unless you have chosen one: with `set_stage`, or by parallelizing it
        in another stage than the saved model was.

        Args:
            report: A function that gets a message about each damaged checkpoint. By default, it becomes a warning.

        Returns:
            The checkpoint's step and notes, or 0 and `{}` if the folder has none.

        Raises:
            UserError: If all checkpoints are damaged, or the newest cannot be read, or is of another model, base
                model, optimizer or format.
        """
        self.wait()
        found = self._store.newest_intact(self._group, report or partial(warn, stacklevel=3))
        if found is None:
            return 0, {}
        path, progress = found
        # Release 0.1.0 of the command stored its notes beside the step, and not the optimizer's settings.
        step, groups = progress.pop("step"), progress.pop("optimizer", [{}] * len(self._optimizer.param_groups))
        if len(groups) != len(self._optimizer.param_groups):
            raise UserError(f"{path} was not saved from an optimizer with these parameter groups.")
        saved_base = progress.pop("base", {})
        if any(self._base.get(part, value) != value for part, value in saved_base.items()):
            raise UserError(
                f"{path} holds an adapter for another base model: the frozen weights have changed since. "
                "Load the model that the run began with (the command's --model), or start again in another folder."
            )
        with failing_together(self._group):
            state.restore(path, self._model, self._optimizer, self._device_type)
        for group, saved in zip(self._optimizer.param_groups, groups, strict=True):
            group.update({name: _from_json_value(group.get(name), value) for name, value in saved.items()})
        parallel, (first_stage, stage) = parallel_state(self._model), progress.get("stages", (None, None))
        if not parallel.stage_was_set and parallel.first_stage.value == first_stage != stage:
            set_stage(self._model, stage)
        return step, progress.get("notes", progress)

    @property
    def _base(self) -> dict[str, int]:
        """Under LoRA, the hashes that identify the base model, without the routing bias once training has moved it."""
        moved = parallel_state(self._model).routing_bias_moved
        return {part: value for part, value in self._fingerprints.items() if not (moved and part == BUFFERS)}

    @cached_property
    def _fingerprints(self) -> dict[str, int]:
        model = cast(PreTrainedModel, self._model)
        return base_fingerprints(model, WeightValues.of(model)) if adapter_of(model) else {}


def _to_json_value(value: object) -> object:
    if isinstance(value, tuple | list):
        return list(map(_to_json_value, value))
    return value.tolist() if isinstance(value, Tensor) else value


def _from_json_value(current: object, saved: Any) -> object:
    """Convert a value from JSON back to the type that the optimizer has for it."""
    if isinstance(current, Tensor):
        return current.new_tensor(saved)
    return tuple(saved) if isinstance(current, tuple) else saved


def _checked_notes(notes: dict[str, object]) -> object:
    """Refuse notes that would come back changed: JSON turns a tuple into a list, and a numeric key into text."""
    try:
        # NaN survives JSON, but equals nothing.
        if (restored := json.loads(json.dumps(notes))) == notes or repr(restored) == repr(notes):
            return notes
    except TypeError:
        pass
    raise UserError("notes may hold only text, numbers, None, lists, and dicts with text as keys.")
