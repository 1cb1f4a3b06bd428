"""Tokenized documents, kept on disk and mapped into memory."""

import datetime
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from .cache import cached_blocks
from .errors import DataError
from .sources import Source
from .token_ids import IGNORED_LABEL


class Corpus:
    """The tokenized documents of some sources.

    Args:
        sources: The files and data sets, as `find_sources` gives them.
        column: The column that holds a row's document, or `None` for one of the usual names.
        tokenizer: A Hugging Face tokenizer. For chats, it needs a chat template.
        chat_template_kwargs: Variables for the template. A row's column of this name overrides them.
        held_out: A corpus whose documents are left out of this one.
        date: The date for a chat template that writes one. The default is that of `held_out`, or else today's.
        legacy: Whether to read the sources as longshard did before runs recorded a date, so that such a run can resume.
            A template then keeps the date on which the sources were first cached.

    Attributes:
        date: The date that the chat template is given.
        lengths: The number of tokens in each document, `[documents]`.
        prompted: Whether each document has tokens without labels, `[documents]`. Such a document is never cut, because
            an answer would lose its prompt.
        largest_id: The largest token id.
        labels: The number of tokens that are predicted, if no document is cut.
        digest: A hash of the tokens and their labels, which does not depend on where their files are.
        notes: Phrases that say what was left out of the sources, or changed.

    Raises:
        DataError: If a source cannot be read, or no document is left.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        column: str | None,
        tokenizer: PreTrainedTokenizerBase,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        held_out: "Corpus | None" = None,
        date: datetime.date | None = None,
        legacy: bool = False,
    ) -> None:
        self.date: datetime.date = date or (held_out.date if held_out else datetime.date.today())
        variables = dict(chat_template_kwargs or {})
        self._table = table = cached_blocks(sources, column, tokenizer, variables, self.date, legacy=legacy)
        lengths = self._per_document("lengths")
        kept = (
            ~np.isin(self._per_document("hashes"), held_out._per_document("hashes"))
            if held_out
            else np.ones(len(lengths), bool)
        )
        if not kept.any():
            raise DataError("All of --data is in --eval-data too, which leaves nothing to train on.")
        labels = self._per_document("labels")[kept]

        self.lengths: NDArray[np.int64] = lengths[kept]
        self.prompted: NDArray[np.bool_] = labels < self.lengths - 1
        self.largest_id = int(table["largest"].to_numpy().max())
        self.labels = int(labels.sum())
        self.digest = hashlib.sha256(self._per_document("checksums")[kept].tobytes()).hexdigest()
        counts = json.loads(table["notes"][-1].as_py()) | {"documents are held out, and not trained": (~kept).sum()}
        self.notes = [f"{count:,} {what}" for what, count in counts.items() if count]
        self._blocks = table["tokens"]
        self._block_starts = np.cumsum(np.insert(table["size"].to_numpy(), 0, 0))
        self._starts = (np.cumsum(lengths) - lengths)[kept]

    def read(self, document: int, start: int, stop: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Read a slice of a document.

        Args:
            document: The document's index in `lengths`.
            start: The slice's first token.
            stop: The token after its last. It may lie past the document's end.

        Returns:
            The token ids and the unshifted labels, `[tokens]` each. A token that is not predicted has the label -100.
        """
        start, stop = self._starts[document] + start, self._starts[document] + min(stop, self.lengths[document])
        bounds = self._block_starts
        slices = [
            self._blocks[block].values.to_numpy()[max(0, start - bounds[block]) : stop - bounds[block]]
            for block in range(bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop))
        ]
        stored = np.concatenate(slices, dtype=np.int64)
        return np.maximum(stored, ~stored), np.where(stored < 0, IGNORED_LABEL, stored)

    def _per_document(self, name: str) -> NDArray[Any]:
        return np.concatenate([chunk.flatten().to_numpy() for chunk in self._table[name].chunks])
