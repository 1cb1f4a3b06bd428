"""Generate with a whole copy of the model, and keep its choices for training to replay."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, PreTrainedModel

from longshard.models import spec_of
from longshard.models.internal import generate_answers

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
        """The records of the turns so far, sorted by their tokens."""

    def generate(self, input_ids: Tensor, attention_mask: Tensor, generation_config: GenerationConfig) -> Tensor:
        """Do what transformers' `generate` does, for prompts `[rows, columns]` that are padded on the left."""
        model = self._model = self._gather() if self._model is None else self._model
        spec, padding = spec_of(model.config), attention_mask.int().argmax(1)
        # MiniMax-M3 takes padding only in whole blocks. So rows run together that have the same remainder, without it.
        remainders = padding % (1 if spec.stores_indexers_apart else spec.sizes(model.config).block_size or 1)
        results: dict[int, Tensor] = {}
        for remainder in remainders.unique().tolist():
            rows = (remainders == remainder).nonzero()[:, 0]
            answered = self._answer(
                model, input_ids[rows, remainder:], attention_mask[rows, remainder:], generation_config
            )
            results |= zip(rows.tolist(), torch.cat([input_ids[rows, :remainder], answered], 1), strict=True)
        return pad_sequence([results[row] for row in sorted(results)], True, generation_config.pad_token_id)

    def _answer(self, model: PreTrainedModel, ids: Tensor, mask: Tensor, settings: GenerationConfig) -> Tensor:
        if not self._records:
            return generate_answers(model, ids, mask, settings, None)[0]
        starts = mask.int().argmax(1).tolist()
        prompts = [row[start:] for row, start in zip(ids.tolist(), starts, strict=True)]
        answered, choices = generate_answers(model, ids, mask, settings, as_batch(self.records_of(prompts), ids, mask))
        continued = {
            place
            for place, shared in self._closest(prompts)
            if (self._rows[place]["input_ids"][shared:] == settings.pad_token_id).all()
        }
        self._rows = [record for place, record in enumerate(self._rows) if place not in continued]
        found = {"input_ids": answered.cpu(), **choices}
        self._rows += [
            {name: each[row, start:].clone() for name, each in found.items()} for row, start in enumerate(starts)
        ]
        self._rows.sort(key=_tokens)
        return answered

    def records_of(self, rows: Sequence[list[int]]) -> list[Record]:
        """Return the record of each row of tokens, as far as it has one, or none if nothing was recorded."""
        return [
            {name: each[:shared] for name, each in self._rows[place].items()} for place, shared in self._closest(rows)
        ]

    def _closest(self, rows: Sequence[list[int]]) -> Iterator[tuple[int, int]]:
        """Yield the place of the record that shares the longest beginning with each row, and that length."""
        for row in rows if self._rows else ():
            after, tokens = bisect(self._rows, row, key=_tokens), torch.tensor(row, device="cpu")
            neighbours = range(max(0, after - 1), min(after + 1, len(self._rows)))
            yield max(((place, _shared_tokens(self._rows[place], tokens)) for place in neighbours), key=itemgetter(1))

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


def _tokens(record: Record) -> list[int]:
    return record["input_ids"].tolist()


def _shared_tokens(record: Record, tokens: Tensor) -> int:
    """Count the tokens at the start of a row that are the record's."""
    count = min(len(tokens), len(record["input_ids"]))
    return int((record["input_ids"][:count] == tokens[:count]).cumprod(0).sum())
