import os
from itertools import groupby

import pytest
import torch

# Without a GPU the Triton kernels run in its interpreter, which must be chosen before Triton is imported.
if torch.cuda.device_count() == 0:
    os.environ.setdefault("TRITON_INTERPRET", "1")

# TRL reports each new trainer to the hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that starts ranks, all cases but the first are slow, unless it marks some of them itself."""
    for function, (first, *others) in groupby(items, lambda item: item.function):
        is_unmarked = not any(case.get_closest_marker("slow") for case in (first, *others))
        if is_unmarked and getattr(function, "starts_ranks", False):
            for case in others:
                case.add_marker(pytest.mark.slow)
