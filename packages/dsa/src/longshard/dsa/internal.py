"""What the other layers use beyond the public names. It may change in any release."""

from .attention.merging import merge_attention, token_pieces
from .attention.mixer import GivenKeys, SoftmaxMixer
from .attention.patterns import Pattern, selectable_keys
from .attention.pools import with_tails
from .attention.visible import Fetch, Indexing, SeenKeys
from .attention.windowed import SINK_CHANNELS, listed_entries
from .layers.executor import run_layer
from .layers.layer import LayerCall, LayerPolicy, Mix, Mixer
from .layers.recomputing import call_in_forward_only
from .layers.tape import Tape
from .recurrence.mixer import LinearMixer
from .recurrence.pieces import pieces_by_rank

__all__ = [
    "SINK_CHANNELS",
    "Fetch",
    "GivenKeys",
    "Indexing",
    "LayerCall",
    "LayerPolicy",
    "LinearMixer",
    "Mix",
    "Mixer",
    "Pattern",
    "SeenKeys",
    "SoftmaxMixer",
    "Tape",
    "call_in_forward_only",
    "listed_entries",
    "merge_attention",
    "pieces_by_rank",
    "run_layer",
    "selectable_keys",
    "token_pieces",
    "with_tails",
]
