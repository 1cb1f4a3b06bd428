"""The device's kernels. Each checks its call as CUDA would, logs it, and runs it on the backing tensors.

On shapes alone, floating-point tensors have no values. Small integer tensors keep theirs, for as long as they are
computed from each other, so that counts and offsets come out as in a real run.
"""

from functools import partial

import torch

from . import log, memory, streams
from .memory import backing, on_device

_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
_ALLOCATIONS = {"empty", "empty_strided", "resize_"}
_ONE_KERNEL = ("_foreach_", "_chunk_cat", "split_with_sizes_copy", "_to_copy", "copy_", "_grouped_mm", "convolution")
"""Operators that torch would decompose, and for which CUDA has kernels."""
_READ_BY_THE_HOST = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"}
_READ_BY_THE_HOST |= {"unique_consecutive", "unique_dim"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_SHAPES = {}


def register(shapes_only):
    """Give the device a kernel for every operator that has one on the CPU. They last as long as the result."""
    library = torch.library.Library("aten", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CPU") or name.startswith(_ONE_KERNEL)
        if namespace == "aten" and has_kernel:
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if name in _VIEWS:
                kernel = partial(op.redispatch, memory.CPU_KERNEL)
            else:
                kernel = partial({"copy_": _copy, "_to_copy": _to_copy}.get(name, _run), shapes_only, op)
            library.impl(op, kernel, "PrivateUse1")
    library.impl("record_stream", lambda *_: None, "PrivateUse1")
    library.impl("_has_compatible_shallow_copy_type", _may_swap_data, "PrivateUse1")
    return library


def _may_swap_data(first, second):
    return type(first) is type(second) or not any(hasattr(each, "_local_tensor") for each in (first, second))


def _run(shapes_only, op, /, *args, **kwargs):
    name, tensors = op._opname, _tensors([args, list(kwargs.values())])
    _check_devices(op, args, tensors)
    if _waits(name, args, kwargs):
        streams.host_waits(name)
    if name not in _ALLOCATIONS:
        log.current().launches[name] += 1

    backings = {id(tensor): backing(tensor) for tensor in tensors if on_device(tensor)}
    written = _written(op, args, kwargs)
    has_values = not any(each.is_meta for each in backings.values()) and not (shapes_only and "device" in kwargs)
    if not has_values:
        if name in ("_local_scalar_dense", "equal"):
            _refuse_to_read_counts(args[0])
            return 1
        for tensor in written:
            memory.block_of(tensor).forget_values()
        backings = {id(t): _without_values(backings.get(id(t), t)) for t in tensors if on_device(t) or t.ndim}
    args, kwargs = _mapped(lambda tensor: backings.get(id(tensor), tensor), (args, kwargs))
    if "device" in kwargs:
        kwargs |= {"device": torch.device("cpu" if has_values else "meta"), "pin_memory": None}
    with torch._C._AutoDispatchBelowADInplaceOrView():
        results = (_compute if has_values or written else _infer_shapes)(op, args, kwargs)

    for tensor in written:
        if backings[id(tensor)].shape != tensor.shape:  # resized, as an `out` argument may be
            memory.to_device(backings[id(tensor)], tensor)
    given = {id(backings.get(id(tensor))): tensor for tensor in tensors}

    def device_result(result):
        if id(result) in given:
            return given[id(result)]
        if shapes_only and not _keeps_values(result):
            result = _without_values(result)
        elif shapes_only and name in _ALLOCATIONS:
            result = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="cpu").zero_()
        return memory.to_device(result)

    return _mapped(device_result, results)


def _tensors(values):
    """This and the next are torch's pytree functions for an operator's arguments, at a fraction of their cost."""
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, torch.Tensor) else []


def _mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: _mapped(function, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(function, each) for each in value)
    return value


def _infer_shapes(op, args, kwargs):
    """torch's meta kernels are slow, and a model repeats the same calls in every layer."""
    key = op, repr(_mapped(_geometry, (args, kwargs)))
    if key not in _SHAPES:
        results = _compute(op, args, kwargs)
        given = {id(tensor) for tensor in _tensors([args, list(kwargs.values())])}
        if any(id(each) in given or not each.is_meta for each in _tensors(results)):
            return results
        _SHAPES[key] = results
    return _mapped(_new_without_values, _SHAPES[key])


def _geometry(tensor):
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _compute(op, args, kwargs):
    if op._opname == "histc" and not args[0].is_floating_point():  # only CUDA's takes integers
        counts = args[0].new_empty(args[1]) if args[0].is_meta else op(args[0].double(), *args[1:], **kwargs)
        return counts.to(args[0].dtype)
    if op._opname == "_assert_async" and args[0].is_meta:
        return None
    # The dispatcher hands a wrapped number to Python as a plain one, which needs another overload.
    pairs = zip(op._schema.arguments, args, strict=False)
    has_number = any(
        isinstance(value, int | float) and isinstance(each.type, torch.TensorType) for each, value in pairs
    )
    return (op.overloadpacket if has_number else op)(*args, **kwargs)


def _written(op, args, kwargs):
    if not op._schema.is_mutable:
        return []
    values = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    names = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return [each for each in _tensors([values.get(name) for name in names]) if on_device(each)]


def _check_devices(op, args, tensors):
    if op._opname in _INDEXING and on_device(args[0]):
        tensors = [each for each in args if isinstance(each, torch.Tensor)]  # the indices may be on the host
    writes_to_host = op._schema.is_mutable and isinstance(args[0], torch.Tensor) and not on_device(args[0])
    if writes_to_host or any(tensor.ndim and not on_device(tensor) for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} also got one on the host.")


def _waits(name, args, kwargs):
    if name in _INDEXING:
        return any(index.dtype == torch.bool or not on_device(index) for index in args[1] if index is not None)
    if name == "histc":  # without a range, CUDA's reads the least and the greatest value
        return not any(args[2:])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _READ_BY_THE_HOST


def _keeps_values(tensor):
    # Bytes are mostly rows of floating-point values, packed for a collective.
    return not tensor.is_floating_point() and tensor.numel() <= (2**20 if tensor.dtype == torch.uint8 else 2**21)


def _without_values(tensor):
    return tensor if tensor.is_meta else _new_without_values(tensor)


def _new_without_values(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _refuse_to_read_counts(tensor):
    if tensor.dtype in (torch.int32, torch.int64) and tensor.numel():
        raise RuntimeError("The host reads integers that come from floating-point tensors, which have no values here.")


def _to_copy(shapes_only, op, /, source, *, non_blocking=False, **options):
    device = options.get("device") or source.device
    layout = options.get("memory_format") or torch.preserve_format
    like = torch.empty_like(
        _without_values(backing(source) if on_device(source) else source),
        dtype=options.get("dtype"),
        memory_format=layout,
    )
    pinned = non_blocking and device.type == "cpu"
    result = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device, pin_memory=pinned)
    return result if result.is_meta else _copy(shapes_only, torch.ops.aten.copy_.default, result, source, non_blocking)


def _copy(shapes_only, op, /, destination, source, non_blocking=False):
    if on_device(destination) and on_device(source):
        return _run(shapes_only, op, destination, source)
    kind, host = ("to the device", source) if on_device(destination) else ("to the host", destination)
    if not host.numel() or destination.is_meta:
        return destination
    if not non_blocking:
        streams.host_waits(f"copy {kind}")
    elif not memory.is_pinned(host):
        log.current().pageable.append(log.here(f"copy {kind}"))
    log.current().launches[f"copy {kind}"] += 1
    with torch._C._AutoDispatchBelowADInplaceOrView():
        if on_device(destination):
            _upload(destination, source)
        else:
            _download(destination, source, later=non_blocking and memory.is_pinned(host), blocks=not non_blocking)
    return destination


def _upload(destination, source):
    streams.finish_copies()
    if getattr(source.untyped_storage(), "lacks_values", False):
        memory.block_of(destination).forget_values()
    if not (values := backing(destination)).is_meta:
        values.copy_(source)


def _download(destination, source, *, later, blocks):
    values = backing(source)
    if values.is_meta:
        # The destination's pages stay untouched, so that a host can pretend to hold hundreds of GiB.
        destination.untyped_storage().lacks_values = True
        if blocks:
            _refuse_to_read_counts(source)
        if destination.numel() <= 2**16:
            destination.zero_()
    elif later:
        streams.copy_later(destination, values)
    else:
        destination.copy_(values)
