"""Context parallelism by declaration: the boundary mechanism, and the styles for dense attention."""

from .boundary import Boundary, Visit
from .call import Call, Role, with_items
from .dense import AsyncContextParallel, ContextParallel
from .hops import Gather
from .operands import Heads, Operand, summing_gradient
from .sharing import SharedTransfer, storage_of
from .style import BoundaryStyle

__all__ = [
    "AsyncContextParallel",
    "Boundary",
    "BoundaryStyle",
    "Call",
    "ContextParallel",
    "Gather",
    "Heads",
    "Operand",
    "Role",
    "SharedTransfer",
    "Visit",
    "storage_of",
    "summing_gradient",
    "with_items",
]
