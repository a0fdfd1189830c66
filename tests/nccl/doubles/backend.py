"""Test doubles for torch's two NCCL backends, on the doubles for the GPU and libnccl.

As torch's do, they hand NCCL raw pointers, and finish an async call only when they must.
"""

import functools
import os

import torch
import torch.distributed as torch_dist

from safecoll import _compat
from safecoll._backends import libnccl as binding
from safecoll._buffers import devices
from tests import ranks
from tests.nccl import wheel
from tests.nccl.doubles import libnccl
from tests.nccl.doubles.gpu import GpuDouble

CPU = torch.empty(0).get_device()
DTYPE_NAMES = {
    torch.int8: "ncclInt8",
    torch.uint8: "ncclUint8",
    torch.bool: "ncclUint8",
    torch.int32: "ncclInt32",
    torch.int64: "ncclInt64",
    torch.bfloat16: "ncclBfloat16",
    torch.float16: "ncclFloat16",
    torch.float32: "ncclFloat32",
    torch.float64: "ncclFloat64",
}
OP_NAMES = {
    "SUM": "ncclSum",
    "PRODUCT": "ncclProd",
    "AVG": "ncclAvg",
    "MAX": "ncclMax",
    "MIN": "ncclMin",
    "PREMUL_SUM": "ncclNumOps",
}


def _dtype(tensor):
    if tensor.dtype not in DTYPE_NAMES:
        raise TypeError(f"Input tensor data type is not supported for NCCL: {tensor.dtype}")
    return wheel.numbers()[DTYPE_NAMES[tensor.dtype]]


def _data(tensor):
    return tensor.data_ptr(), tensor.numel(), _dtype(tensor)


def _op(tensor, opts):
    name = opts.reduceOp.op.name
    if tensor.dtype is torch.bool:
        name = {"SUM": "MAX", "AVG": "AVG of bool"}.get(name, name)
    if name not in OP_NAMES:
        raise TypeError(f"Cannot use {name} with NCCL")
    return wheel.numbers()[OP_NAMES[name]]


def _require_contiguous(*tensors):
    for tensor in tensors:
        if not tensor.is_contiguous(
            memory_format=torch._prims_common.suggest_memory_format(tensor)
        ):
            raise ValueError("Tensors must be contiguous")


class WorkDouble(torch_dist.Work):
    """`wait()` orders a stream. CPU tensors have none, so their data moves at that moment."""

    def __init__(self, group, tensors=(), then=None):
        super().__init__()
        self.group, self.then = group, then
        self.tensors = tensors  # NCCL reads them late, so they live as long as the work.
        self.launch = group.nccl.variable("launched").value

    def finish(self):
        self.group.nccl.check(self.finish, self.group.nccl.double_finish(self.launch))
        then, self.then = self.then, None
        if then:
            then()

    def wait(self, timeout=None):
        self.group.gpu.log.append(f"{self.group.gpu.stream_name} waits for NCCL")
        self.finish()
        return True

    def is_completed(self):
        """Each look lets the call end before the next."""
        is_finished = self.group.nccl.variable("finished").value >= self.launch and not self.then
        self.finish()
        return is_finished

    def get_future(self):
        self.finish()
        return self.group.gpu.completed_future(CPU)


class BarrierDouble(WorkDouble):
    """It has no data, so it stays queued on its device's stream until the host waits for that."""

    def __init__(self, group, device, blocks_host):
        super().__init__(group)
        self.device, self.blocks_host = device, blocks_host

    def wait(self, timeout=None):
        gpu = self.group.gpu
        gpu.log.append(f"{gpu.stream_name} waits for NCCL")
        gpu.queued[gpu.stream_name, self.device].append(self.finish)
        if self.blocks_host and not gpu.capturing:
            self.finish()
        return True


class LegacyDouble(torch_dist.ProcessGroup):
    """The backend of torch 2.8. Without a `name` it has no peers, and moves nothing."""

    backend_name = "nccl"

    def __init__(self, gpu, rank=0, size=1, name="", device=CPU):
        super().__init__(rank, size)
        self.gpu, self.nccl, self.calls_run, self._name = gpu, libnccl.load(), 0, name
        self.communicator = self.nccl.double_open(name.encode(), size, rank, device)
        self.is_aborted = False
        self._token = torch.zeros(1)

    group_name = property(lambda self: self._name)
    group_desc = "undefined"

    def name(self):
        return self.backend_name

    getBackendName = name  # What torch's C++ calls.

    def _has_hooks(self):
        return False

    def abort(self):
        self.is_aborted = True
        self.nccl.ncclCommAbort(self.communicator)

    def _comm_ptr(self):
        self._require_alive()
        return self.communicator if self.calls_run else 0

    def _get_sequence_number_for_group(self):
        return self.calls_run

    def _require_alive(self):
        if self.is_aborted:
            raise torch_dist.DistBackendError("NCCL communicator was aborted")

    def _issue(self, function, calls, *tensors, then=None):
        self._require_alive()
        self.calls_run += 1
        function = getattr(self.nccl, f"nccl{function}")
        self.nccl.ncclGroupStart()
        for arguments in calls:
            function(*arguments, self.communicator, libnccl.LATE_STREAM)
        self.nccl.ncclGroupEnd()
        return WorkDouble(self, tensors, then)

    def allreduce(self, tensors, opts):
        _require_contiguous(tensor := tensors[0])
        arguments = tensor.data_ptr(), *_data(tensor), _op(tensor, opts)
        return self._issue("AllReduce", [arguments], tensor)

    def reduce(self, tensors, opts):
        _require_contiguous(tensor := tensors[0])
        arguments = tensor.data_ptr(), *_data(tensor), _op(tensor, opts), opts.rootRank
        return self._issue("Reduce", [arguments], tensor)

    def broadcast(self, tensors, opts):
        _require_contiguous(tensor := tensors[0])
        return self._issue(
            "Broadcast", [(tensor.data_ptr(), *_data(tensor), opts.rootRank)], tensor
        )

    def _allgather_base(self, whole, part, opts=None, then=None):
        _require_contiguous(whole, part)
        arguments = part.data_ptr(), whole.data_ptr(), part.numel(), _dtype(part)
        return self._issue("AllGather", [arguments], whole, part, then=then)

    def _reduce_scatter_base(self, part, whole, opts):
        arguments = whole.data_ptr(), *_data(part), _op(part, opts)
        return self._issue("ReduceScatter", [arguments], whole, part)

    all_gather_single, reduce_scatter_single = _allgather_base, _reduce_scatter_base

    def allgather(self, outputs, tensors, opts=None):
        [outputs], [tensor] = outputs, tensors
        if any(output.shape != outputs[0].shape for output in outputs):
            return self._broadcast_each(outputs, tensor)
        whole = tensor.new_empty((len(outputs), *outputs[0].shape))
        return self._allgather_base(
            whole, tensor, then=lambda: [o.copy_(p) for o, p in zip(outputs, whole, strict=True)]
        )

    def _broadcast_each(self, outputs, tensor):
        calls = [
            ((tensor if root == self.rank() else output).data_ptr(), *_data(output), root)
            for root, output in enumerate(outputs)
        ]
        return self._issue("Broadcast", calls, tensor, *outputs)

    def gather(self, outputs, tensors, opts):
        [tensor], root = tensors, opts.rootRank
        if root != self.rank():
            return self._issue("Send", [(*_data(tensor), root)], tensor)
        outputs[0][root].copy_(tensor)
        calls = [(*_data(output), peer) for peer, output in enumerate(outputs[0]) if peer != root]
        return self._issue("Recv", calls, *outputs[0])

    def barrier(self, opts):
        self.gpu.contexts.add(self.gpu.device)  # Torch allocates a tensor on the current device.
        return self._barrier(list(opts.device_ids), blocks_host=True)

    def _barrier(self, indices, blocks_host):
        self.gpu.log.append(f"barrier on {indices}")
        token = self._token
        self._issue("AllReduce", [(token.data_ptr(), *_data(token), wheel.numbers()["ncclSum"])])
        return BarrierDouble(self, next(iter(indices), self.gpu.device), blocks_host)


class Nccl2Double(LegacyDouble):
    """The backend of torch 2.16. Its device is fixed when the group is made."""

    backend_name = "nccl2"

    def __init__(self, *arguments, bound=0, **options):
        super().__init__(*arguments, **options)
        self.bound_device_id = torch.device("cuda", bound)

    def _comm_ptr(self):
        return 0 if self.is_aborted else self.communicator

    def allgather(self, outputs, tensors, opts=None):
        _require_contiguous(*outputs[0], *tensors)
        return self._broadcast_each(outputs[0], tensors[0])

    def gather(self, outputs, tensors, opts):
        _require_contiguous(*(outputs[0] if outputs else ()), *tensors)
        return super().gather(outputs, tensors, opts)

    def barrier(self, opts):
        return self._barrier(
            [self.bound_device_id.index if self.bound_device_id else 0], blocks_host=False
        )


BACKENDS = {"legacy": LegacyDouble, "nccl2": Nccl2Double}


def install(replace, gpu, served="cpu"):
    """Have safecoll take the doubles for the real thing. `replace` works like `setattr`."""
    replace(devices, "accelerator", lambda device_type: gpu)
    replace(devices, "default_accelerator", lambda: gpu)
    replace(binding, "load", libnccl.load)
    replace(_compat, "device_types", lambda group: [served])
    replace(_compat, "backend_of", lambda group, device_type: group)
    replace(_compat, "needs_torch_wrappers", lambda group: False)
    replace(_compat, "is_resizable", lambda group: False)
    replace(_compat, "GROUPS_HAVE_HOOKS", False)
    replace(_compat, "NCCL_SHOWS_COMMUNICATOR", True)


def _join(kind, rank, size, folder, **options):
    """Returns the rank's GPU."""
    os.environ["NCCL_DOUBLE_FOLDER"] = folder
    install(setattr, gpu := GpuDouble(contexts=[0]))

    def create(given, _):
        group = BACKENDS[kind](gpu, given.group_rank, given.group_size, f"group{given.group_id}")
        group.bound_device_id = None  # Or torch would look for a CUDA backend to split.
        return group

    torch_dist.Backend.register_backend("double", create, extended_api=True, devices=["cpu"])
    ranks.join(rank, size, folder, "double", **options)
    return gpu


on_legacy, on_nccl2 = (
    functools.partial(ranks.on_ranks, fabric=ranks.Fabric(functools.partial(_join, kind)))
    for kind in BACKENDS
)
