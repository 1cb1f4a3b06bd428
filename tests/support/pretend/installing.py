"""Make the pretend accelerator this process's device. That cannot be undone, so it takes a process of its own."""

import contextlib
import sys
import types
from functools import partial

import torch
import torch._dynamo  # before torch's factories and streams are replaced, which it lists on import
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from longshard.dtensor.devices import BACKENDS
from tests.support import ranks

from . import groups, log, memory, operators, streams

_LIBRARIES = []


def on_ranks(size=None, device_type="pretend"):
    """Decorate a test to run it on `size` real ranks, each with a pretend accelerator that `init_mesh` picks."""
    return ranks.on_ranks(size, prepare=partial(install, device_type))


def install(device_type="pretend", *, shapes_only=False):
    """Install the device, and return the name of its process-group backend.

    Args:
        device_type: Under `"npu"`, longshard takes it for an Ascend device. Under any other name, for a GPU.
        shapes_only: Compute no floating-point values, and talk to no other process.
    """
    others = dict(BACKENDS)
    BACKENDS.clear()
    BACKENDS.update({device_type: "pretend_ccl"} | others)  # the first is preferred
    _setup_privateuseone_for_python_backend(device_type, _device_module(device_type))
    _LIBRARIES.extend(
        [operators.register(shapes_only), groups.register(BACKENDS[device_type], device_type, shapes_only)]
    )
    memory.install()

    module = torch.get_device_module(device_type)
    torch.Stream, torch.Event, torch.Tensor.record_stream = streams.Stream, streams.Event, lambda *_: None
    for name in ("current_stream", "set_stream", "synchronize", "max_memory_allocated", "empty_cache"):
        setattr(torch.accelerator, name, getattr(module, name))
    if device_type != "npu":
        torch.Tensor.is_cuda = property(_is_cuda)
    return BACKENDS[device_type]


def _is_cuda(tensor):
    """True only for longshard's code: torch's own would go on to call CUDA."""
    return memory.on_device(tensor) and sys._getframe(1).f_globals["__name__"].startswith("longshard.")


def _device_module(device_type):
    def nothing(*_args, **_kwargs):
        pass

    module, stream = types.ModuleType(f"torch.{device_type}"), streams.Stream()
    vars(module).update(
        dict.fromkeys(
            ["set_device", "set_stream", "empty_cache", "manual_seed_all", "reset_peak_memory_stats"], nothing
        ),
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 8,
        current_device=lambda: 0,
        device=lambda _: contextlib.nullcontext(),
        Stream=streams.Stream,
        Event=streams.Event,
        stream=contextlib.nullcontext,
        current_stream=lambda *_: stream,
        synchronize=lambda *_: stream.synchronize(),
        max_memory_allocated=lambda *_: log.current().peak,
        memory_allocated=lambda *_: log.held_bytes(),
        get_device_name=lambda *_: "the pretend accelerator",
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # The kernels draw from the CPU's generator.
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
    )
    return module
