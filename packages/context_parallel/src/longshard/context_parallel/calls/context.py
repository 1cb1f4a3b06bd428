"""What a boundary knows about one call of its module."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from torch.distributed.tensor import Shard

from longshard.collectives import Pending
from longshard.dtensor import SequenceLayout

from .arguments import ArgumentLocation, Arguments
from .heads import ALL_HEADS, HeadShard
from .operands import Operand


@dataclass
class CallContext:
    """The state of one call of a styled module, from its pre-hook to its last hook."""

    arguments: Arguments
    """The call's arguments, in which the boundary replaces the roles."""
    layout: SequenceLayout | None = None
    """The layout that the caller passed, if any."""
    operands: dict[str, Operand] = field(default_factory=dict)
    """The tensor of each role that the call has, by name. The query is first."""
    locations: dict[str, ArgumentLocation] = field(default_factory=dict)
    """Where the call passes each of those tensors."""
    transfers: dict[str, Pending] = field(default_factory=dict)
    """The transfer of each role that has a collective."""
    deferred_error: str | None = None
    """An error message to raise at the end of the call. An error of the module's own says more, and wins."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Callbacks that run when the call ends, also if it raises."""

    @property
    def query(self) -> Operand:
        """The operand of the first role."""
        return next(iter(self.operands.values()))

    @property
    def tp_ranks(self) -> HeadShard:
        """This rank's part of any dimension that tensor parallelism shards."""
        tp = self.query.tp if self.operands else None
        return HeadShard(tp.mesh.get_local_rank(), tp.mesh.size()) if tp else ALL_HEADS

    @property
    def tp_heads(self) -> HeadShard:
        """The query's heads that tensor parallelism leaves to this rank."""
        tp = self.query.tp if self.operands else None
        return self.tp_ranks if tp and isinstance(tp.placement, Shard) else ALL_HEADS
