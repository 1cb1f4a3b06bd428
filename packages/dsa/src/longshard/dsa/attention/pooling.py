"""Pool groups of tokens into entries, on the rank that holds each group's last token."""

from collections.abc import Callable

import torch
from torch import Tensor

from longshard.collectives import start_fetch
from longshard.dtensor import SequenceLayout, UserError, to_device

from .patterns import KeyPattern, PatternPlans


class Pooling:
    """Fetches the halo of a rank's groups, and pools them. One serves all layers with the same layout and pattern."""

    def __init__(self, layout: SequenceLayout, pattern: KeyPattern) -> None:
        self.plans = PatternPlans(layout.assignment, pattern)
        self._mesh, self._rows_of_a_token = layout.mesh, 1 + pattern.overlap
        rows, self._positions = self.plans.groups(layout.mesh.get_local_rank())
        # A token has a row for each entry that pools it. Its position in the span says which row to take.
        place = torch.arange(pattern.span, device="cpu") // max(1, pattern.rate)
        self._group_rows = rows * self._rows_of_a_token + place
        self._on_device: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def start(self, rows: Tensor, pool: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], Tensor]:
        """Start to fetch the halo of `rows`. Return a function that waits for it and pools this rank's entries."""
        if rows.ndim != 4 or rows.shape[2] != self._rows_of_a_token:
            raise UserError(f"Rows to be pooled must be [B, S, {self._rows_of_a_token}, W], not {list(rows.shape)}.")
        pending, device = start_fetch([rows], self.plans.halo, self._mesh, dim=1), rows.device
        if device not in self._on_device:
            with torch.inference_mode(False):  # a later call with this layout may save them for backward
                device_rows = to_device(self._group_rows.flatten().clone(), device)
                self._on_device[device] = device_rows, to_device(self._positions.clone(), device)
        group_rows, positions = self._on_device[device]

        def pooled() -> Tensor:
            groups = pending.wait()[0].flatten(1, 2).index_select(1, group_rows)
            return pool(groups.unflatten(1, self._group_rows.shape), positions)

        return pooled
