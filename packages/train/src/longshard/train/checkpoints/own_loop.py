"""Checkpoints for a training loop of your own, in the command's format."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from warnings import warn

from torch import Tensor, nn
from torch.optim import Optimizer

from longshard.collectives import agree
from longshard.dtensor import join_dims

from ..models.causal_lm import ParallelForward
from . import state
from .leader import failing_together
from .saving import Saver
from .store import Store

_NOT_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable")
"""The last three belong to the device, which may change."""


class Checkpoints:
    """A folder that keeps the newest `keep` states of a parallelized model and its optimizer.

    Every rank makes every call, and all share the folder.
    """

    def __init__(self, folder: str | Path, model: nn.Module, optimizer: Optimizer, *, keep: int = 3) -> None:
        if not isinstance(model.forward, ParallelForward):
            raise ValueError("Checkpoints takes a model that went through parallelize.")
        if not isinstance(keep, int) or keep < 1:
            raise ValueError(f"keep must be a positive integer, not {keep!r}.")
        self._model, self._optimizer, mesh = model, optimizer, model.forward.mesh
        self._device_type, self._group = mesh.device_type, join_dims(mesh).get_group()
        self._store = Store(Path(folder).expanduser(), keep)
        self._saver = Saver(self._store)

    def save(self, step: int, notes: Mapping[str, object] | None = None) -> None:
        """Returns once the checkpoint is whole. `notes` is JSON of your own, such as a scheduler's `state_dict()`."""
        groups = [
            {name: _plain(value) for name, value in group.items() if name not in _NOT_SETTINGS}
            for group in self._optimizer.state_dict()["param_groups"]
        ]
        with failing_together(self._group):
            newest = max(self._store.steps(), default=-1)
            if not isinstance(step, int) or step <= newest:
                raise ValueError(
                    f"step must be an integer above {newest} in {self._store.folder}, not {step!r}. "
                    "Resume from that folder, or choose another."
                )
            progress = {"step": step, "notes": _as_json(dict(notes or {})), "optimizer": groups}
            state.check_finite(self._model)
            state.check_restorable(self._model, self._optimizer)
            if self._group.rank() == 0:
                self._store.remove_partial()
        agree(self._group, {"the step": step, "the notes": progress["notes"]})
        self._saver.start(step, state.collect(self._model, self._optimizer, self._device_type, biases=True), progress)
        if failure := self._saver.finish():
            raise OSError(failure)

    def resume(self) -> tuple[int, dict[str, Any]]:
        """Load the newest intact checkpoint, and return its step and its notes; without one, 0 and no notes."""
        found = self._store.newest_intact(self._group, partial(warn, stacklevel=3))
        if found is None:
            return 0, {}
        path, progress = found
        if len(groups := progress.get("optimizer", ())) != len(self._optimizer.param_groups):
            raise ValueError(f"{path} was not saved by Checkpoints from an optimizer with these parameter groups.")
        state.restore(path, self._model, self._optimizer, self._device_type, biases=True)
        for group, saved in zip(self._optimizer.param_groups, groups, strict=True):
            group.update({name: _like(group.get(name), value) for name, value in saved.items()})
        return progress["step"], progress["notes"]


def _plain(value: object) -> object:
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, Tensor) else value


def _like(current: object, saved: Any) -> object:
    if isinstance(current, Tensor):
        return current.new_tensor(saved)
    return tuple(saved) if isinstance(current, tuple) else saved


def _as_json(notes: dict[str, object]) -> object:
    """JSON would turn a tuple into a list, and a number that is a key into text."""
    try:
        if json.loads(json.dumps(notes)) == notes:
            return notes
    except TypeError:
        pass
    raise ValueError("notes may hold only text, numbers, None, lists, and dicts with text as keys.")
