"""The direct path: synchronous calls into libnccl, on torch's communicator and current stream."""

import functools
import time
from collections.abc import Iterable
from itertools import chain, starmap, tee
from typing import Any

import torch
from typing_extensions import override

from safecoll._core.backends.transport import Transport
from safecoll._faults import logs
from safecoll._nccl import libnccl, marks
from safecoll._nccl.calls import Batch, NcclCalls
from safecoll._nccl.deadline import Track, deadline_of
from safecoll._nccl.libnccl import IN_PROGRESS, SUCCESS, Bound
from safecoll._nccl.marks import MASK, REMEMBERED
from safecoll._torch import accelerators, direct, driver, groups, hooks, nccl, owners
from safecoll._torch.changes import is_through_the_patch, patched
from safecoll._torch.dispatcher import is_profiling
from safecoll._torch.operations import BARRIER, Step
from safecoll._torch.owners import waits_for_peers

_SPIN_SECONDS = 0.001
_MAX_BOUND_CALLS = 2048
_GOING_WELL = SUCCESS, IN_PROGRESS
# Of some results, with no Python: the first error, or else one that is in progress.
_worst_of = functools.partial(min, key=(SUCCESS, *_GOING_WELL).count)


class _BoundStream:
    """A communicator and a stream that have passed the self-check, and the calls bound to them."""

    def __init__(self, communicator: int, stream: int, track: Track | None) -> None:
        """Captured calls have no `track`: in torch too they have no timeout."""
        bind = functools.partial(libnccl.load().bind, communicator, stream)
        self.bind = functools.lru_cache(_MAX_BOUND_CALLS)(bind)
        self.track = track


class Direct(Transport):
    """The transport that calls libnccl itself.

    It leaves to `through_torch` what it cannot send; with `is_auto`, what torch would miss.
    """

    def __init__(
        self, group: Any, internals: direct.Internals, is_auto: bool, through_torch: Transport
    ) -> None:
        """Raises OSError, saying why, if the group cannot use the direct path."""
        self._nccl = libnccl.load()
        driver.function(marks.WRITE_FUNCTION)
        direct.listen(are_groups_new=False)
        self._hooks = hooks.of(group)
        self._through_torch = through_torch
        self._deadline = deadline_of(group)
        self.alarm = self._deadline.alarm
        self._communicator, self._calls_so_far, self._error = internals
        self._is_auto = is_auto
        self._current_device, self._current_stream, self._is_capturing = (
            accelerators.raw_cuda_getters()
        )
        self._place = group.rank(), group.size()
        list_form = nccl.list_form(groups.backend_name(group, "cuda"))
        self._calls = NcclCalls(group.rank(), list_form).by_operation
        # By communicator, stream, device, and whether the stream is capturing.
        self._bound_streams: dict[tuple[int, int, int, int], _BoundStream] = {}

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        prepare = self._calls.get(step.operation)
        if async_op or prepare is None:
            return self._decline(works, step, async_op, self.why_not_direct)
        if self._is_auto and (self._hooks or patched or is_profiling()):
            watcher = self._who_would_miss_it()
            if watcher:
                return self._decline(works, step, async_op, watcher)
        buffers = step.buffers
        if step.operation is BARRIER:
            buffers = (
                [torch.empty(1, dtype=torch.float32, device="cuda")],
            )  # One that was kept could outlive its pool.
        tensor = buffers[-1]
        if type(tensor) is list:
            tensor = tensor[0]
        index = tensor.get_device()
        if index != self._current_device():
            with torch.cuda.device(index):
                return self.launch(works, step, async_op)
        stream = self._current_stream(index)
        is_captured = stream and self._is_capturing()  # The default stream cannot capture.
        if is_captured and self._is_auto:
            return self._decline(works, step, async_op, "a CUDA graph is being captured")
        deadline = self._deadline
        try:
            deadline.is_entered = True
            if deadline.is_closed or (self._error and int(self._error())):
                self.why_not_direct = "the group's communicator has ended"
            else:  # The communicator is read for every call: an abort frees it.
                key = self._communicator(), stream, index, is_captured
                bound = self._bound_streams.get(key) or self._adopt(key)
                if bound:
                    call: Any = prepare(step.op, step.root, buffers)
                    if type(call) is tuple:
                        return self._send(works, bound.bind(*call), call, bound.track, step)
                    return self._send_group(works, call, bound, step)
        finally:
            deadline.is_entered = False
        return self._decline(works, step, async_op, self.why_not_direct)

    def _who_would_miss_it(self) -> str | None:
        if is_profiling():
            return "the profiler is running"
        if patched and is_through_the_patch():
            return "the call was made through the patched torch.distributed"
        if self._hooks:
            return "the group has hooks, or may have"
        return None

    @waits_for_peers
    def _send(
        self,
        works: list[Any],
        bound: Bound,
        symbols: Iterable[str],
        track: Track | None,
        step: Step,
    ) -> None:
        """A failure is put down to the first of `symbols`."""
        self.why_not_direct = result = None
        try:
            if track:  # Before the call, which blocks while NCCL connects to a peer.
                log = track.log
                count = log.count + 1
                log.entries[count % REMEMBERED] = track, step.operation, step.call_id
                log.count = track.latest = track.slot.issued = count
                if not self._deadline.is_armed:
                    self._deadline.arm()
            try:
                for result in starmap(*bound):  # noqa: B007 - no handler runs before the next line
                    works.append(None)
            finally:
                if result:  # Success is 0.
                    self._settle(works, result, next(iter(symbols)))
        finally:
            if track:  # Not in a function, on whose entry a signal handler could raise.
                with log.lock:
                    result = log.write(log.count & MASK, 0)
                    if result:
                        self._mark_again(result, track)

    def _send_group(
        self, works: list[Any], batch: Batch, bound_stream: _BoundStream, step: Step
    ) -> None:
        """C code makes all its calls, so a signal can neither send a part nor leave it open."""
        calls = [("ncclGroupStart",), *batch.calls, ("ncclGroupEnd",)]
        bound = [*starmap(bound_stream.bind, calls)]
        results, kept = tee(chain.from_iterable(starmap(starmap, bound)))
        failed = (c[0] for c, result in zip(calls, kept, strict=True) if result not in _GOING_WELL)
        try:
            whole = _worst_of, ((results,),)
            self._send(works, whole, chain(failed, ["ncclGroupEnd"]), bound_stream.track, step)
        finally:
            for target, source in batch.copies if works else ():
                target.data.copy_(source.data)

    def _decline(self, works: list[Any], step: Step, async_op: bool, reason: str | None) -> None:
        self.why_not_direct = reason
        self._deadline.alarm.raise_error()
        launch = functools.partial(self._through_torch.launch, works, step, async_op)
        if hooks.UNKNOWN in self._hooks and not is_profiling():
            hooks.find_out(self._hooks, launch, _is_not_the_programs)
        else:
            launch()

    def _adopt(self, key: tuple[int, int, int, int]) -> _BoundStream | None:
        """The self-check, for a communicator and a stream. It does not communicate."""
        communicator, stream, index, is_captured = key
        tracks = self._deadline.tracks
        # Torch's first call also tells the backend which device later barriers belong on.
        if not (communicator and self._calls_so_far()):
            self.why_not_direct = "the group has no communicator in use yet"
            return None
        try:
            library = self._nccl
            questions = library.ncclCommCuDevice, library.ncclCommUserRank, library.ncclCommCount
            device, *place = (library.ask(question, communicator) for question in questions)
            if tuple(place) != self._place:
                raise OSError("libnccl does not recognise torch's communicator")
            if device != index:
                self.why_not_direct = f"the group's communicator is on device {device}"
                return None
            if not is_captured and (communicator, stream) not in tracks:
                if not self._deadline.add_track(communicator, stream, index):
                    self.why_not_direct = "the GPU has yet to reach the mark of the self-check"
                    return None
        except (OSError, RuntimeError) as error:
            self._give_up(error)
            return None
        track = None if is_captured else tracks[communicator, stream]
        return self._bound_streams.setdefault(key, _BoundStream(communicator, stream, track))

    def _mark_again(self, result: int, track: Track) -> None:
        try:
            marks.write_again(result, track.log.write, track.log.count & MASK)
        except OSError as error:  # The call gets no deadline, rather than one that it cannot meet.
            track.log.count = track.latest = track.slot.issued = track.latest - 1
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.why_not_direct = f"the self-check failed: {error}"
        self._calls = {}
        logs.log.info("safecoll: NCCL calls go through torch, because %s.", self.why_not_direct)

    @waits_for_peers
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


def _is_not_the_programs(file: str) -> bool:
    return owners.owner_of(file) not in ("user", "package")
