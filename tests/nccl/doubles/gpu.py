"""A test double for a GPU. Tensors stay on the CPU.

It records what is asked of the device, in order, and like CUDA forbids waiting during a capture.
"""

import collections
import contextlib
from types import SimpleNamespace

import torch
from safecoll._buffers.devices import Accelerator

STREAMS = {"main": 0x7F00_0000_1000, "side": 0x7F00_0000_2000}


class StreamDouble:
    def __init__(self, gpu, name, index):
        self.gpu, self.log, self.name, self.index = gpu, gpu.log, name, index

    def __eq__(self, other):
        return (self.name, self.index) == (other.name, other.index)

    def synchronize(self):
        self.gpu.block_host(self.name, [(self.name, self.index)])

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
        # By stream and device: what must be called for the work queued there to finish.
        self.queued = collections.defaultdict(list)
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
        try:
            yield
        finally:
            self.device = previous

    @contextlib.contextmanager
    def on_side_stream(self):
        self.stream_name = "side"
        yield
        self.stream_name = "main"

    def synchronize(self, index):
        self.contexts.add(index)
        self.block_host(f"device {index}", [(name, index) for name in STREAMS])

    def block_host(self, what, streams):
        assert not self.capturing, "operation not permitted when stream is capturing"
        self.log.append(f"host waits for {what}")
        for stream in streams:
            while self.queued[stream]:
                self.queued[stream].pop(0)()

    def stream(self, index):
        return StreamDouble(self, self.stream_name, index)

    def completed_future(self, index):
        future = torch.futures.Future()
        future.set_result([])
        return future

    def raw_getters(self):
        return self.current, lambda index: STREAMS[self.stream_name]

    def keep_alive(self, tensor, stream):
        self.kept.append((tensor.data_ptr(), stream.name))
