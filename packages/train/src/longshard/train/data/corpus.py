"""Tokenised documents, kept on disk and mapped into memory."""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from .texts import read_texts

_FEATURES = datasets.Features(
    tokens=datasets.LargeList(datasets.Value("int32")),
    length=datasets.Value("int64"),
    largest=datasets.Value("int64"),
    checksum=datasets.Value("int64"),
)


class Corpus:
    """`datasets` caches the tokens, and lets one process write them while the others wait."""

    def __init__(self, files: Sequence[Path], column: str, tokenizer: PreTrainedTokenizerBase) -> None:
        # The stamps are part of the cache's key, so that an edited file is read again.
        stamped = tuple((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files)
        arguments = {"files": stamped, "column": column, "tokenizer": tokenizer}
        try:
            table = datasets.Dataset.from_generator(_tokenize, _FEATURES, gen_kwargs=arguments).data
        except datasets.exceptions.DatasetGenerationError as error:
            raise error.__cause__ or error from None
        self._tokens = table.column("tokens")
        self.lengths: NDArray[np.int64] = table.column("length").to_numpy()
        self.largest_id = int(table.column("largest").to_numpy().max())
        self.digest = hashlib.sha256(table.column("checksum").to_numpy().tobytes()).hexdigest()
        """Names the tokens, wherever their files lie."""

    def tokens(self, document: int, start: int, stop: int) -> NDArray[np.int32]:
        tokens: NDArray[np.int32] = self._tokens[document].values[start:stop].to_numpy()
        return tokens


def _tokenize(
    files: tuple[tuple[str, int, int], ...], column: str, tokenizer: PreTrainedTokenizerBase
) -> Iterator[dict[str, object]]:
    texts = (text for path, *_ in files for text in read_texts(Path(path), column) if text.strip())
    end, empty = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id], True
    while batch := list(islice(texts, 32)):
        # A document that mentions a special token holds its characters, not the token.
        encoded = tokenizer(batch, split_special_tokens=True, return_attention_mask=False, verbose=False)
        for ids in encoded["input_ids"]:
            tokens, empty = np.array(ids if ids[-1:] == end else ids + end, np.int32), False
            checksum = zlib.crc32(tokens.tobytes())
            yield {"tokens": tokens, "length": len(tokens), "largest": tokens.max(initial=0), "checksum": checksum}
    if empty:
        raise ValueError(f"There is no text in {files[0][0]}" + (" or the other files." if files[1:] else "."))
