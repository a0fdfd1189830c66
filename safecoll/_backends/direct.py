"""The direct path: synchronous calls into libnccl, on torch's communicator and current stream."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable
from itertools import chain, starmap, tee
from typing import Any

import torch
from typing_extensions import override

from safecoll._backends import libnccl
from safecoll._backends.deadline import RING, Track, deadline_of
from safecoll._backends.libnccl import IN_PROGRESS, SUCCESS, Bound
from safecoll._backends.nccl_calls import Batch, NcclCalls
from safecoll._backends.shortcut import Shortcut
from safecoll._backends.transport import Transport
from safecoll._checks.record import marks
from safecoll._checks.record.ledger import Ledger
from safecoll._checks.record.marks import MASK
from safecoll._checks.record.origin import patched
from safecoll._errors import log
from safecoll._torch import devices, groups, nccl
from safecoll._torch.dispatcher import profiler
from safecoll._torch.operations import BARRIER, Operation, Step

_SPIN_SECONDS = 0.001
_MAX_BOUND_CALLS = 2048
_GOING_WELL = SUCCESS, IN_PROGRESS
# Of some results, with no Python: the first error, or else one that is in progress.
_worst_of = functools.partial(min, key=(SUCCESS, *_GOING_WELL).count)


class _Outlet:
    """A communicator and a stream that have passed the self-check, and the calls bound to them."""

    def __init__(self, communicator: int, stream: int, track: Track | None) -> None:
        """Captured calls have no `track`: in torch too they have no timeout."""
        bind = functools.partial(libnccl.load().bind, communicator, stream)
        self.bind, self.track = functools.lru_cache(_MAX_BOUND_CALLS)(bind), track


class Direct(Shortcut):
    """With `is_auto`, it leaves to torch any call which something there would miss."""

    def __init__(
        self,
        group: Any,
        backend: nccl.Internals,
        ledger: Ledger | None,
        is_auto: bool,
        through_torch: Transport,
    ) -> None:
        """Raises OSError, saying why, if the group cannot use the direct path."""
        super().__init__(group, through_torch)
        self._nccl, _ = libnccl.load(), marks.driver_function()
        self._deadline, self._ledger = deadline_of(group), ledger
        if ledger and self._deadline.unfinished not in ledger.unfinished_calls:
            ledger.unfinished_calls.append(self._deadline.unfinished)
        self._communicator, self._calls_so_far, self._error = backend
        self._is_auto = is_auto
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
            buffers = ([devices.new_cuda_float()],)  # One that was kept could outlive its pool.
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
                if outlet := self._outlets.get(key) or self._adopt(key):
                    call: Any = prepare(op, root, buffers)
                    if type(call) is tuple:
                        return self._send(works, outlet.bind(*call), call, outlet.track, operation)
                    return self._send_group(works, call, outlet, operation)
        finally:
            deadline.is_entered = False
        return self._decline(works, step, async_op, self.detour)

    def _send(
        self,
        works: list[Any],
        bound: Bound,
        symbols: Iterable[str],
        track: Track | None,
        operation: Operation,
    ) -> None:
        """A failure is put down to the first of `symbols`."""
        self.detour = result = None
        try:
            if track:  # Before the call, which blocks while NCCL connects to a peer.
                count = track.count + 1
                track.calls[count % RING] = operation, self._ledger.count if self._ledger else 0
                track.count = track.slot.issued = count
                if not self._deadline.is_lit:
                    self._deadline.light()
            try:
                for result in starmap(*bound):  # noqa: B007
                    works.append(None)
            finally:
                if result:  # Success is 0.
                    self._settle(works, result, next(iter(symbols)))
        finally:
            if track and (result := track.write_mark(track.count & MASK, 0)):
                self._mark_again(result, track)

    def _send_group(
        self, works: list[Any], batch: Batch, outlet: _Outlet, operation: Operation
    ) -> None:
        """C code makes all its calls, so a signal can neither send a part nor leave it open."""
        calls = [("ncclGroupStart",), *batch.calls, ("ncclGroupEnd",)]
        bound = [*starmap(outlet.bind, calls)]
        results, kept = tee(chain.from_iterable(starmap(starmap, bound)))
        failed = (c[0] for c, result in zip(calls, kept, strict=True) if result not in _GOING_WELL)
        try:
            whole = _worst_of, ((results,),)
            self._send(works, whole, chain(failed, ["ncclGroupEnd"]), outlet.track, operation)
        finally:
            for target, source in batch.copies if works else ():
                target.data.copy_(source.data)

    def _decline(self, works: list[Any], step: Step, async_op: bool, reason: str | None) -> None:
        self.detour = reason
        self._deadline.alarm.raise_error()
        self._launch_through_torch(works, step, async_op)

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
                self._deadline.add_track(communicator, stream)
        except (OSError, RuntimeError) as error:
            self._give_up(error)
            return None
        track = None if is_captured else tracks[communicator, stream]
        return self._outlets.setdefault(key, _Outlet(communicator, stream, track))

    def _mark_again(self, result: int, track: Track) -> None:
        try:
            marks.write_again(result, track.write_mark, track.count & MASK)
        except OSError as error:
            track.count = track.slot.issued = track.count - 1
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.detour, self._calls = f"the self-check failed: {error}", {}
        log.info("safecoll: NCCL calls go through torch, because %s.", self.detour)

    def _settle(self, works: list[Any], result: int, symbol: str) -> None:
        """Raise a call's error. A non-blocking communicator may need time to queue the call."""
        if result != IN_PROGRESS:
            works.pop()
        start = time.monotonic()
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
