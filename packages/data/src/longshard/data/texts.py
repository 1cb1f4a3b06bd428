"""Plain text as tokens: what goes around a document, and text that spells special tokens."""

import copy
from collections import Counter
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from .chats import any_of
from .errors import DataError

_SPELLED = "spellings of special tokens stay text (for the tokens themselves, give messages or input_ids)"


def asks_for_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the tokenizer's config has `add_bos_token`, which transformers 5 discards beside a tokenizer.json."""
    name = tokenizer.name_or_path
    config = get_tokenizer_config(name, local_files_only=not Path(name).is_dir()) if name else {}
    return bool(config.get("add_bos_token"))


class TextEncoder:
    """Tokenizes text, in which the spelling of a special token is just characters.

    Args:
        tokenizer: A Hugging Face tokenizer.
        notes: Counts such spellings.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, notes: Counter[str]) -> None:
        self._tokenizer, self._notes = tokenizer, notes
        probe = tokenizer("Some text.", return_special_tokens_mask=True)
        ids, added = probe["input_ids"], probe["special_tokens_mask"]
        self.prefix: list[int] = ids[: added.index(0)]
        """The tokens that go before a document, not before each of its parts."""
        self.suffix: list[int] = ids[len(ids) - added[::-1].index(0) :]
        if tokenizer.bos_token_id not in (None, *self.prefix) and asks_for_bos(tokenizer):
            self.prefix.insert(0, tokenizer.bos_token_id)
        if tokenizer.eos_token_id not in (None, *self.suffix[-1:]):
            self.suffix.append(tokenizer.eos_token_id)

        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = any_of(special)
        self.bos = str(tokenizer.bos_token) if tokenizer.bos_token_id in self.prefix else ""
        self._eos, template = str(tokenizer.eos_token or ""), str(tokenizer.chat_template or "")
        marks = (token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip())
        self._markers = tuple(mark for mark in marks if mark in template)
        self._backend: Any = copy.deepcopy(tokenizer.backend_tokenizer) if tokenizer.is_fast else None
        if self._backend:
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = True

    def without_bos_and_eos(self, text: str) -> str:
        """Strip a row's own spelling of the BOS and EOS tokens, which are added later and must not come twice."""
        text = text.removeprefix(self.bos)
        if text.startswith(self._markers) and self._special.search(text.removesuffix(self._eos), 1):
            raise DataError(
                f"its text is a chat that a template has rendered, {text[:40]!r}, whose control tokens would be "
                "trained as characters. Give its 'messages', or its input_ids."
            )
        return text.removesuffix(self._eos)

    def count_special_spellings(self, texts: list[str]) -> None:
        """Add to the notes how often these texts spell a special token."""
        self._notes[_SPELLED] += len(self._special.findall("\0".join(texts)))

    def ids(self, texts: list[str]) -> list[list[int]]:
        """Tokenize many texts at once, since the tokenizer spreads them over the cores."""
        if self._backend:  # transformers' wrapper would double the time, for offsets and masks
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        encoded = self._tokenizer(texts or [""], add_special_tokens=False, split_special_tokens=True, verbose=False)
        return list(encoded["input_ids"])
