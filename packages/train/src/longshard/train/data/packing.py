"""An endless, shuffled stream of packed sequences, each a pure function of its number."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from .corpus import Corpus


class PackedSequences:
    """Each epoch lays the documents end to end in a new order, cuts them every `length` tokens, and shuffles the cuts.

    Every token comes once an epoch, so one sequence of each may be short. A document that is cut goes on as a new one.
    """

    def __init__(self, corpus: Corpus, length: int, seed: int) -> None:
        self._corpus = corpus
        self._length = length
        self._seed = seed
        self.per_epoch = -(-int(corpus.lengths.sum()) // length)
        self._shuffle(0)

    def batch(self, numbers: Iterable[int]) -> dict[str, Tensor]:
        """The sequences as one row, as `DataCollatorWithFlattening` would give them. It may be empty."""
        pieces = [piece for number in numbers for piece in self._pieces(number)]
        input_ids = torch.cat([torch.empty(0, dtype=torch.int64), *pieces])[None]
        bounds = torch.tensor([0, *map(len, pieces)]).cumsum(0)
        return {"input_ids": input_ids, "labels": input_ids, "cu_seq_lens_q": bounds}

    def _shuffle(self, epoch: int) -> None:
        # Unlike numpy's newer generators, this one gives the same stream in every release.
        random = np.random.RandomState([self._seed, epoch])
        self._epoch = epoch
        self._documents = random.permutation(len(self._corpus.lengths))
        self._bounds = np.cumsum(np.insert(self._corpus.lengths[self._documents], 0, 0))
        self._cuts = random.permutation(self.per_epoch)

    def _pieces(self, number: int) -> Iterator[Tensor]:
        epoch, place = divmod(number, self.per_epoch)
        if epoch != self._epoch:
            self._shuffle(epoch)
        start = int(self._cuts[place]) * self._length
        stop = min(start + self._length, int(self._bounds[-1]))
        for slot in range(self._bounds.searchsorted(start, "right") - 1, self._bounds.searchsorted(stop)):
            first = int(self._bounds[slot])
            tokens = self._corpus.tokens(int(self._documents[slot]), max(0, start - first), stop - first)
            yield torch.from_numpy(tokens.astype(np.int64))
