"""Transports that go round a group, and so round whatever in torch watches its calls."""

from __future__ import annotations

import functools
from itertools import starmap
from typing import Any

from typing_extensions import override

from safecoll._backends.transport import Transport
from safecoll._checks.record import origin, site
from safecoll._checks.record.origin import patched
from safecoll._torch import groups, hooks
from safecoll._torch.dispatcher import profiler
from safecoll._torch.operations import RECV, SEND, Step


class Shortcut(Transport):
    """What it cannot send, it leaves to `through_torch`."""

    def __init__(self, group: Any, through_torch: Transport) -> None:
        self._hooks, self._through_torch = hooks.of(group), through_torch

    def _who_would_miss_it(self) -> str | None:
        if profiler._is_profiler_enabled:
            return "the profiler is running"
        if patched and not origin.is_through_safecoll():
            return "under the patch, the call was not written as one of safecoll"
        return "the group has hooks, or may have" if self._hooks else None

    def _launch_through_torch(self, works: list[Any], step: Step, async_op: bool) -> None:
        if hooks.UNKNOWN not in self._hooks or profiler._is_profiler_enabled:
            return self._through_torch.launch(works, step, async_op)
        call = functools.partial(self._through_torch.launch, works, step, async_op)
        hooks.find_out(
            self._hooks, call, lambda file: site.owner_of(file) not in ("user", "package")
        )


class TransferShortcut(Shortcut):
    """Gloo sends on the caller's thread, so the way below the kernel would double its time."""

    def __init__(self, group: Any, device_type: str, through_torch: Transport) -> None:
        super().__init__(group, through_torch)
        backend = groups.backend_of(group, device_type)
        self._methods = {SEND: backend.send, RECV: backend.recv}
        self.detour = through_torch.detour

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        if step[0] not in self._methods:
            return self._through_torch.launch(works, step, async_op)
        if (profiler._is_profiler_enabled or self._hooks or patched) and self._who_would_miss_it():
            return self._launch_through_torch(works, step, async_op)
        for work in starmap(self._methods[step[0]], (step[1],)):
            works.append(work)
