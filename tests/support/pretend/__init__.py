"""A pretend accelerator for a CPU build of torch, on which longshard takes the paths that it takes on a GPU.

It is torch's PrivateUse1 device, written in Python. It has two modes:

- `on_ranks` computes real numbers on real ranks.
- `full_size` runs one rank of a job of any size on shapes alone.

As a GPU does, it refuses host tensors beside its own, runs backward in another thread, and returns from a non-blocking
copy before the data has arrived. `recording` logs its memory, launches, host waits and collectives. It does not model
time, the order between streams, the caching allocator or NCCL's own buffers.
"""

from .groups import assert_same_collectives
from .installing import install, on_ranks
from .log import Log, recording

__all__ = ["Log", "assert_same_collectives", "install", "on_ranks", "recording"]
