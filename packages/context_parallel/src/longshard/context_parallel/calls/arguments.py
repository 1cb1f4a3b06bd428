"""Find a style's tensors among the arguments of a module's call."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from longshard.dtensor import SequenceLayout, UserError
from longshard.dtensor.internal import tree_leaves

from .heads import HeadShard

ArgumentLocation = int | str
"""Where an argument is passed: a position or a keyword."""


@dataclass(frozen=True)
class Role:
    """Describes one tensor of a module's call, such as the query: where it is passed, and what its dimensions hold."""

    name: str
    """The name that options and error messages use."""
    index: int | None
    """The tensor's position in the call, if it has one."""
    keyword: str | None
    """The tensor's keyword, which takes precedence over the position."""
    seq_dim: int
    """The dimension of the tokens."""
    head_dims: tuple[int, ...] = ()
    """The dimensions that hold the query's heads, or the key heads that belong to them."""
    key_side: bool = False
    """Whether the tensor has a row for each key. Otherwise it has one for each query."""
    required: bool = False
    """Whether a call without this tensor is an error."""
    positive: bool = False
    """Whether a probe's values for it must be positive, as a softmax's sum is."""


class Arguments:
    """The arguments of one call of a module. Index it with a position or a keyword to read or replace one.

    Args:
        forward: The module's `forward`, whose signature relates positions to keywords.
        args: The positional arguments.
        kwargs: The keyword arguments.
    """

    def __init__(self, forward: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> None:
        self.args, self.kwargs = list(args), dict(kwargs)
        parameters = inspect.signature(forward).parameters.values()
        self._names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._default_heads = {p.name: p.default for p in parameters if isinstance(p.default, HeadShard)}

    def locations(self) -> list[ArgumentLocation]:
        """Return the positions and keywords of all arguments that the call passes."""
        return [*range(len(self.args)), *self.kwargs]

    def location_of(self, name: str) -> ArgumentLocation:
        """Return the position of the parameter `name` if the call passes it by position, and otherwise its keyword.

        Args:
            name: The name of a parameter of `forward`.
        """
        return self._names.index(name) if name in self._names[: len(self.args)] else name

    def replaced(self, values: Mapping[ArgumentLocation, object]) -> "Arguments":
        """Return a copy with `values` in place of the call's arguments at those locations.

        Args:
            values: The new arguments, by position or keyword.
        """
        other = copy.copy(self)
        other.args, other.kwargs = list(self.args), dict(self.kwargs)
        for location, value in values.items():
            other[location] = value
        return other

    def head_shards(self) -> dict[ArgumentLocation, HeadShard]:
        """Return the `HeadShard`s that the call passes, and those that are defaults of parameters it leaves out."""
        defaults = {self.location_of(name): heads for name, heads in self._default_heads.items()}
        values = defaults | {location: self[location] for location in self.locations()}
        return {location: value for location, value in values.items() if isinstance(value, HeadShard)}

    def find(self, role: Role) -> ArgumentLocation | None:
        """Locate a role's tensor.

        Args:
            role: The role. Its keyword is used if the call or the signature has it, and otherwise its position.

        Returns:
            Where the call passes the tensor, or `None` if it does not.
        """
        if role.keyword in self.kwargs:
            return role.keyword
        index = self._names.index(role.keyword) if role.keyword in self._names else role.index
        if index is None:
            return None
        if index < len(self.args):
            return index
        return self._names[index] if index < len(self._names) and self._names[index] in self.kwargs else None

    def layouts(self) -> list[tuple[ArgumentLocation, SequenceLayout]]:
        """Find the `SequenceLayout`s among the arguments.

        Returns:
            Each one's location, and the layout.

        Raises:
            UserError: If the only layout is inside a container.
        """
        found = [
            (location, value) for location in self.locations() if isinstance(value := self[location], SequenceLayout)
        ]
        if not found and any(isinstance(leaf, SequenceLayout) for leaf in tree_leaves((self.args, self.kwargs))):
            raise UserError("The SequenceLayout is inside a container. Pass it as an argument of its own.")
        return found

    def __getitem__(self, location: ArgumentLocation) -> object:
        return self.args[location] if isinstance(location, int) else self.kwargs[location]

    def __setitem__(self, location: ArgumentLocation, value: object) -> None:
        if isinstance(location, int):
            self.args[location] = value
        else:
            self.kwargs[location] = value


def with_items(sequence: Sequence[object], items: Sequence[object]) -> object:
    """Build a list, tuple or named tuple of the same type as another.

    Args:
        sequence: The sequence whose type to use.
        items: The contents.

    Returns:
        The new sequence.
    """
    kind: Callable[[Sequence[object]], object] = type(sequence)
    return getattr(kind, "_make", kind)(items)
