"""Run Python functions on the OpenMP threads that torch's own operators use.

Those threads spin for milliseconds after each operator, so threads of our own would compete with them for the cores.
"""

import ctypes
import threading
from collections.abc import Callable

import torch

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# This is the call that GCC emits for `#pragma omp parallel`. LLVM's and Intel's runtimes have it too.
_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def run_together(own: Callable[[], object], helpers: list[Callable[[], object]]) -> None:
    """Call `own` on this thread and each helper on another, wait for them all, and raise the first error.

    A helper for which OpenMP has no thread is left out, so `own` must be able to do all the work.
    """
    caller, own_jobs, other_jobs = threading.get_ident(), [own], list(helpers)
    errors: list[BaseException] = []

    def work(_unused: int) -> None:
        try:
            job = (own_jobs if threading.get_ident() == caller else other_jobs).pop()
        except IndexError:
            return
        try:
            job()
        except BaseException as error:  # ctypes would only print it
            errors.append(error)

    if helpers and _PARALLEL is not None:
        # With a smaller team than torch's, OpenMP would end the spare threads and start new ones later.
        _PARALLEL(_Work(work), None, max(torch.get_num_threads(), 1 + len(helpers)), 0)
    if errors:
        raise errors[0]
    if own_jobs:
        own()
