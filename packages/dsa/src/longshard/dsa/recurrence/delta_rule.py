"""The gated delta rule on a sequence that is split over ranks.

From the state `S` before it, a piece gives the outputs `o + r S` and leaves the state `U + M S`. The state's columns do
not interact. So one call of the operator on the values `[v, 0]`, from the state `[0, I]`, returns both `[o, r]` and the
piece's *summary* `[U, M]`, before `S` is known. Autograd derives the backward pass.
"""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

from longshard.dtensor import SequenceLayout
from longshard.kernels import delta_rule
from longshard.kernels.backend import accumulation_dtype, without_autocast
from longshard.kernels.internal import matmul_dtype

from ..layers.tape import joined
from .pieces import Piece, check_shard, depending_on, pieces_by_rank
from .summaries import send_states, send_summaries, state_routes


class _Part(Enum):
    """Which part of its document a piece is. The operator is called once for each."""

    WHOLE = auto()
    FIRST = auto()
    LATER = auto()

    @classmethod
    def of(cls, piece: Piece) -> "_Part":
        return cls.LATER if piece.earlier else cls.FIRST if piece.goes_on else cls.WHOLE


class PendingDeltaRule:
    """A delta rule whose summaries are on their way. `start_delta_rule` returns it."""

    def __init__(self, inputs: Sequence[Tensor], layout: SequenceLayout, backend: str | None) -> None:
        _, key, value, _, _ = inputs
        self._group, self._backend = layout.mesh.get_group(), backend
        self._pieces = pieces_by_rank(layout.assignment)[self._group.rank()]
        self._routes = state_routes(layout.assignment, value.shape[2])
        self._runs = [(part, sum(each.length for each in run)) for part, run in groupby(self._pieces, _Part.of)]
        self._inputs, self._outputs = self._by_part(inputs), dict[_Part, Tensor]()
        self._nothing = depending_on(value.new_empty(len(value), 0, *value.shape[2:]), inputs)
        self._result: Tensor | None = None

        self._summaries = None
        if any(self._routes.summarized):
            (rows, _, heads, value_width), width = value.shape, key.shape[3]
            none = value.new_empty(rows, 0, heads, width, value_width + width, dtype=accumulation_dtype(value))
            summaries = self._summarize(width)
            own = [summaries[piece] for piece in self._routes.summarized[self._group.rank()]]
            outgoing = depending_on(torch.cat([none, *own], 1).permute(2, 1, 0, 3, 4), inputs)
            self._summaries = send_summaries(outgoing, self._routes, self._group)

    def wait(self) -> Tensor:
        """Return the output for this rank's tokens, `[B, S, N, V]`."""
        if self._result is None:
            with without_autocast(self._nothing.device):
                self._result = self._finish()
        return self._result

    def _summarize(self, width: int) -> dict[Piece, Tensor]:
        """Run the pieces of the documents that are cut. Return each one's summary, `[B, 1, N, D, V + D]`."""
        summaries: dict[Piece, Tensor] = {}
        if pieces := self._pieces_of(_Part.FIRST):
            finals = self._run(_Part.FIRST, self._inputs.pop(_Part.FIRST), None)
            summaries |= zip(pieces, [pad(final, (0, width)) for final in finals], strict=True)
        if pieces := self._pieces_of(_Part.LATER):
            query, key, value, *scalars = self._inputs.pop(_Part.LATER)
            identity = torch.eye(width, dtype=accumulation_dtype(value), device=value.device)
            initial = pad(identity, (value.shape[3], 0)).expand(len(value), len(pieces), value.shape[2], -1, -1)
            finals = self._run(_Part.LATER, [query, key, pad(value, (0, width)), *scalars], initial)
            summaries |= zip(pieces, finals, strict=True)
        return summaries

    def _finish(self) -> Tensor:
        states = None if self._summaries is None else send_states(self._summaries.wait()[0], self._routes, self._group)
        if _Part.WHOLE in self._inputs:  # while the states travel
            self._run(_Part.WHOLE, self._inputs.pop(_Part.WHOLE), None)
        received = () if states is None else states.wait()
        if _Part.LATER in self._outputs:
            self._outputs[_Part.LATER] = self._with_states(self._outputs[_Part.LATER], received[0])
        runs = {
            part: iter(output.split([length for each, length in self._runs if each is part], 1))
            for part, output in self._outputs.items()
        }
        self._outputs, self._summaries = {}, None
        return depending_on(joined([next(runs[part]) for part, _ in self._runs] or [self._nothing]), received)

    def _with_states(self, widened: Tensor, states: Tensor) -> Tensor:
        """Turn `[o, r]` into `o + r S`, with the states `[N * pieces, B, D, V]`."""
        lengths, dtype = [piece.length for piece in self._pieces_of(_Part.LATER)], matmul_dtype(widened)
        outputs, (width, value_width) = [], states.shape[2:]
        for piece, state in zip(
            widened.split(lengths, 1), states.unflatten(0, (-1, len(lengths))).unbind(1), strict=True
        ):
            output, reads = piece.split([value_width, width], 3)
            outputs.append(add_state(output, reads.to(dtype), state.to(dtype)).to(widened.dtype))
        return joined(outputs)

    def _run(self, part: _Part, inputs: Sequence[Tensor], initial: Tensor | None) -> Sequence[Tensor]:
        """Run one part's pieces, and keep their output. Return each one's final state, unless they are whole."""
        lengths, is_cut = [piece.length for piece in self._pieces_of(part)], part is not _Part.WHOLE
        self._outputs[part], final = delta_rule(
            *inputs, lengths=lengths, initial_state=initial, return_state=is_cut, backend=self._backend
        )
        return () if final is None else final.split(1, 1)

    def _pieces_of(self, part: _Part) -> list[Piece]:
        return [piece for piece in self._pieces if _Part.of(piece) is part]

    def _by_part(self, inputs: Sequence[Tensor]) -> dict[_Part, list[Tensor]]:
        """Sort the tokens by their pieces' parts. Splitting makes backward one concatenation for each input."""
        if len(self._runs) < 2:
            return {part: list(inputs) for part, _ in self._runs}
        parts, lengths = zip(*self._runs, strict=True)
        split = [tensor.split(lengths, 1) for tensor in inputs]
        return {
            part: [joined([run for run, each in zip(runs, parts, strict=True) if each is part]) for runs in split]
            for part in dict.fromkeys(parts)
        }


def start_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    layout: SequenceLayout,
    *,
    backend: str | None = None,
) -> PendingDeltaRule:
    """Start `longshard.kernels.delta_rule` on a sequence that is split over ranks. Each document begins from zeros.

    The ranks send summaries of their tokens' effect on the state, and never the tokens. What you compute before `wait`,
    such as the output's gate, overlaps with that. Every rank of the layout's mesh must make this call with an equal
    layout, and call `wait`. If no document is cut, nothing is sent.

    Args:
        query: `[B, S, G, D]` for this rank's tokens, already normalized and scaled.
        key: `[B, S, G, D]`, already normalized.
        value: `[B, S, N, V]`. `G` must divide `N`.
        log_decay: `[B, S, N]` for each head, or `[B, S, N, D]` for each of a key's channels. It is at most 0.
        beta: `[B, S, N]`: how far a token replaces what the state holds for its key.
        layout: Which tokens this rank holds, and where the documents begin.
        backend: The name of the operator's backend. `None` picks the fastest one that supports the call.

    Returns:
        An object whose `wait()` returns the output, `[B, S, N, V]`.

    Raises:
        UserError: If a tensor does not have this rank's tokens.
        ValueError: If the operator refuses its arguments.
    """
    inputs = {"query": query, "key": key, "value": value, "log_decay": log_decay, "beta": beta}
    for (name, tensor), dimensions in zip(inputs.items(), (4, 4, 4, max(3, log_decay.ndim), 3), strict=True):
        check_shard(name, tensor, dimensions, layout)
    return PendingDeltaRule(list(inputs.values()), layout, backend)


def add_state(output: Tensor, reads: Tensor, state: Tensor) -> Tensor:
    """Add to a piece's output `[B, S, N, V]` what its `reads` `[B, S, N, D]` take from the state `[N, B, D, V]`."""
    return output + torch.einsum("bsnd,nbdv->bsnv", reads, state)
