"""Lookups that are planted in the warm-up's text, where only the indexers train.

A few heads find earlier mentions of a token, and ordinary text seldom needs them over long distances. An indexer that
imitates attention on such text alone leaves them out. Lookups make those heads work, and gaps in the positions show
them distances that the sequence is too short for. The lines are made of random tokens, so they suit any language.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from typing_extensions import override

from ..packing import SequenceStream, Slice
from ..token_ids import IGNORED_LABEL

_SHARE = 0.5
"""At most this share of a document's tokens gives way to lookups."""
_SHORTEST = 64
"""A shorter document gets no lookups."""
_GAPS = 3
"""The number of places in a document where the positions jump."""
_SMALL_ALPHABET = 12
"""If values have so few different tokens, the token before a value's next one does not suffice to find it."""

Tokens = NDArray[np.int64]


class WithLookups(SequenceStream):
    """A stream with lookups planted in its documents, and with gaps in their positions.

    Use it only in stage `dense`, so that the model's own weights never train on generated text. Each document keeps its
    length, so up to half of its text is dropped from its end. The planted tokens have no labels.

    Args:
        sequences: The stream to plant them in.
        tokenizer: The model's tokenizer. Its special tokens are never made up.
        vocabulary: The number of token ids that the model has.
        positions: The model's context. The gaps spread each document over up to this many positions.
        seed: The seed of the lookups and the gaps. Besides it, a sequence depends only on its number.
    """

    def __init__(
        self,
        sequences: SequenceStream,
        tokenizer: PreTrainedTokenizerBase,
        *,
        vocabulary: int,
        positions: int,
        seed: int = 0,
    ) -> None:
        self._sequences, self._positions, self._seed = sequences, positions, seed
        self.per_epoch = sequences.per_epoch
        ids = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.added_tokens_decoder))
        self._tokens: Tokens = np.array([each for each in ids if each < vocabulary])
        texts = tokenizer.batch_decode(self._tokens[:, None].tolist())
        is_character = [len(text) == 1 and text.isascii() and text.isprintable() for text in texts]
        self._characters = self._tokens[is_character] if any(is_character) else self._tokens
        self._newline = [each for each in tokenizer.encode("\n", add_special_tokens=False)[-1:] if each < vocabulary]

    @override
    def batch(self, numbers: Iterable[int]) -> dict[str, Tensor]:
        """Join sequences into one row.

        Args:
            numbers: The sequences' numbers in the stream. There may be none.

        Returns:
            What `SequenceStream.batch` returns, and `position_ids`, `[1, tokens]`.
        """
        documents = []
        for number in numbers:
            random = np.random.RandomState([self._seed, number])
            for each in self.slices(number):
                tokens = np.stack(each.corpus.read(each.document, each.start, each.stop))
                tokens = self._with_lookups(tokens, random) if tokens.shape[1] >= _SHORTEST else tokens
                documents.append(np.vstack([tokens, self._spread_positions(tokens.shape[1], random)]))
        ids, labels, positions = torch.from_numpy(np.concatenate([np.empty((3, 0), np.int64), *documents], 1))[:, None]
        bounds = torch.tensor([0, *(document.shape[1] for document in documents)]).cumsum(0)
        return {"input_ids": ids, "labels": labels, "position_ids": positions, "cu_seq_lens_q": bounds}

    @override
    def slices(self, number: int) -> list[Slice]:
        return self._sequences.slices(number)

    @override
    def epochs(self, sequences: int) -> list[float]:
        return self._sequences.epochs(sequences)

    def _with_lookups(self, document: Tokens, random: np.random.RandomState) -> Tokens:
        """Insert each line twice into a document, given as its ids and its labels, `[2, tokens]`."""
        length, lines, places = document.shape[1], list[list[int]](), list[float]()
        room = int(_SHARE * length)
        for line in self._lines(document[0], random):
            if (room := room - 2 * len(line)) < 0:
                break
            first, second = np.sort(random.uniform(size=2))
            lines += [line, line]
            places += [0.7 * first, 0.3 + 0.7 * second]  # far apart
        planted = np.array([each for line in lines for each in line], np.int64)
        kept = length - len(planted)
        # The first token stays first, because attention treats it unlike any other.
        columns = np.repeat([1 + int(place * (kept - 1)) for place in places], [len(line) for line in lines])
        unlabelled = np.stack([planted, np.full_like(planted, IGNORED_LABEL)])
        return np.insert(document[:, :kept], columns.astype(np.int64), unlabelled, 1)

    def _lines(self, text: Tokens, random: np.random.RandomState) -> Iterator[list[int]]:
        """Yield the lines of endless small tables. A table's lines differ only in a key of two tokens, and a value."""

        def phrase(length: int) -> list[int]:
            start = random.randint(len(text) - length)
            return list(text[start : start + length])

        while True:
            few, characters = (random.choice(pool, _SMALL_ALPHABET) for pool in (self._tokens, self._characters))
            alphabet = (self._tokens, few, characters, text)[random.randint(4)]
            lead, link = phrase(random.randint(4)), phrase(random.randint(1, 3))
            families = random.choice(self._tokens, 4)
            for _ in range(random.randint(2, 6)):
                key = [random.choice(families), random.choice(self._tokens)]
                value = random.choice(alphabet, random.randint(3, 9))
                yield [*self._newline, *lead, *key, *link, *value, *self._newline]

    def _spread_positions(self, length: int, random: np.random.RandomState) -> Tokens:
        places = np.sort(random.randint(1, max(2, length), _GAPS))
        shifts = np.sort(random.randint(max(0, self._positions - length) + 1, size=_GAPS))
        steps = np.arange(length)
        return steps + np.insert(shifts, 0, 0)[places.searchsorted(steps, "right")]
