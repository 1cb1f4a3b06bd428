"""Record which operators a piece of code runs, in their order."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


@contextmanager
def recorded_events():
    """Yields a list that afterwards holds the names of the profiler's events."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        yield names
    names += [event.name for event in sorted(profile.events(), key=lambda event: event.time_range.start)]


@contextmanager
def dispatched(namespace):
    """Yields a list of the calls to a namespace's operators, as (operator, detached arguments)."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == namespace:
                calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    with Recorder():
        yield calls
    calls[:] = [(operator, tree_map_only(torch.Tensor, torch.Tensor.detach, args)) for operator, args in calls]
