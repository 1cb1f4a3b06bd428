"""A run's config, tokenizer and text, read and checked before any rank waits for another."""

from dataclasses import dataclass
from typing import Self

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ..checkpoints.loading import build_on_meta, matching_pieces, read_config
from ..checkpoints.weight_files import WeightFiles
from ..data.corpus import Corpus
from ..data.texts import find_files
from ..models.preset import byte_tokenizer, preset_config
from .options import PRESET, Options


@dataclass(frozen=True)
class Inputs:
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    corpus: Corpus
    weights: WeightFiles | None
    """`None` for the preset."""

    @classmethod
    def read(cls, options: Options) -> Self:
        files = find_files(options.data or [], options.output)
        if options.model == PRESET:
            tokenizer = _read_tokenizer(options.tokenizer or "bytes")
            config, weights = preset_config(tokenizer), None
        else:
            config, weights = read_config(options.model), WeightFiles(options.model)
            matching_pieces(build_on_meta(config), weights)
            tokenizer = _read_tokenizer(options.tokenizer or options.model)
        corpus = Corpus(files, options.text_column, tokenizer)
        if corpus.largest_id >= config.vocab_size:
            raise ValueError(
                f"The tokenizer gives token id {corpus.largest_id}, but the model has only {config.vocab_size}. "
                "Name the model's own with --tokenizer."
            )
        return cls(config, tokenizer, corpus, weights)


def _read_tokenizer(name: str) -> PreTrainedTokenizerBase:
    if name == "bytes":
        return byte_tokenizer()
    advice = f"{name} has no tokenizer that can be read. Name one with --tokenizer: a folder, a hub name or 'bytes'."
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (ValueError, OSError) as error:
        raise ValueError(f"{advice}\n{error}") from error
    # Without its files, a tokenizer may load all the same, and turn every text into nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(advice)
    return tokenizer
