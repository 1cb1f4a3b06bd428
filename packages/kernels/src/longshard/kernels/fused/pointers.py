"""Pointers into tensors, which a kernel indexes and adds to as in C.

Numba's own arrays would count references at every call, and have no bf16.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, overload, register_model, typeof_impl, unbox
from torch import Tensor

from .compiling import inlined

Floats: TypeAlias = Any
Ints: TypeAlias = Any
Longs: TypeAlias = Any
Bytes: TypeAlias = Any
"""A pointer to fp32, int32, int64 or bytes: an `Address` in Python, and a `Pointer` in a kernel."""
Typed: TypeAlias = tuple[Any, Callable[..., Any]]
"""What a Numba intrinsic returns: its signature, and a function that writes its LLVM instructions."""

CACHE_LINE = 64
_ELEMENTS = {torch.float32: types.float32, torch.int32: types.int32, torch.int64: types.int64, torch.uint8: types.uint8}


class Address(int):
    """The address at which a tensor begins. It keeps the tensor alive."""

    tensor: Tensor
    dtype: torch.dtype


def address(tensor: Tensor, dtype: torch.dtype | None = None) -> Any:
    """Return a pointer to the tensor's first element, which is read as `dtype` if that is given."""
    result = Address(tensor.data_ptr())
    result.tensor, result.dtype = tensor, dtype or tensor.dtype
    return result


def allocate(count: int, dtype: torch.dtype = torch.float32) -> Any:
    """Return a pointer to uninitialised memory, which torch aligns to a cache line."""
    return address(torch.empty(count, dtype=dtype, device="cpu"))


def zeros(count: int, dtype: torch.dtype = torch.float32) -> Any:
    """Return a pointer to `count` zeros."""
    return address(torch.zeros(count, dtype=dtype, device="cpu"))


@inlined
def fill(target: Floats, count: int, value: float) -> None:
    """Write `value` into the first `count` elements."""
    for position in range(count):
        target[position] = value


class Pointer(types.CPointer):
    """Numba's type for an `Address`. It is a subclass, so that other users of Numba see no new operators."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"longshard.{dtype}*"


register_model(Pointer)(models.PointerModel)


@typeof_impl.register(Address)
def _type_of(value: Address, _context: Any) -> Pointer:
    return Pointer(_ELEMENTS[value.dtype])


@unbox(Pointer)
def _unbox(kind: Pointer, value: Any, c: Any) -> Any:
    return NativeValue(c.builder.bitcast(c.pyapi.long_as_voidptr(value), c.context.get_value_type(kind)))


@intrinsic
def _advance(_typing: Any, pointer: Any, _count: Any) -> Typed:
    return pointer(pointer, types.intp), lambda _context, builder, _signature, args: builder.gep(args[0], [args[1]])


@overload(operator.add, strict=False)
def _add(pointer: Any, _count: Any) -> Any:
    return (lambda pointer, count: _advance(pointer, count)) if isinstance(pointer, Pointer) else None


@intrinsic
def as_floats(_typing: Any, pointer: Any) -> Typed:
    """Return the same address as a pointer to fp32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return Pointer(types.float32)(pointer), emit


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call of one of LLVM's own functions, or of the C library's."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Emit a prefetch of one cache line."""
    # The options ask for a read, into every level of the cache, of data and not of instructions.
    options = map(cgutils.int32_t, (0, 3, 1))
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, cgutils.voidptr_t), *options)


@intrinsic
def prefetch(_typing: Any, pointer: Any) -> Typed:
    """Begin to load a cache line. Any address is safe."""
    return types.void(pointer), lambda _context, builder, _signature, args: emit_prefetch(builder, args[0])
