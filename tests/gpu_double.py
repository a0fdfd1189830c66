"""A test double for a GPU and for NCCL, which the machines that run these tests lack.

Tensors stay on the CPU. The double records what safecoll asks of the device, in order.
"""

import contextlib
from types import SimpleNamespace

import torch
import torch.distributed as torch_dist

from safecoll._buffers.devices import Accelerator


class StreamDouble:
    def __init__(self, name, log):
        self.name, self.log = name, log

    def synchronize(self):
        self.log.append(f"host waits for {self.name}")

    def record_event(self):
        self.log.append(f"event on {self.name}")
        return SimpleNamespace(stream=self.name, query=lambda: True)

    def wait_event(self, event):
        self.log.append(f"{self.name} waits for the event on {event.stream}")


class GpuDouble(Accelerator):
    """Four devices. `contexts` holds those in use; touching any other creates a context on it."""

    def __init__(self, current=0, contexts=()):
        self.type, self.device, self.contexts = "cuda", current, set(contexts)
        self.log, self.kept, self.capturing = [], [], False
        self.streams = {name: StreamDouble(name, self.log) for name in ("main", "side")}
        self.stream_name = "main"

    def is_in_use(self):
        return bool(self.contexts)

    def count(self):
        return 4

    def current(self):
        return self.device

    def has_context(self, index):
        return index in self.contexts

    def is_capturing(self):
        return self.capturing

    @contextlib.contextmanager
    def using(self, index):
        previous, self.device = self.device, index
        self.contexts.add(index)
        yield
        self.device = previous

    @contextlib.contextmanager
    def on_side_stream(self):
        self.stream_name = "side"
        yield
        self.stream_name = "main"

    def synchronize(self, index):
        self.contexts.add(index)
        self.log.append(f"host waits for device {index}")

    def stream(self, index):
        return self.streams[self.stream_name]

    def keep_alive(self, tensor, stream):
        self.kept.append((tensor.data_ptr(), stream.name))


class WorkDouble(torch_dist.Work):
    """As on NCCL, `wait()` orders a stream and the future is complete at once.

    The data moves as late as it may: when a stream first waits for this work or a later one.
    """

    def __init__(self, group, position):
        super().__init__()
        self.group, self.position = group, position

    def wait(self, timeout=None):
        self.group.gpu.log.append(f"{self.group.gpu.stream_name} waits for NCCL")
        while self.group.finished <= self.position:
            self.group.queued[self.group.finished]()
            self.group.finished += 1
        return True

    def is_completed(self):
        return self.group.finished > self.position

    def get_future(self):
        future = torch.futures.Future()
        future.set_result([])
        return future


class NcclDouble(torch_dist.ProcessGroup):
    """Rank 0 of two ranks that hold the same values. It reads raw memory and ignores strides."""

    def __init__(self, gpu):
        super().__init__(0, 2)
        self.gpu, self.queued, self.finished, self.sent = gpu, [], 0, []
        self.collectives_run = 0

    def name(self):
        return "nccl"

    def _get_sequence_number_for_group(self):
        return self.collectives_run

    def _queue(self, action):
        self.queued.append(action)
        return WorkDouble(self, len(self.queued) - 1)

    def allreduce(self, tensors, opts):
        [tensor], op = tensors, opts.reduceOp.op.name
        self.sent.append((op, tensor.dtype))
        memory = tensor.as_strided((tensor.numel(),), (1,))
        return self._queue(lambda: memory.add_(memory) if op == "SUM" else None)

    def barrier(self, opts):
        self.gpu.contexts.add(self.gpu.device)  # Torch allocates a tensor on the current device.
        self.gpu.log.append(f"barrier on {list(opts.device_ids)}")
        return self._queue(lambda: None)
