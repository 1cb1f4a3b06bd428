"""An endless, shuffled stream of packed sequences, each a pure function of its number."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from .bins import fill_in_order, fill_tightly
from .corpus import Corpus
from .errors import DataError


class Slice(NamedTuple):
    """The tokens `start` to `stop` of one of a corpus's documents."""

    corpus: Corpus
    document: int
    start: int
    stop: int


class SequenceStream(ABC):
    """An endless stream of numbered sequences. A sequence depends only on its number, so any rank can read any.

    Attributes:
        per_epoch: The number of sequences that hold all of the data once.
    """

    per_epoch: int

    def batch(self, numbers: Iterable[int]) -> dict[str, Tensor]:
        """Join sequences into one row, as transformers' `DataCollatorWithFlattening` would.

        Args:
            numbers: The sequences' numbers in the stream. There may be none.

        Returns:
            `input_ids` and unshifted `labels`, `[1, tokens]` each, and the documents' bounds `cu_seq_lens_q`,
            `[documents + 1]`.
        """
        documents = [each.corpus.read(each.document, each.start, each.stop) for each in self._all_slices(numbers)]
        input_ids, labels = torch.from_numpy(np.concatenate([np.empty((2, 0), np.int64), *documents], 1))[:, None]
        bounds = torch.tensor([0, *(len(ids) for ids, _ in documents)]).cumsum(0)
        return {"input_ids": input_ids, "labels": labels, "cu_seq_lens_q": bounds}

    def document_lengths(self, numbers: Iterable[int]) -> list[int]:
        """Measure sequences without reading their tokens.

        Args:
            numbers: The sequences' numbers in the stream.

        Returns:
            The length of each document that `batch(numbers)` holds.
        """
        return [each.stop - each.start for each in self._all_slices(numbers)]

    @abstractmethod
    def slices(self, number: int) -> list[Slice]:
        """Find what a sequence consists of.

        Args:
            number: The sequence's number in the stream.

        Returns:
            Its slices of documents, in order.
        """

    @abstractmethod
    def epochs(self, sequences: int) -> list[float]:
        """Count how often the beginning of the stream goes through its data.

        Args:
            sequences: The number of sequences, from the stream's start.

        Returns:
            The epochs of each of the stream's corpora, with their fractions.
        """

    def _all_slices(self, numbers: Iterable[int]) -> Iterator[Slice]:
        return (each for number in numbers for each in self.slices(number))


class PackedSequences(SequenceStream):
    """Sequences of at most `length` tokens. Each epoch holds every token once, in a new order.

    The rest of a document that is cut counts as a new document. A document with a prompt is never cut.

    Args:
        corpus: The documents.
        length: The most tokens in a sequence.
        seed: The seed of the order.

    Attributes:
        tokens: The number of tokens in an epoch.

    Raises:
        DataError: If a document with a prompt is longer than `length`.
    """

    def __init__(self, corpus: Corpus, length: int, seed: int) -> None:
        prompted = corpus.lengths[corpus.prompted]
        if too_long := int((prompted > length).sum()):
            raise DataError(
                f"{too_long:,} chats or labelled rows have more than --seq-len {length} tokens, and a cut would "
                f"separate an answer from its prompt. Raise --seq-len to {prompted.max()}, or take them out."
            )
        self._corpus, self._length, self._seed = corpus, length, seed
        self._epoch = -1
        self.tokens = int(corpus.lengths.sum())
        # Unlike numpy's newer generators, `RandomState` gives the same stream in every release.
        self.per_epoch = self._group(np.random.RandomState(seed))

    @override
    def slices(self, number: int) -> list[Slice]:
        corpus, spans = self._corpus, self._spans(self._sequence(number))
        return [Slice(corpus, index, start, min(stop, int(corpus.lengths[index]))) for index, start, stop in spans]

    @override
    def epochs(self, sequences: int) -> list[float]:
        return [sequences / self.per_epoch]

    def _sequence(self, number: int) -> int:
        epoch, position = divmod(number, self.per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._shuffle(np.random.RandomState([self._seed, epoch]))
        return int(self._order[position])

    def _shuffle(self, random: np.random.RandomState) -> None:
        self._order = random.permutation(self.per_epoch)

    @abstractmethod
    def _group(self, random: np.random.RandomState) -> int:
        """Prepare what all epochs share, and return the number of sequences in each."""

    @abstractmethod
    def _spans(self, sequence: int) -> Iterator[tuple[int, int, int]]:
        """Yield each document of one of this epoch's sequences, with a start and a stop that may be past its end."""


class WholeSequences(PackedSequences):
    """Packing that keeps a document whole if it fits. The arguments are those of `PackedSequences`.

    A longer document is cut every `length` tokens from its start. The pieces are grouped once, into sequences that are
    nearly full. Each epoch shuffles the sequences.
    """

    def _group(self, random: np.random.RandomState) -> int:
        lengths, length = self._corpus.lengths, self._length
        counts = -(-lengths // length)
        self._first_pieces = np.cumsum(np.insert(counts, 0, 0))
        sizes = np.full(self._first_pieces[-1], length)
        sizes[self._first_pieces[1:] - 1] = lengths - (counts - 1) * length
        shuffled = random.permutation(len(sizes))
        order, self._groups = fill_tightly(sizes[shuffled], length)
        self._pieces = shuffled[order]
        return len(self._groups) - 1

    def _spans(self, sequence: int) -> Iterator[tuple[int, int, int]]:
        pieces = self._pieces[self._groups[sequence] : self._groups[sequence + 1]]
        documents = self._first_pieces.searchsorted(pieces, "right") - 1
        starts = (pieces - self._first_pieces[documents]) * self._length
        return zip(documents.tolist(), starts.tolist(), (starts + self._length).tolist(), strict=True)


class CutSequences(PackedSequences):
    """Packing that fills every sequence, and cuts text anywhere. The arguments are those of `PackedSequences`.

    Each epoch lays the documents end to end in a new order, cuts them every `length` tokens, and shuffles the
    sequences. Documents with a prompt fill sequences of their own, which are shuffled among the others. Stored runs
    depend on exactly this order.
    """

    def _group(self, random: np.random.RandomState) -> int:
        corpus = self._corpus
        self._prompted = random.permutation(np.flatnonzero(corpus.prompted))
        self._groups = fill_in_order(corpus.lengths[self._prompted], self._length)
        self._cuts = -(-int(corpus.lengths[~corpus.prompted].sum()) // self._length)
        return self._cuts + len(self._groups) - 1

    def _shuffle(self, random: np.random.RandomState) -> None:
        self._documents = random.permutation(np.flatnonzero(~self._corpus.prompted))
        self._bounds = np.cumsum(np.insert(self._corpus.lengths[self._documents], 0, 0))
        super()._shuffle(random)

    def _spans(self, sequence: int) -> Iterator[tuple[int, int, int]]:
        if (group := sequence - self._cuts) >= 0:
            for document in self._prompted[self._groups[group] : self._groups[group + 1]]:
                yield int(document), 0, self._length
            return
        start = sequence * self._length
        stop = min(start + self._length, int(self._bounds[-1]))
        for slot in range(self._bounds.searchsorted(start, "right") - 1, self._bounds.searchsorted(stop)):
            first = int(self._bounds[slot])
            yield int(self._documents[slot]), max(0, start - first), stop - first
