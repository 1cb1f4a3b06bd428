"""Linear attention as a mixer: convolve the projections, run the delta rule, and gate its output.

The recurrence spans all of a rank's tokens, as the keys of softmax attention do. Only what follows it runs in chunks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self

from torch import Tensor

from longshard.dtensor import SequenceLayout

from ..layers.tape import Tape
from .convolution import start_convolution
from .delta_rule import start_delta_rule


class LinearSteps(Protocol):
    """What one call of a linear attention layer computes from this rank's `S` tokens, in the order of the calls."""

    def projections(self) -> Tensor:
        """Return what the convolution takes, `[B, S, C]`: the queries, keys and values side by side."""

    def convolution_weight(self) -> Tensor:
        """Return the convolution's weight, `[C, width]`."""

    def log_decay_and_beta(self) -> tuple[Tensor, Tensor]:
        """Return these two arguments of `start_delta_rule`. This overlaps with the fetch of the convolution's halo."""

    def heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Turn the convolution's result into the query, key and value of `start_delta_rule`.

        Args:
            convolved: `[B, n, C]`. In a layer that runs in chunks, it has the tokens of them all.
        """

    def gate(self) -> Tensor:
        """Return the output's gate, `[B, S, N, V]`. This overlaps with the exchange of the summaries."""

    def output(self, heads: Tensor, gate: Tensor) -> Tensor:
        """Compute the layer's output, `[B, S, hidden size]`.

        Args:
            heads: The delta rule's output, `[B, S, N, V]`.
            gate: The result of `gate`.
        """


class Awaited(Protocol):
    """A convolution or a delta rule that has been started."""

    def wait(self) -> Tensor:
        """Return its result for this rank's tokens."""


@dataclass(frozen=True)
class LinearMixer:
    """The `Mixer` of a linear attention layer. It chooses nothing and has no loss, so it can be used again."""

    start_convolution: Callable[[Tensor, Tensor], Awaited]
    start_delta_rule: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Awaited]
    has_loss: bool = False
    choices: Tensor | None = None

    @classmethod
    def of(cls, layout: SequenceLayout) -> Self:
        """Return the mixer for the tokens of this layout."""
        return cls(partial(start_convolution, layout=layout), partial(start_delta_rule, layout=layout))

    def again(self, choices: Tensor | None, *, with_loss: bool) -> Self:
        """Return the mixer that recomputes this call."""
        return self

    def mix(self, steps: list[LinearSteps], chunks: Sequence[slice], tape: Tape) -> Iterator[Tensor]:
        """Run the recurrence on the tokens of all chunks, and then yield each chunk's output."""
        pending = self._start(steps, tape)
        for rows in chunks:
            own = steps.pop(0)
            gate = own.gate()
            output = own.output(tape.take(pending.wait(), [rows] if chunks[1:] else None), gate)
            del own, gate
            if not steps:
                del pending  # to free the heads before the MLP
            yield output

    def _start(self, steps: Sequence[LinearSteps], tape: Tape) -> Awaited:
        first = steps[0]
        convolving = self.start_convolution(
            tape.join([each.projections() for each in steps]), first.convolution_weight()
        )
        log_decay, beta = map(tape.join, zip(*(each.log_decay_and_beta() for each in steps), strict=True))
        convolved = convolving.wait()
        del convolving
        query, key, value = first.heads(convolved)
        del convolved
        return self.start_delta_rule(query, key, value, log_decay, beta)
