"""Record which operators a piece of code runs, in their order."""

import warnings
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


@contextmanager
def recorded_events():
    """Yields a list that afterwards holds the names of the profiler's events."""
    names = []
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # torch 2.11 says so even of a single cycle
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    # The raw events, because `profile.events()` takes longer to build its tree than most tests take to run.
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: (event.start_ns(), -event.end_ns()))
    # An operator that redispatches is recorded a second time, inside its first event.
    for previous, event in pairwise([None, *events]):
        if previous is None or previous.name() != event.name() or previous.end_ns() < event.end_ns():
            names.append(event.name())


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
