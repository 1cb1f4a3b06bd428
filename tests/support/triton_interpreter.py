"""Teach Triton's interpreter bf16, and spare it the work that has no effect on what a kernel computes."""

import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from longshard.kernels import triton as backend


@functools.cache
def install():
    """Patch the interpreter for the rest of this process."""
    _compute_in_bf16()
    backend.INTERPRETER_DTYPES.add(torch.bfloat16)
    _patch_the_language_once_per_launch()
    # The interpreter repeats every 32-bit sum and product in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _compute_in_bf16():
    """The interpreter holds bf16 as 16-bit integers. On its own it would compute on those, and never round up."""
    cast, convert = InterpreterBuilder.cast_impl, InterpreterBuilder.create_fp_to_fp
    dot, binary, unary = InterpreterBuilder.create_dot, InterpreterBuilder.binary_op, InterpreterBuilder.unary_op

    def cast_impl(builder, source, dtype):
        return (
            _rounded(_widened(source).data) if dtype.scalar == tl.bfloat16 else cast(builder, _widened(source), dtype)
        )

    def create_fp_to_fp(builder, source, dtype, rounding):
        has_bf16 = tl.bfloat16 in (source.dtype.scalar, dtype.scalar)
        return cast_impl(builder, source, dtype) if has_bf16 else convert(builder, source, dtype, rounding)

    def in_fp32(operation):
        def run(builder, *arguments):
            *operands, function = arguments
            result = operation(builder, *map(_widened, operands), function)
            is_bf16 = operands[0].dtype.scalar == tl.bfloat16 and result.data.dtype != bool
            return _rounded(result.data) if is_bf16 else result

        return run

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_fp_to_fp = cast_impl, create_fp_to_fp
    InterpreterBuilder.binary_op, InterpreterBuilder.unary_op = in_fp32(binary), in_fp32(unary)
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, _widened(a), _widened(b), *rest)
    InterpreterBuilder.get_bf16 = lambda _, value: _rounded(np.array([value]))


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(values):
    """Round as torch and a GPU do, to the nearest and on a tie to the even."""
    bits = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16().view(torch.uint16)
    return TensorHandle(bits.numpy(), tl.bfloat16)


def _patch_the_language_once_per_launch():
    """The interpreter patches all of `triton.language` at every call of a device function, though it stays patched."""
    patch_language, launch, patched_modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None  # only a launch uses the result, and its call is the first
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(executor, *args, **kwargs):
        patched_modules.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
