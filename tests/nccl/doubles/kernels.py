"""A test double for CUDA kernels: on cuda.c's host memory, torch's CPU kernels stand in.

Unlike a real one, a kernel holds the host until its stream has got that far. Only those that a
copy-back or FSDP's reduction uses are queued, and only on a busy side stream.
"""

import ctypes
import os
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# They launch no kernel.
_KEPT = ("empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "is_pinned")
_cuda = ctypes.CDLL("libcuda.so.1")
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_captured = []
_queued = []
_QUEUED_KERNELS = ("copy_", "div_", "neg_", "add_")
_library = torch.library.Library("aten", "IMPL")
_loaded = set()


def _check_launch(operator, tensors):
    """Fail or wait where CUDA would. "The guide" is the CUDA C++ Programming Guide."""
    # Torch asks after every launch (C10_CUDA_KERNEL_LAUNCH_CHECK).
    if error := _cuda.cudaGetLastError():
        raise RuntimeError(f"CUDA error {error}, which an earlier call left")
    # The guide, "Size and Alignment Requirement".
    if any(each.data_ptr() % each.element_size() for each in tensors):
        raise RuntimeError("CUDA error: misaligned address")
    if not (tensors and os.environ.get("CUDA_DOUBLE_LAZY_LOADING")):
        return
    # Loading a kernel may wait for the whole device (the guide, "Lazy Loading", "Concurrent
    # Execution"). Torch has one for each operator, set of dtypes and kind of layout.
    name, dtypes = operator.overloadpacket.__name__, frozenset(each.dtype for each in tensors)
    is_dense = all(each.is_contiguous() for each in tensors)
    is_memcpy = name in ("copy_", "_local_scalar_dense") and is_dense and len(dtypes) == 1
    if is_memcpy or (name, dtypes, is_dense) in _loaded:
        return
    _loaded.add((name, dtypes, is_dense))
    if not _cuda.double_is_capturing(_stream(tensors[0].device)):
        _cuda.cudaDeviceSynchronize()


def _host_alias(tensor):
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    alias = torch.frombuffer(memory, dtype=tensor.dtype, count=len(memory) // tensor.element_size())
    alias = alias.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _stream(device):
    return ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)


def _capture(stream, run, results):
    targets = [t if t is None or t.is_cpu else _host_alias(t) for t in tree_leaves(results)]

    def replay(_):
        with torch.inference_mode():
            for target, value in zip(targets, tree_leaves(run()), strict=True):
                if target is not None and target.data_ptr() != value.data_ptr():
                    target.copy_(value)

    _captured.append(task := _Task(replay))
    _cuda.double_queue(stream, task, None)


class _StridedCopy(ctypes.Structure):
    _fields_ = (
        *(("to", ctypes.c_void_p), ("source", ctypes.c_void_p)),
        *(("width", ctypes.c_long), ("dims", ctypes.c_long)),
        *((name, ctypes.c_long * 16) for name in ("sizes", "to_strides", "source_strides")),
    )


def _can_be_queued(operator, args):
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    if operator.overloadpacket.__name__ not in _QUEUED_KERNELS:
        return False
    if not all(each.is_cuda and each.device == args[0].device for each in tensors):
        return False
    stream = _stream(args[0].device)
    is_running = stream.value and not _cuda.double_is_capturing(stream)
    return bool(is_running and _cuda.cudaStreamQuery(stream))


def _queue(operator, args, kwargs):
    stream, target = _stream(args[0].device), args[0]
    traits = lambda t: (t.dtype, t.shape, t.is_conj(), t.is_neg())  # noqa: E731
    if operator.overloadpacket.__name__ == "copy_" and traits(target) == traits(args[1]):
        width = target.element_size()
        strides = [tuple(width * step for step in each.stride()) for each in args[:2]]
        places = target.data_ptr(), args[1].data_ptr()
        copy = _StridedCopy(*places, width, target.dim(), tuple(target.shape), *strides)
        _cuda.double_queue_copy(stream, ctypes.byref(copy))
        return target
    aliases = tree_map_only(torch.Tensor, _host_alias, args)

    def run(_):
        with torch.inference_mode():
            operator.overloadpacket(*aliases, **kwargs)

    _queued.append(task := _Task(run))
    _cuda.double_queue(stream, task, None)
    return target


def _keep_busy(cycles):
    _cuda.double_keep_busy(_stream(None), ctypes.c_long(cycles // 2000))


def _on_host(operator):
    def kernel(*args, **kwargs):
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        _check_launch(operator, [each for each in tensors if each.is_cuda])
        if _can_be_queued(operator, args):
            return _queue(operator, args, kwargs)
        given, devices = {}, []

        def to_host(value):
            if isinstance(value, torch.device) and value.type == "cuda":
                devices.append(value)
                return torch.device("cpu")
            if not isinstance(value, torch.Tensor):
                return value
            alias = _host_alias(value) if value.is_cuda else value
            devices.extend([value.device] * value.is_cuda)
            given[id(alias)] = value, alias
            return alias

        def to_device(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) not in given:
                return torch.empty_like(value, device=devices[0]).copy_(value)
            original, _ = given[id(value)]
            if original.shape != value.shape:  # An `out` that the operator sized.
                original.resize_(value.shape).copy_(value)
            return original

        args, kwargs = tree_map(to_host, (args, kwargs))
        streams = [_stream(device) for device in set(devices)]
        if not any(map(_cuda.double_is_capturing, streams)):
            for stream in streams:
                _cuda.double_take_turn(stream)
            # A number that torch wrapped in a tensor arrives here as a number again.
            pairs = zip(operator._schema.arguments, args, strict=False)
            is_unwrapped = any(str(a.type) == "Tensor" and type(v) is int for a, v in pairs)
            chosen = operator.overloadpacket if is_unwrapped else operator
            return tree_map(to_device, chosen(*args, **kwargs))

        # A capture changes nothing yet, so it runs on copies to learn the results' shapes.
        copies = {key: alias.clone() for key, (_, alias) in given.items()}
        given |= {id(copy): given[key] for key, copy in copies.items()}
        trial = tree_map_only(torch.Tensor, lambda alias: copies[id(alias)], (args, kwargs))
        is_new = lambda value: id(value) not in given  # noqa: E731
        tried = operator(*trial[0], **trial[1])
        if not all(isinstance(leaf, (torch.Tensor, type(None))) for leaf in tree_leaves(tried)):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        results = tree_map_only(
            torch.Tensor,
            lambda t: torch.empty_like(t, device=devices[0]) if is_new(t) else given[id(t)][0],
            tried,
        )
        _capture(streams[0], lambda: operator(*args, **kwargs), results)
        return results

    return kernel


def allow_inductor():
    """It then compiles functions that need no kernel of its own, such as matrix products."""
    import torch._inductor.scheduler

    torch._inductor.scheduler.has_triton = lambda: True


def uninstall():
    """Afterwards only what needs no kernel works, such as torch's own plain copy."""
    _library._destroy()


def install():
    torch.backends.cudnn.enabled = False
    torch.cuda._sleep = _keep_busy
    warnings.filterwarnings("ignore", r"(?s).*(CUDA|compute|cuda) capability")
    warnings.filterwarnings("ignore", r"(?s).*Overriding a previously registered kernel")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, overloaded = full_name.partition("::")
        name, _, overload = overloaded.partition(".")
        runs_kernels = has_kernel(full_name, "CUDA") or name == "copy_"
        if namespace == "aten" and runs_kernels and name not in _KEPT:
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not operator.is_view:
                _library.impl(operator, _on_host(operator), "CUDA")
