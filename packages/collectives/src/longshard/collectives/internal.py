"""What the other layers use beyond the public names. It may change in any release."""

from .agreement import gather_on_first
from .exchange import send_rows
from .fetch_plan import expand_runs
from .machines import ranks_per_block
from .pending import Tensors, Transfer
from .torch_private import call_after_backward, lazy_gloo_group, timeout_of, version_of
from .waiting import waiting_for_all

__all__ = [
    "Tensors",
    "Transfer",
    "call_after_backward",
    "expand_runs",
    "gather_on_first",
    "lazy_gloo_group",
    "ranks_per_block",
    "send_rows",
    "timeout_of",
    "version_of",
    "waiting_for_all",
]
