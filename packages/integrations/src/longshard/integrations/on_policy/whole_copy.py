"""Generate with a whole copy of the model, and keep its choices for training to replay."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from longshard.models import ChoiceRecorder, spec_of

Record = dict[str, Tensor]
"""One row's `input_ids` and its choices, `[tokens, ...]` on the host, without padding."""


class WholeCopy:
    """Stands in for the model while TRL generates one batch of answers, which may take several turns.

    Args:
        gather: Makes the copy. It is called at the first turn, which all data ranks reach together.
        records: Whether to record the choices.
    """

    def __init__(self, gather: Callable[[], PreTrainedModel], records: bool) -> None:
        self._gather, self._records = gather, records
        self._model: PreTrainedModel | None = None
        self._rows: list[Record] = []
        self._turns = 0

    def generate(self, input_ids: Tensor, attention_mask: Tensor, generation_config: Any) -> Tensor:
        """Do what transformers' `generate` does, for prompts `[rows, columns]` that are padded on the left."""
        model = self._model = self._gather() if self._model is None else self._model
        spec, padding = spec_of(model.config), attention_mask.int().argmax(1)
        # MiniMax-M3 takes padding only in whole blocks. So rows run together that have the same remainder, without it.
        remainders = padding % (1 if spec.stores_indexers_apart else spec.sizes(model.config).block_size or 1)
        results, records = dict[int, Tensor](), dict[int, Record]()
        for remainder in remainders.unique().tolist():
            rows = (remainders == remainder).nonzero()[:, 0]
            prompts = {"input_ids": input_ids[rows, remainder:], "attention_mask": attention_mask[rows, remainder:]}
            with ChoiceRecorder(model) if self._records else nullcontext() as recorder:
                ids: Tensor = model.generate(**prompts, generation_config=generation_config)  # type: ignore[operator]
            found = {"input_ids": ids.to("cpu", copy=True), **recorder.choices(ids)} if recorder else {}
            for number, row in enumerate(rows.tolist()):
                results[row] = torch.cat([input_ids[row, :remainder], ids[number]])
                records[row] = {name: each[number, int(padding[row]) - remainder :] for name, each in found.items()}
        if self._records:
            self._add_turn([records[row] for row in range(len(input_ids))])
        width, filler = max(map(len, results.values())), generation_config.pad_token_id
        return torch.stack([pad(results[row], (0, width - len(results[row])), value=filler) for row in sorted(results)])

    def _add_turn(self, records: list[Record]) -> None:
        """Continue the rows. An earlier answer keeps the choices that sampled it, not those of reading it again."""
        self._turns += 1
        waiting = list(range(len(self._rows)))
        for record in records if waiting else ():
            waiting.remove(row := max(waiting, key=lambda row: _shared_tokens(self._rows[row], record["input_ids"])))
            sampled = max(0, _shared_tokens(self._rows[row], record["input_ids"]) - 1)
            for name, earlier in self._rows[row].items():
                record[name][:sampled] = earlier[:sampled]
            self._rows[row] = record
        self._rows = self._rows or records

    def records_of(self, rows: Sequence[Sequence[int]]) -> list[Record]:
        """Return the record of each finished row of tokens, or none if nothing was recorded."""
        found = []
        for own, tokens in zip(self._rows, map(torch.tensor, rows), strict=False):
            # Rows with equal first turns may have changed places.
            best = own if self._turns == 1 else max(self._rows, key=lambda record: _shared_tokens(record, tokens))
            found.append({name: each[: _shared_tokens(best, tokens)].clone() for name, each in best.items()})
        return found

    def close(self) -> None:
        """Free the copy's weights now. Its reference cycles would keep them until a garbage collection."""
        if self._model is not None:
            torch.nn.Module.to(self._model, "meta")


def as_batch(records: Sequence[Record], input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
    """Lay the rows' choices out as a batch's keys. They hold only as far as a row has the recorded tokens."""
    ids, real = input_ids.cpu(), attention_mask.cpu().bool()
    batch = {}
    for name in records[0].keys() - {"input_ids"} if records else ():
        dtype = reduce(torch.promote_types, (record[name].dtype for record in records))
        batch[name] = torch.full((*ids.shape, *records[0][name].shape[1:]), -1, dtype=dtype, device="cpu")
        for row, record in zip(range(len(ids)), records, strict=False):
            columns = real[row].nonzero()[: _shared_tokens(record, ids[row, real[row]]), 0]
            batch[name][row, columns] = record[name][: len(columns)].to(dtype)
    return batch


def _shared_tokens(record: Record, tokens: Tensor) -> int:
    """Count the tokens at the start of a row that are the record's."""
    count = min(len(tokens), len(record["input_ids"]))
    return int((record["input_ids"][:count] == tokens[:count]).cumprod(0).sum())
