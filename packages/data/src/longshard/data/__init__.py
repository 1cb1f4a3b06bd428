"""Read text, chats and tables into tokenized documents, and pack them into sequences in a repeatable order."""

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
