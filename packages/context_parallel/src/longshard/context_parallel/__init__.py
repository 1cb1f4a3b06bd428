"""Context-parallel styles for dense attention, and the module hooks on which all styles are built."""

from .arguments import Arguments, Role, with_items
from .boundary import Boundary
from .collective import Gather
from .context import CallContext
from .dense import AsyncContextParallel, ContextParallel
from .heads import ALL_HEADS, HeadShard
from .model_check import check_model
from .operands import HeadPolicy, Operand, sum_gradient_over_tp
from .probe import ProbeOption
from .sharing import SharedTransfer, storage_of
from .style import BoundaryStyle

__all__ = [
    "ALL_HEADS",
    "Arguments",
    "AsyncContextParallel",
    "Boundary",
    "BoundaryStyle",
    "CallContext",
    "ContextParallel",
    "Gather",
    "HeadPolicy",
    "HeadShard",
    "Operand",
    "ProbeOption",
    "Role",
    "SharedTransfer",
    "check_model",
    "storage_of",
    "sum_gradient_over_tp",
    "with_items",
]
