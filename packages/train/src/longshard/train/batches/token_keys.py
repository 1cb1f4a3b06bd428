"""The keys of a batch that have further values for each token: arguments of the head, and choices to replay."""

from collections.abc import Mapping

import torch
from torch import Tensor

from longshard.dtensor import UserError

FOR_THE_HEAD = {"score_ids": -1, "support_ids": -1, "temperature": 1}
"""These are shifted as the labels are. A document's last token gets the value given here."""
CHOICES = ("selected_keys", "routed_experts")

_DIMENSIONS = {
    "score_ids": ["ids"],
    "support_ids": ["ids"],
    "temperature": [],
    "selected_keys": ["indexers", "key heads", "slots"],
    "routed_experts": ["MoE layers", "experts per token"],
}


def read_token_keys(batch: Mapping[str, object], shape: torch.Size) -> dict[str, Tensor]:
    """Return those that a batch of this `[rows, columns]` has, as `[rows * columns, ...]` on the host."""
    found = {}
    for name, dimensions in _DIMENSIONS.items():
        if (value := batch.get(name)) is None:
            continue
        if not (isinstance(value, Tensor) and value.shape[:2] == shape and value.ndim == 2 + len(dimensions)):
            wanted = ", ".join(map(str, (*shape, *dimensions)))
            given = list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise UserError(f"{name} must be a tensor of [{wanted}], as input_ids is {list(shape)}, not {given}.")
        if name != "temperature" and (value.is_floating_point() or value.dtype == torch.bool):
            raise UserError(f"{name} must hold integers, not {value.dtype}.")
        # Choices are large, and keep their dtype.
        dtype = value.dtype if name in CHOICES else torch.float32 if name == "temperature" else torch.int64
        found[name] = value.detach().to("cpu", dtype).flatten(0, 1)
    return found


def check_head_values(values: Mapping[str, Tensor], labels: Tensor | None) -> None:
    """Check the real tokens' arguments of the head. A negative label stands for none."""
    if (temperature := values.get("temperature")) is not None and not temperature.clamp_min(0).log().isfinite().all():
        raise UserError("Every real token's temperature must be finite and above 0.")
    for name in ("score_ids", "support_ids"):
        if name in values and (values[name] < -1).any():
            raise UserError(f"{name} must hold token ids, or -1 in unused places.")
    if (support := values.get("support_ids")) is not None and labels is not None:
        is_outside = (labels >= 0) & (support >= 0).any(1) & (support != labels[:, None]).all(1)
        if is_outside.any():
            raise UserError(
                f"The label {int(labels[is_outside][0])} is not among its support_ids. Give them the same column."
            )
