"""Find a style's tensors among the arguments of a module's call."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from longshard.dtensor import SequenceLayout, UserError
from longshard.dtensor.torch_private import tree_leaves

from .heads import HeadShard

ArgumentKey = int | str
"""A position or a keyword."""


@dataclass(frozen=True)
class Role:
    """One tensor of a module's call: where it stands, and where its tokens and heads lie."""

    name: str
    index: int | None
    keyword: str | None
    seq_dim: int
    head_dims: tuple[int, ...] = ()
    """The dimensions that hold the first role's heads, or their key heads."""
    key_side: bool = False
    required: bool = False
    positive: bool = False
    """Whether a probe's values for it must be positive, as a softmax's sum is."""


class Arguments:
    """The arguments of one call of a module, which a boundary may replace."""

    def __init__(self, forward: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> None:
        self.args, self.kwargs = list(args), dict(kwargs)
        parameters = inspect.signature(forward).parameters.values()
        self._names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._default_heads = {p.name: p.default for p in parameters if isinstance(p.default, HeadShard)}

    def slots(self) -> list[ArgumentKey]:
        return [*range(len(self.args)), *self.kwargs]

    def slot_of(self, name: str) -> ArgumentKey:
        """The parameter's position if the call has passed it there, else its keyword."""
        return self._names.index(name) if name in self._names[: len(self.args)] else name

    def replaced(self, values: Mapping[ArgumentKey, object]) -> "Arguments":
        """A copy with these values in place of the call's."""
        other = copy.copy(self)
        other.args, other.kwargs = list(self.args), dict(self.kwargs)
        for slot, value in values.items():
            other[slot] = value
        return other

    def head_shards(self) -> dict[ArgumentKey, HeadShard]:
        """Those that the call passes, and the defaults of parameters that it leaves out."""
        defaults = {self.slot_of(name): heads for name, heads in self._default_heads.items()}
        values = defaults | {slot: self[slot] for slot in self.slots()}
        return {slot: value for slot, value in values.items() if isinstance(value, HeadShard)}

    def find(self, role: Role) -> ArgumentKey | None:
        """By the role's keyword if the call or the signature has it, else by its position, however that was passed."""
        if role.keyword in self.kwargs:
            return role.keyword
        index = self._names.index(role.keyword) if role.keyword in self._names else role.index
        if index is None:
            return None
        if index < len(self.args):
            return index
        return self._names[index] if index < len(self._names) and self._names[index] in self.kwargs else None

    def layouts(self) -> list[tuple[ArgumentKey, SequenceLayout]]:
        found = [(slot, value) for slot in self.slots() if isinstance(value := self[slot], SequenceLayout)]
        if not found and any(isinstance(leaf, SequenceLayout) for leaf in tree_leaves((self.args, self.kwargs))):
            raise UserError("The SequenceLayout is inside a container. Pass it as an argument of its own.")
        return found

    def __getitem__(self, slot: ArgumentKey) -> object:
        return self.args[slot] if isinstance(slot, int) else self.kwargs[slot]

    def __setitem__(self, slot: ArgumentKey, value: object) -> None:
        if isinstance(slot, int):
            self.args[slot] = value
        else:
            self.kwargs[slot] = value


def with_items(sequence: Sequence[object], items: Sequence[object]) -> object:
    """A list, tuple or named tuple of the same type as `sequence`."""
    kind: Callable[[Sequence[object]], object] = type(sequence)
    return getattr(kind, "_make", kind)(items)
