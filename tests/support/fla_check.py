"""A program that compares the `fla` backend with the reference. Its argument is `head` or `channel`, for the decay."""

import sys
from functools import partial
from importlib import import_module

import torch
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpreterBuilder

from longshard.kernels import delta_rule
from tests.support.compare import assert_near
from tests.support.delta_inputs import delta_inputs, with_gradients


class Counter(int):
    """A loop's counter, which the interpreter leaves a Python integer, and which fla's kernels cast."""

    def to(self, dtype):
        return tl.full([], int(self), dtype)


def prepare_the_interpreter():
    Autotuner.run = lambda self, *args, **kwargs: self.fn.run(*args, **kwargs, **self.configs[0].all_kwargs())
    import_module("longshard.kernels.fla").unsupported_reason = lambda _kind: None
    for name in ("common.chunk_delta_h", "kda.chunk_bwd_h", "kda.chunk_bwd_wy", "kda.chunk_fwd_h"):
        import_module(f"fla.ops.{name}").range = lambda *bounds: map(Counter, range(*bounds))
    for name, position in (("create_masked_load", 1), ("create_masked_store", 2)):
        setattr(InterpreterBuilder, name, with_a_mask_of_booleans(getattr(InterpreterBuilder, name), position))


def with_a_mask_of_booleans(method, position):
    """The interpreter makes integers of `vector & scalar`, and then refuses them as a mask."""

    def call(builder, *arguments):
        arguments[position].data = arguments[position].data.astype(bool)
        return method(builder, *arguments)

    return call


def main(decay):
    device, dtype, tolerance = (
        ("cuda", torch.bfloat16, 2e-2) if torch.cuda.is_available() else ("cpu", torch.float32, 1e-5)
    )
    if device == "cpu":
        prepare_the_interpreter()
    sizes = {"key_heads": 1, "heads": 2, "width": 32, "value_width": 64, "dtype": dtype}
    for states in ({}, {"initial_state": torch.randn(2, 2, 32, 64)}):
        inputs = delta_inputs(75, by_channel=decay == "channel", **sizes) | states
        inputs = {name: each.to(device) for name, each in inputs.items()}
        operator = partial(delta_rule, lengths=[70, 5], return_state=bool(states))
        found, expected = (with_gradients(partial(operator, backend=name), inputs) for name in ("fla", "reference"))
        assert found.keys() == expected.keys()
        for name, wanted in expected.items():
            assert_near(found[name].float(), wanted.float(), tolerance, name)


if __name__ == "__main__":
    main(sys.argv[1])
