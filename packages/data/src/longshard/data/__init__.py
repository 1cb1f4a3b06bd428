"""From text, chats and tables in files to tokenized documents, and their order in training."""

from .byte_level import byte_tokenizer
from .corpus import Corpus
from .errors import DataError
from .mixing import MixedSequences
from .packing import CutSequences, PackedSequences, SequenceStream, WholeSequences
from .rows import naming
from .sources import Source, Sources, builtin_sources, find_sources, without

__all__ = [
    "Corpus",
    "CutSequences",
    "DataError",
    "MixedSequences",
    "PackedSequences",
    "SequenceStream",
    "Source",
    "Sources",
    "WholeSequences",
    "builtin_sources",
    "byte_tokenizer",
    "find_sources",
    "naming",
    "without",
]
