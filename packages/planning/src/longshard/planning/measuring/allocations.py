"""Follow the meta tensors that a layer allocates and frees, and find out what the size of each depends on."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..torch_private import READ_SCALAR, TorchDispatchMode

_FIRST, _SECOND, _BOTH = 59, 47, 53
"""Primes that divide the lengths of the first chunk, of the second, and of both together. So a tensor's size shows
which of them it is for."""
FIRST_CHUNK, SECOND_CHUNK = 128 * _FIRST, 128 * _SECOND
"""The tokens that are measured: about an accelerator's chunk, in whole groups for compressed entries."""


class Step(Enum):
    """What a layer is doing."""

    PARTS = auto()
    """Running the model type's own code. The other steps need more memory than their stand-ins allocate."""
    FETCH = auto()
    KERNEL = auto()
    LOSS = auto()
    EXPERTS = auto()
    KERNEL_BACKWARD = auto()
    EXPERTS_BACKWARD = auto()
    FETCH_BACKWARD = auto()


class Moment(NamedTuple):
    """A kind of moment in a layer's run."""

    step: Step
    in_backward: bool
    holds_kernel: bool
    """Whether the attention kernel's saved tensors exist."""
    holds_experts: bool
    """Whether the routed experts' saved tensors exist."""


class Bytes(NamedTuple):
    """An amount of memory, for any number of tokens. A layer that runs whole has one chunk."""

    in_chunk: float = 0
    """The bytes for each token of the chunk that is running."""
    outside: float = 0
    """The bytes for each of the rank's other tokens."""
    fixed: float = 0
    """The bytes that have the size of a weight. They are gradients, mostly."""

    def activations(self, tokens: int, chunk: int) -> float:
        """Count the bytes that are not fixed."""
        return self.in_chunk * chunk + self.outside * (tokens - chunk)


class Allocation(NamedTuple):
    """One tensor's memory."""

    tokens: int
    """How many tokens it is for, or 0 if it has the size of a weight."""
    size: int


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


_KNOWN_RESULTS: dict[Hashable, _Layout] = {}
"""The new tensor that each call of an operator has returned. Most meta kernels are in Python, and slow to repeat."""


class Allocations(TorchDispatchMode):
    """Records the most memory that is held at each kind of moment.

    Args:
        weight_sizes: The number of values in each of the layer's weights.
        in_two_chunks: Whether the layer gets `FIRST_CHUNK + SECOND_CHUNK` tokens, and not only `FIRST_CHUNK`.
    """

    def __init__(self, weight_sizes: Collection[int], *, in_two_chunks: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._weight_sizes, self._chunk = weight_sizes, FIRST_CHUNK
        self._lengths = {_FIRST: FIRST_CHUNK}
        if in_two_chunks:
            self._lengths |= {_SECOND: SECOND_CHUNK, _BOTH: FIRST_CHUNK + SECOND_CHUNK}
        self._totals = Counter[int]()
        self._peaks: dict[Moment, set[Bytes]] = defaultdict(set)
        self.live: dict[int, Allocation] = {}
        """The allocations that have not been freed, by the id of their storage."""
        self.holders: dict[Step, weakref.WeakSet[UntypedStorage]] = defaultdict(weakref.WeakSet)
        """The storages that stand for what the kernel and the experts have saved."""
        self.in_backward = False

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is READ_SCALAR and args[0].is_meta:
            return 0  # dynamic RoPE reads the last position, for one
        kwargs = kwargs or {}
        call = (func, _described(args), _described([*kwargs.items()]))
        if known := _KNOWN_RESULTS.get(call):
            result = torch.empty_strided(known.shape, known.strides, dtype=known.dtype, device="meta")
        else:
            result = func(*args, **kwargs)
        given = {tensor.untyped_storage() for tensor in _tensors([args, *kwargs.values()])}
        for tensor in _tensors([result]):
            if tensor.is_meta and tensor.untyped_storage() not in given:
                given.add(tensor.untyped_storage())
                self._add(tensor)
                if tensor is result:
                    _KNOWN_RESULTS[call] = _Layout(tensor.shape, tensor.stride(), tensor.dtype)
        return result

    def note(self, step: Step) -> None:
        """Record what is held now."""
        moment = Moment(step, self.in_backward, bool(self.holders[Step.KERNEL]), bool(self.holders[Step.EXPERTS]))
        per_token = {tokens: self._totals[tokens] / tokens for tokens in self._lengths.values()}
        in_chunk = sum(
            size for tokens, size in per_token.items() if tokens in (self._chunk, FIRST_CHUNK + SECOND_CHUNK)
        )
        outside = sum(size for tokens, size in per_token.items() if tokens != self._chunk)
        self._peaks[moment].add(Bytes(in_chunk, outside, self._totals[0]))

    def peaks(self) -> dict[Moment, list[Bytes]]:
        """List for each kind of moment the amounts that may be its largest, depending on the number of tokens."""
        return {moment: _largest(amounts) for moment, amounts in self._peaks.items()}

    def _add(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        values = storage.nbytes() // tensor.itemsize
        tokens = 0
        if values and values not in self._weight_sizes:
            # What has no such factor is a piece of the running chunk.
            tokens = next((length for prime, length in self._lengths.items() if values % prime == 0), self._chunk)
        if tokens in (FIRST_CHUNK, SECOND_CHUNK):
            self._chunk = tokens
        self.live[id(storage)] = Allocation(tokens, storage.nbytes())
        self._totals[tokens] += storage.nbytes()
        weakref.finalize(storage, self._remove, id(storage))
        self.note(Step.PARTS)

    def _remove(self, key: int) -> None:
        tokens, size = self.live.pop(key)
        self._totals[tokens] -= size


def _tensors(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _described(value: Any) -> Hashable:
    """Describe an operator's argument by all that its result's layout may depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value).__name__, value


def _largest(amounts: Collection[Bytes]) -> list[Bytes]:
    """Drop each amount that another one reaches in every part."""
    largest: list[Bytes] = []
    for amount in sorted(amounts, reverse=True):
        if not any(other.outside >= amount.outside and other.fixed >= amount.fixed for other in largest):
            largest.append(amount)
    return largest
