"""Context-parallel styles for dense attention, and the module hooks on which all styles are built."""

from .calls.arguments import Arguments, Role, with_items
from .calls.context import CallContext
from .calls.heads import ALL_HEADS, HeadShard
from .calls.operands import HeadPolicy, Operand, sum_gradient_over_tp
from .checks.model_check import check_model
from .checks.probe import ProbeOption
from .styles.boundary import Boundary
from .styles.dense import AsyncContextParallel, ContextParallel
from .styles.style import BoundaryStyle
from .transfers.collective import Gather
from .transfers.sharing import SharedTransfer, storage_of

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
