"""Kimi-K2's tokenizer, without the remote code that its folder names.

The folder has only `tiktoken.model`, which ranks the tokens. How text is split into words, and which ids follow the
ranks, is written in that code. transformers can convert the file, but it would split text as OpenAI's models do.
"""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from typing_extensions import override

_CLASSES = ("tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer")
_RESERVED_IDS = 256
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def is_kimi(config: dict[str, Any]) -> bool:
    """Whether the content of a `tokenizer_config.json` names Kimi's tokenizer, which Moonlight has too."""
    return any(name in str(config.get("auto_map")) for name in _CLASSES)


class KimiTokenizer(PreTrainedTokenizerFast):
    """Reads Kimi's files with `from_pretrained`. If they include a `tokenizer.json`, that is used as it is."""

    vocab_files_names = PreTrainedTokenizerFast.vocab_files_names | {"vocab_file": "tiktoken.model"}

    @classmethod
    @override
    def convert_to_native_format(cls, trust_remote_code: bool = False, **kwargs: Any) -> dict[str, Any]:
        if kwargs.get("tokenizer_file"):
            return kwargs
        if not kwargs.get("vocab_file"):
            raise FileNotFoundError("Its tiktoken.model is missing.")
        backend = _Converter(kwargs["vocab_file"], pattern=_WORD).converted()  # type: ignore[no-untyped-call]
        first, named = backend.get_vocab_size(), kwargs["added_tokens_decoder"]
        for number in range(first, first + _RESERVED_IDS):
            token = named.get(number) or AddedToken(f"<|reserved_token_{number}|>", special=True, normalized=False)
            backend.add_tokens([token])
        return kwargs | {"tokenizer_object": backend}


class _Converter(TikTokenConverter):
    @staticmethod
    @override
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        # The tiktoken library would keep a copy under the file's path, and never see that it has changed.
        words = Path(tiktoken_url).read_bytes().split()
        return {base64.b64decode(token): int(rank) for token, rank in zip(words[::2], words[1::2], strict=True)}
