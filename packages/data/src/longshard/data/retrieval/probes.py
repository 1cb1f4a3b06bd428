"""Documents that test retrieval: text with facts planted at known depths, and then questions about them."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from ..corpus import Corpus
from ..errors import DataError
from ..texts import TextEncoder
from .facts import Kind, Puzzle, Task, puzzles

DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
"""Where the facts stand, as shares of the text before the questions."""
_CELLS = len(Kind) * len(DEPTHS)
_STRIDE = 7
"""How many cells later the next sample begins. It shares no factor with their number."""
_REQUEST = "\n\nRepeat the facts that are hidden in the text above, one on each line."
_TEXT = "<the text>"
"""Stands for the text while a chat template is rendered."""


class Question(NamedTuple):
    """One question of a `Probe`."""

    kind: Kind
    depth: float
    answer: range
    """The positions of the answer's tokens."""


class Probe(NamedTuple):
    """One document. The answers are filled in, so that a single forward pass scores them all."""

    task: Task
    input_ids: NDArray[np.int64]
    """`[length]`."""
    questions: list[Question]


class _Encoded(NamedTuple):
    """A `Puzzle` as tokens."""

    question: list[int]
    answer: range
    fact: list[int]
    others: list[list[int]]

    @property
    def size(self) -> int:
        return len(self.question) + len(self.fact) + sum(map(len, self.others))


class RetrievalProbes:
    """Makes documents that test whether a model finds facts in its context.

    Args:
        corpus: The text to hide the facts in. Its documents are joined, and repeated if they are too short.
        tokenizer: The tokenizer of `corpus`.
        chat: Whether to put the text in a user's turn of the tokenizer's chat template, and the answers in the
            assistant's.
        chat_template_kwargs: Variables for the template.

    Raises:
        DataError: If the template fails, or does not write a user's message exactly once.
    """

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: PreTrainedTokenizerBase,
        *,
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._corpus, self._encoder = corpus, TextEncoder(tokenizer, Counter())
        self._control_tokens = list(tokenizer.added_tokens_decoder)
        self._before, self._between = self._encoder.prefix, self._encode("\n\n")
        if chat:
            before, after = _around_a_message(tokenizer, chat_template_kwargs or {})
            self._before, self._between = before, self._encode(_REQUEST) + after

    def probe(self, task: Task, length: int, sample: int = 0) -> Probe:
        """Make one document.

        It asks one question of each kind for `Task.ONE_KEY`, and otherwise one of each kind at each depth. If the facts
        and questions would fill over half of it, it asks fewer, and each sample chooses others.

        Args:
            task: What makes the facts hard to find.
            length: The document's number of tokens.
            sample: Which of the many such documents to make. The same arguments always give the same one.

        Returns:
            The document, and where its answers are.

        Raises:
            DataError: If not even one question fits into `length` tokens, or the corpus has only special tokens.
        """
        random = np.random.RandomState([list(Task).index(task), length, sample])
        room = length - len(self._before) - len(self._between)
        # Three kinds and five depths have no common factor, so any 15 cells in a row hold every pair once.
        count = len(Kind) if task is Task.ONE_KEY else _CELLS
        first = sample * (len(Kind) if task is Task.ONE_KEY else _STRIDE)
        cells = range(first, first + count)
        kinds = [list(Kind)[cell % len(Kind)] for cell in cells]
        depths = [DEPTHS[cell % len(DEPTHS)] for cell in cells]
        encoded = [self._encode_puzzle(puzzle) for puzzle in puzzles(task, kinds, random)]
        fitting = sum(size <= room // 2 for size in itertools.accumulate(each.size for each in encoded))
        if not fitting:
            shortest = length - room + 2 * encoded[0].size
            raise DataError(f"A retrieval test needs about {shortest} tokens of context, and {length} are too few.")
        encoded = encoded[:fitting]

        lines = [(depth, each.fact) for depth, each in zip(depths, encoded, strict=False)]
        lines += [(random.uniform(), other) for each in encoded for other in each.others]
        text = self._text(room - sum(each.size for each in encoded), random)
        tokens, questions = [*self._before, *_planted(text, lines, random), *self._between], []
        for number in random.permutation(fitting):
            answer = encoded[number].answer
            positions = range(len(tokens) + answer.start, len(tokens) + answer.stop)
            questions.append(Question(kinds[number], depths[number], positions))
            tokens += encoded[number].question
        return Probe(task, np.array(tokens, np.int64), questions)

    def _encode(self, text: str) -> list[int]:
        return self._encoder.ids([text])[0]

    def _encode_puzzle(self, puzzle: Puzzle) -> _Encoded:
        lead, value, _ = puzzle.question
        question = self._encode(f"{puzzle.question}\n")
        # A token that spans an edge of the value, such as a word with its space, counts as part of the answer.
        start = _shared_prefix(self._encode(lead), question)
        stop = len(self._encode(lead + value))
        fact, *others = (self._encode(f"\n{line}\n") for line in (puzzle.fact, *puzzle.others))
        return _Encoded(question, range(start, stop), fact, others)

    def _text(self, length: int, random: np.random.RandomState) -> list[int]:
        """Join documents into one text. The tokens that end a document or a turn would tell the model to forget it."""
        text: list[int] = []
        while len(text) < length:
            before = len(text)
            for document in random.permutation(len(self._corpus.lengths)):
                size, missing = int(self._corpus.lengths[document]), length - len(text)
                start = random.randint(max(1, size - missing))
                ids = self._corpus.read(document, start, start + missing)[0]
                text += ids[~np.isin(ids, self._control_tokens)].tolist()
                if len(text) == length:
                    break
            if len(text) == before:
                raise DataError("The data has only special tokens, and no text to hide facts in.")
        return text


def _planted(text: list[int], lines: list[tuple[float, list[int]]], random: np.random.RandomState) -> list[int]:
    """Insert each line near its depth. Lines of one depth are spread a little, so that text stands between them."""
    places = [round(len(text) * np.clip(depth + random.uniform(-0.05, 0.05), 0, 1)) for depth, _ in lines]
    planted, done = [], 0
    for place, (_, line) in sorted(zip(places, lines, strict=True)):
        planted += text[done:place] + line
        done = place
    return planted + text[done:]


def _shared_prefix(first: list[int], second: list[int]) -> int:
    return next((n for n, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), len(first))


def _around_a_message(tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """Return the tokens before a user's message, and those between it and the assistant's answer."""
    messages = [{"role": "user", "content": _TEXT}]
    try:
        rendered = str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **variables))
    except (TemplateError, ValueError, TypeError) as error:
        raise DataError(f"The chat template fails on a single message from the user: {error}") from error
    if rendered.count(_TEXT) != 1:
        raise DataError("The chat template does not write a user's message exactly once.")
    before, after = tokenizer(rendered.split(_TEXT), add_special_tokens=False)["input_ids"]
    return before, after
