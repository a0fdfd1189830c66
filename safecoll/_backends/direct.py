"""The direct path: synchronous calls into libnccl, on torch's communicator and current stream."""

from __future__ import annotations

import functools
import time
from itertools import starmap
from typing import Any

import torch
from typing_extensions import override

from safecoll._backends import libnccl
from safecoll._backends.deadline import RING, Track, deadline_of
from safecoll._backends.libnccl import IN_PROGRESS, Bound, Call
from safecoll._backends.nccl_calls import Batch, NcclCalls, barrier_buffer
from safecoll._backends.transport import Transport
from safecoll._checks.record import marks, origin, site
from safecoll._checks.record.ledger import Ledger
from safecoll._checks.record.marks import MASK
from safecoll._checks.record.origin import patched
from safecoll._errors import log
from safecoll._torch import devices, groups, hooks, nccl
from safecoll._torch.dispatcher import profiler
from safecoll._torch.operations import BARRIER, Step

_SPIN_SECONDS = 0.001
_MAX_BOUND_CALLS = 2048


class _Outlet(dict[Call, Bound]):
    """A communicator and a stream that have passed the self-check, and the calls bound to them."""

    def __init__(self, communicator: int, stream: int, track: Track | None) -> None:
        """Captured calls have no `track`: in torch too they have no timeout."""
        self._where, self.track = (communicator, stream), track

    def __missing__(self, call: Call) -> Bound:
        if len(self) >= _MAX_BOUND_CALLS:
            self.clear()
        bound = self[call] = libnccl.load().bind(call, *self._where)
        return bound


class Direct(Transport):
    """A transport for one group. What it cannot send, it leaves to `through_torch`.

    With `is_auto` that includes any call which something in torch is there to see.
    """

    def __init__(
        self,
        group: Any,
        backend: nccl.Internals,
        ledger: Ledger | None,
        is_auto: bool,
        through_torch: Transport,
    ) -> None:
        """Raises OSError, saying why, if the group cannot use the direct path."""
        self._nccl, _ = libnccl.load(), marks.driver_function()
        self._deadline, self._ledger = deadline_of(group), ledger
        self._communicator, self._calls_so_far, self._error = backend
        self._is_auto, self._hooks, self._through_torch = is_auto, hooks.of(group), through_torch
        self._current_device, self._current_stream, self._is_capturing = devices.raw_cuda_getters()
        self._place = group.rank(), group.size()
        list_form = nccl.list_form(groups.backend_name(group, "cuda"))
        self._calls = NcclCalls(group.rank(), list_form).by_operation
        # By communicator, stream, device, and whether the stream is capturing.
        self._outlets: dict[tuple[int, int, int, int], _Outlet] = {}
        self.detour = None

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        operation, buffers, op, root = step
        if async_op or (prepare := self._calls.get(operation)) is None:
            return self._decline(works, step, async_op, self.detour)
        may_be_missed = profiler._is_profiler_enabled or self._hooks or patched
        if may_be_missed and self._is_auto and (watcher := self._who_would_miss_it()):
            return self._decline(works, step, async_op, watcher)
        if operation is BARRIER:
            buffers = ([barrier_buffer()],)
        tensor, deadline = buffers[-1], self._deadline
        index = (tensor[0] if type(tensor) is list else tensor).get_device()
        if index != self._current_device():
            with torch.cuda.device(index):
                return self.launch(works, step, async_op)
        stream = self._current_stream(index)
        is_captured = stream and self._is_capturing()  # The default stream cannot capture.
        if is_captured and self._is_auto:
            return self._decline(works, step, async_op, "a CUDA graph is being captured")

        try:
            deadline.is_entered = True
            if deadline.is_closed or (self._error and int(self._error())):
                self.detour = "the group's communicator has ended"
            else:  # The communicator is read for every call: an abort frees it.
                key = self._communicator(), stream, index, is_captured
                outlet = self._outlets.get(key)
                if outlet is not None or (outlet := self._adopt(key)) is not None:
                    return self._send(works, prepare(op, root, buffers), outlet, operation.kind)
        finally:
            deadline.is_entered = False
        return self._decline(works, step, async_op, self.detour)

    def _send(self, works: list[Any], call: Any, outlet: _Outlet, name: str) -> None:
        track, self.detour = outlet.track, None
        try:
            if track:  # Before the call, which blocks while NCCL connects to a peer.
                count = track.count + 1
                track.calls[count % RING] = name, self._ledger.count if self._ledger else 0
                track.count = count
                if not self._deadline.is_lit:
                    self._deadline.light()
            try:
                if type(call) is tuple:
                    function, arguments = outlet[call]
                    for result in starmap(function, arguments):
                        works.append(result)  # Success is 0.
                else:
                    self._launch_group(works, call, outlet)
            finally:
                if works and works[-1] and type(works[-1]) is int:
                    self._settle(works, call[0] if type(call) is tuple else "ncclGroupEnd")
        finally:
            try:
                if track and (result := track.write_mark(track.count & MASK, 0)):
                    self._mark_again(result, track)
            finally:
                if type(call) is not tuple and works:
                    for target, source in call.copies:
                        target.data.copy_(source.data)

    def _who_would_miss_it(self) -> str | None:
        if profiler._is_profiler_enabled:
            return "the profiler is running"
        if patched and not origin.is_through_safecoll():
            return "under the patch, the call was not written as one of safecoll"
        return "the group has hooks, or may have" if self._hooks else None

    def _decline(self, works: list[Any], step: Step, async_op: bool, reason: str | None) -> None:
        self.detour = reason
        self._deadline.alarm.raise_error()
        if hooks.UNKNOWN not in self._hooks or profiler._is_profiler_enabled:
            return self._through_torch.launch(works, step, async_op)
        call = functools.partial(self._through_torch.launch, works, step, async_op)
        hooks.find_out(
            self._hooks, call, lambda file: site.owner_of(file) not in ("user", "package")
        )

    def _adopt(self, key: tuple[int, int, int, int]) -> _Outlet | None:
        """The self-check, for a communicator and a stream. It does not communicate."""
        (communicator, stream, index, is_captured), tracks = key, self._deadline.tracks
        # Torch's first call also tells the backend which device later barriers belong on.
        if not (communicator and self._calls_so_far()):
            self.detour = "the group has no communicator in use yet"
            return None
        try:
            library = self._nccl
            questions = library.ncclCommCuDevice, library.ncclCommUserRank, library.ncclCommCount
            device, *place = (library.ask(question, communicator) for question in questions)
            if tuple(place) != self._place:
                raise OSError("libnccl does not recognise torch's communicator")
            if device != index:
                self.detour = f"the group's communicator is on device {device}"
                return None
            if not is_captured and (communicator, stream) not in tracks:
                if not marks.have_worked(index, stream):
                    self.detour = "the GPU has yet to reach the mark of the self-check"
                    return None
                tracks[communicator, stream] = Track(communicator, stream)
        except (OSError, RuntimeError) as error:
            self._give_up(error)
            return None
        track = None if is_captured else tracks[communicator, stream]
        return self._outlets.setdefault(key, _Outlet(communicator, stream, track))

    def _mark_again(self, result: int, track: Track) -> None:
        try:
            marks.write_again(result, track.write_mark, track.count & MASK)
        except OSError as error:
            track.count -= 1
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.detour, self._calls = f"the self-check failed: {error}", {}
        log.info("safecoll: NCCL calls go through torch, because %s.", self.detour)

    def _launch_group(self, works: list[Any], batch: Batch, outlet: _Outlet) -> None:
        library = self._nccl
        library.check("ncclGroupStart", library.ncclGroupStart())
        try:
            for call in batch.calls:
                function, [arguments] = outlet[call]
                if (result := function(*arguments)) != IN_PROGRESS:
                    library.check(call[0], result)
        except BaseException:
            library.ncclGroupEnd()  # An open group would swallow this thread's later calls.
            raise
        works += starmap(library.ncclGroupEnd, [()])

    def _settle(self, works: list[Any], symbol: str) -> None:
        """Raise the error in `works`. A non-blocking communicator may need time to queue a call."""
        start, result = time.monotonic(), works.pop()
        if result == IN_PROGRESS:
            works.append(None)
        while result == IN_PROGRESS:
            waited = time.monotonic() - start
            if waited > self._deadline.timeout:
                raise torch.distributed.DistBackendError(
                    f"NCCL's {symbol} is still in progress after the group's timeout "
                    f"of {self._deadline.timeout:g} s."
                )
            if waited > _SPIN_SECONDS:
                time.sleep(_SPIN_SECONDS)
            if self._deadline.is_closed or not (communicator := self._communicator()):
                raise torch.distributed.DistBackendError(
                    f"The NCCL communicator was aborted during {symbol}."
                )
            result = self._nccl.ask(self._nccl.ncclCommGetAsyncError, communicator)
        self._nccl.check(symbol, result)
