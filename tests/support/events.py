"""What a piece of code ran, in order."""

from contextlib import contextmanager

import torch


@contextmanager
def recorded_events():
    """Yields a list that afterwards holds the names of the profiler's events."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [event.name for event in sorted(profile.events(), key=lambda event: event.time_range.start)]
