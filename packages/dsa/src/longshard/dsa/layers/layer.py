"""What the executor runs: a layer's per-token parts, the mixer between them, and the policy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from .tape import Tape

Mix = Callable[[Callable[[], Any]], Tensor]
"""Runs the mixer on all tokens. Its argument makes their steps."""


class Mixer(Protocol):
    """The one part of a layer that mixes tokens, within a rank and across ranks. An instance serves one call."""

    @property
    def has_loss(self) -> bool:
        """Whether it adds a loss of its own to the tape."""

    @property
    def choices(self) -> Tensor | None:
        """What it has been told or, after `mix`, has chosen, such as top-k indices. A recomputation reuses them."""

    def mix(self, steps: list[Any], chunks: Sequence[slice], tape: Tape) -> Iterator[Tensor]:
        """Start one exchange for all chunks, and then yield each chunk's output.

        No single chunk may take part in a collective, because ranks differ in their numbers of chunks.

        Args:
            steps: For each chunk, the projections of its tokens. The list is emptied, to free each after its use.
            chunks: Consecutive slices of this rank's tokens.
            tape: Records the graph. Tensors that cross from one chunk to another go through it.
        """

    def again(self, choices: Tensor | None, *, with_loss: bool) -> "Mixer":
        """Return the mixer that recomputes this call from these choices, without calling the user's callbacks."""


@dataclass(frozen=True, kw_only=True)
class LayerCall:
    """One call of a decoder layer.

    `before`, `steps` and `after` treat each token alone. They take a chunk's tensors `[B, n, ...]`, and the last two
    also the slice of this rank's tokens that the chunk covers.
    """

    before: Callable[[Tensor], Sequence[Tensor]]
    """Computes the mixer's input from the layer's input, followed by any tensors that `after` needs."""
    steps: Callable[[Tensor, slice], Any]
    """Makes the mixer's steps from its input."""
    after: Callable[[Tensor, Tensor, Sequence[Tensor], slice], Tensor]
    """Computes the layer's output from its input, the mixer's output and the other results of `before`."""
    whole: Callable[[Tensor, Mix], Tensor]
    """Runs the layer on all tokens, through its modules and their hooks."""
    checkpoint: Callable[..., Any]
    """torch's non-reentrant `checkpoint`, with any options of the user's."""
    parameters: Sequence[Tensor]
    """The parameters that require a gradient."""
    is_compiled: bool
    loss_factor: float
    """Roughly what backward will multiply the mixer's loss by."""


@dataclass(frozen=True, kw_only=True)
class LayerPolicy:
    """Says how a layer is split, and what it keeps for backward."""

    differentiates: bool = True
    """Whether backward goes through the layer. If not, only the mixer's loss has gradients."""
    recomputes: bool = False
    """Whether it saves only its input and the mixer's choices, and backward computes the rest again."""
    loss_in_forward: bool = False
    """Whether forward already differentiates the mixer's loss, which a recomputation then leaves out."""
    chunk_tokens: int | None = None
    """The tokens in one chunk, or `None` to run the layer whole. Only a layer that saves no activations has chunks."""
    chunks_after: bool = True
    """Whether the part after the mixer runs in chunks too. It cannot if it has collectives, as split experts do."""
    offloads: bool = False
    """Whether what it saves moves to the host."""
    keeps_kernel_results: bool = False
    """Whether chunks save their attention kernel's results if those are small, and so do not run it again."""
