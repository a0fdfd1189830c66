"""The direct path: synchronous calls into libnccl, on torch's communicator and current stream."""

from __future__ import annotations

import functools
import time
from itertools import starmap
from typing import Any

import torch
from typing_extensions import override

from safecoll._backends import libnccl
from safecoll._backends.deadline import Track, deadline_of
from safecoll._backends.libnccl import IN_PROGRESS
from safecoll._backends.nccl_calls import NcclCalls
from safecoll._backends.transport import Transport
from safecoll._checks.record import marks, origin, site
from safecoll._checks.record.ledger import Ledger
from safecoll._checks.record.marks import MASK
from safecoll._checks.record.origin import patched
from safecoll._errors import log
from safecoll._torch import devices, groups, hooks, nccl
from safecoll._torch.dispatcher import profiler
from safecoll._torch.operations import Step

_SPIN_SECONDS = 0.001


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
        self._communicator, self._calls_so_far, self._has_failed = backend
        self._is_auto, self._hooks, self._through_torch = is_auto, hooks.of(group), through_torch
        self._current_device, self._current_stream, self._is_capturing = devices.raw_cuda_getters()
        self._place = group.rank(), group.size()
        list_form = nccl.list_form(groups.backend_name(group, "cuda"))
        self._calls = NcclCalls(self._nccl, group.rank(), list_form).by_operation
        self._device_of: dict[int, int] = {}
        self.detour = None

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        (operation, buffers, op, root), deadline = step, self._deadline
        if async_op or not (prepare := self._calls.get(operation)):
            return self._decline(works, step, async_op, self.detour)
        may_be_missed = self._is_auto and (profiler._is_profiler_enabled or self._hooks or patched)
        if may_be_missed and (watcher := self._who_would_miss_it()):
            return self._decline(works, step, async_op, watcher)
        tensor = buffers[-1]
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
            if deadline.is_closed or (self._has_failed and self._has_failed()):
                self.detour = "the group's communicator has ended"
            else:
                where = self._communicator(), stream  # Read for every call: an abort frees it.
                track = None if is_captured else deadline.tracks.get(where)
                is_known = self._device_of.get(where[0]) == index and (track or is_captured)
                if is_known or self._adopt(where, index, is_captured):
                    track = track or (None if is_captured else deadline.tracks[where])
                    return self._send(
                        works, prepare(op, root, *buffers), where, track, operation.kind
                    )
        finally:
            deadline.is_entered = False
        return self._decline(works, step, async_op, self.detour)

    def _send(
        self, works: list[Any], launch: Any, where: tuple[int, int], track: Track | None, name: str
    ) -> None:
        """A captured call has no `track`: in torch too it has no timeout."""
        (function, arguments, copies), self.detour = launch, None
        try:
            if track:  # Before the call, which blocks while NCCL connects to a peer.
                track.count += 1
                track.calls.append((track.count, name, self._ledger.count if self._ledger else 0))
                if not self._deadline.is_lit:
                    self._deadline.light()
            try:
                if type(arguments) is tuple:
                    converted = function.converted(*arguments, *where)
                    works.extend(starmap(function.unchecked, (converted,)))  # Success is 0.
                else:
                    function = self._launch_group(works, function, arguments, where)
            finally:
                if works and type(works[-1]) is int and works[-1]:
                    self._settle(works, function)
        finally:
            try:
                if track and (result := track.write_mark(track.count & MASK, 0)):
                    self._mark_again(result, track)
            finally:
                for target, source in copies if copies and works else ():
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

    def _adopt(self, where: tuple[int, int], index: int, is_captured: object) -> bool:
        """The self-check, for a communicator and a stream. It does not communicate."""
        (communicator, stream), tracks = where, self._deadline.tracks
        # Torch's first call also tells the backend which device later barriers belong on.
        if not (communicator and self._calls_so_far()):
            self.detour = "the group has no communicator in use yet"
            return False
        try:
            library = self._nccl
            questions = library.ncclCommCuDevice, library.ncclCommUserRank, library.ncclCommCount
            device, *place = (library.ask(question, communicator) for question in questions)
            if tuple(place) != self._place:
                raise OSError("libnccl does not recognise torch's communicator")
            if device != index:
                self.detour = f"the group's communicator is on device {device}"
                return False
            if not is_captured and where not in tracks:
                if not marks.have_worked(index, stream):
                    self.detour = "the GPU has yet to reach the mark of the self-check"
                    return False
                tracks[where] = Track(*where)
        except (OSError, RuntimeError) as error:
            self._give_up(error)
            return False
        self._device_of[communicator] = index
        return True

    def _mark_again(self, result: int, track: Track) -> None:
        try:
            marks.write_again(result, track.write_mark, track.count & MASK)
        except OSError as error:
            track.calls.pop()
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.detour, self._calls = f"the self-check failed: {error}", {}
        log.info("safecoll: NCCL calls go through torch, because %s.", self.detour)

    def _launch_group(
        self, works: list[Any], function: Any, calls: list[Any], where: tuple[int, int]
    ) -> Any:
        library = self._nccl
        library.check(library.ncclGroupStart, library.ncclGroupStart())
        try:
            for arguments in calls:
                if (result := function(*arguments, *where)) != IN_PROGRESS:
                    library.check(function, result)
        except BaseException:
            library.ncclGroupEnd()  # An open group would swallow this thread's later calls.
            raise
        works.extend(starmap(library.ncclGroupEnd, [()]))
        return library.ncclGroupEnd

    def _settle(self, works: list[Any], function: Any) -> None:
        """Raise the error in `works`. A non-blocking communicator may need time to queue a call."""
        start, result = time.monotonic(), works.pop()
        if result == IN_PROGRESS:
            works.append(None)
        while result == IN_PROGRESS:
            waited = time.monotonic() - start
            if waited > self._deadline.timeout:
                raise torch.distributed.DistBackendError(
                    f"NCCL's {function.__name__} is still in progress after the group's timeout "
                    f"of {self._deadline.timeout:g} s."
                )
            if waited > _SPIN_SECONDS:
                time.sleep(_SPIN_SECONDS)
            if self._deadline.is_closed or not (communicator := self._communicator()):
                raise torch.distributed.DistBackendError(
                    f"The NCCL communicator was aborted during {function.__name__}."
                )
            result = self._nccl.ask(self._nccl.ncclCommGetAsyncError, communicator)
        self._nccl.check(function, result)
