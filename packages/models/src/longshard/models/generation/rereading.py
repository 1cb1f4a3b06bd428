"""Make a model repeat its choices when it reads its earlier answers again, as each later turn of a dialogue does."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel
from typing_extensions import override

from longshard.moe.internal import choosing

from .recording import EXPERTS, KEYS, ChoiceRecorder, ascending


class TurnRecorder(ChoiceRecorder):
    """Records one turn. Training replays one choice for each token, so all turns must have made that one.

    Args:
        model: As for `ChoiceRecorder`.
        earlier: The choices that the prompts' tokens have had before, as `choices` returns them. They are not checked.
    """

    def __init__(self, model: PreTrainedModel, earlier: Mapping[str, Tensor]) -> None:
        super().__init__(model)
        self._earlier, self._routing = earlier, self._hooks.enter_context(ExitStack())

    def repeat_rows(self, rows: Tensor) -> None:
        """Follow a cache whose `reorder_cache` has got these rows, after it has read the prompts."""
        self._calls = [(first, {name: each[rows] for name, each in call.items()}) for first, call in self._calls]
        self._earlier = {name: each[rows] for name, each in self._earlier.items()}

    @override
    def _begin(self, *call: Any) -> None:
        super()._begin(*call)
        for number, router in enumerate(layer.moe.router for layer in self._layers if layer.moe is not None):
            if (given := self._given(EXPERTS, number)) is not None:
                self._routing.enter_context(choosing(router, given.flatten(0, 1), self._sizes.experts))

    @override
    def _end(self, *call: object) -> None:
        self._routing.close()
        super()._end(*call)

    @override
    def _read_added_indexer(self, rows: Tensor | None, cached: int) -> None:
        if rows is not None:
            self._write_keys(rows[..., : self._shapes[KEYS][2], None], self._first + self._ids.shape[1] - cached)
        super()._read_added_indexer(rows, cached)

    @override
    def _read_indexer(self, indexer: nn.Module, args: object, result: Any) -> None:
        sizes = self._sizes
        if sizes.block_size:  # transformers lists the blocks, and for its own attention their visible tokens
            blocks, tokens = (each.transpose(1, 2) for each in result)
            if self._write_keys(tokens := tokens.unflatten(3, (-1, sizes.block_size))):
                own_columns = self._first + torch.arange(tokens.shape[1], device=tokens.device)
                tokens.masked_fill_(tokens > own_columns[:, None, None, None], -1)
                blocks.copy_(tokens[..., 0] // sizes.block_size)
        elif result.shape[2] >= sizes.topk:
            self._write_keys(result[:, :, None, : sizes.topk].unflatten(3, (-1, sizes.keys_per_choice)))
        super()._read_indexer(indexer, args, result)

    def _write_keys(self, columns: Tensor, dropped: int = 0) -> bool:
        """Overwrite the selected units' columns, `[rows, new tokens, key heads, slots, the first few of a unit]`."""
        given = self._given(KEYS, len(self._found[KEYS]))
        if given is None or given.shape[3] != columns.shape[3]:  # with fewer keys than slots, nothing is chosen
            return False
        numbers, sizes = ascending(given)[..., None], self._sizes
        start = 0 if sizes.index_rate > 1 else self._padding.view(-1, 1, 1, 1, 1) - dropped
        wanted = start + numbers * sizes.keys_per_choice + torch.arange(columns.shape[4], device=columns.device)
        columns.copy_(torch.where(numbers[..., :1, :] < 0, columns, wanted.masked_fill_(numbers < 0, -1)))
        return True

    def _given(self, name: str, layer: int) -> Tensor | None:
        """Return a layer's earlier choices for the tokens of this call, if they lie in the prompts."""
        if name not in self._earlier or self._first >= self._earlier[name].shape[1]:
            return None
        given = self._earlier[name][:, self._first : self._first + self._ids.shape[1], layer]
        missing = self._ids.shape[1] - given.shape[1]
        return pad(given.to(self._ids.device).long(), (0, 0) * (given.ndim - 2) + (0, missing), value=-1)
