"""A test double for CUDA kernels: on cuda.c's host memory, torch's CPU kernels stand in."""

import ctypes
import warnings

import torch
from torch.utils._pytree import tree_map

# They launch no kernel.
_KEPT = ("empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "is_pinned")
_cuda = ctypes.CDLL("libcuda.so.1")
_library = torch.library.Library("aten", "IMPL")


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


def _on_host(operator):
    def kernel(*args, **kwargs):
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

        _cuda.cudaDeviceSynchronize()
        args, kwargs = tree_map(to_host, (args, kwargs))
        return tree_map(to_device, operator(*args, **kwargs))

    return kernel


def install():
    torch.backends.cudnn.enabled = False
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
