"""Sees every collective below Python, where those of DDP, FSDP2, DTensor and compiled code pass.

A kernel at the BackendSelect key, which every call has, records the call and redispatches.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable
from threading import get_ident
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from safecoll._checks import announcement
from safecoll._checks.observer import GroupObserver
from safecoll._checks.record import operators
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Receipt
from safecoll._checks.record.operators import Inspection
from safecoll._core.buffers import pending
from safecoll._core.buffers.layout import tensors_in
from safecoll._core.buffers.specs import UNUSUAL, TensorSpec, spec_of
from safecoll._core.settings import settings
from safecoll._core.signals import Postponed, keep_result
from safecoll._faults import site
from safecoll._torch import dispatcher, frames, nccl
from safecoll._torch.compiler import traced_whole_or_eager
from safecoll._torch.devices import Accelerator

ObserverOf: TypeAlias = Callable[[Any, str], GroupObserver | None]

_MAX_KNOWN_CALLS = 512
_UNSEEN = Inspection(None, is_sound=True)


class _Thread(threading.local):
    """Each thread's own."""

    # The device of the transfers in an open batch, whose own works mean nothing.
    batch_device: Accelerator | None = None


_thread = _Thread()
_callers: set[int] = set()
_undos: list[Callable[[], None]] = []


def install(observer_of: ObserverOf) -> None:
    if _undos:
        return
    library = torch.library.Library("c10d", "IMPL")
    _undos.append(lambda: dispatcher.destroy_library(library))
    _undos.append(nccl.follow(_note_batch))
    for name in (*operators.COLLECTIVES, *operators.TRANSFERS):
        operator = dispatcher.c10d_operator(name)
        if operator:
            kernel = _Kernel(name, operator, observer_of).kernel
            library.impl(name, kernel, "BackendSelect", with_keyset=True)


def uninstall() -> None:
    """Torch would free the kernels under another thread that is in one. Then they stay, idle."""
    _callers.intersection_update(site.current_frames())
    while _undos and not _callers:
        _undos.pop()()


class _Kernel:
    """That of one operator. Any thread may be in it."""

    def __init__(self, name: str, operator: dispatcher.Operator, observer_of: ObserverOf) -> None:
        self._name = name
        self._operator = operator
        self._observer_of = observer_of
        self._is_transfer = name in operators.TRANSFERS
        self._is_wildcard = name == "recv_any_source_"
        self._has_splits = name == "alltoall_base_"
        self._keys_below = dispatcher.keys_below_backend_select()
        # The places of its arguments. Those that it lacks are 0, which is always of tensors.
        at = collections.defaultdict(int, {each: i for i, each in enumerate(operator.arguments)})
        self._group_at = at["process_group"]
        self._op_at = at["reduce_op"]
        self._root_at = at["root_rank"] or at["dst"] or at["src"]
        self._tag_at = at["tag"]
        self._async_at = at["async_op"] or len(operator.arguments)
        # By group, op, root and specs: the inspection of a sound call.
        self._known: dict[tuple[Any, ...], Inspection] = {}

    @traced_whole_or_eager  # A compiled function's graph break leads here.
    def kernel(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        _callers.add(get_ident())
        group = dispatcher.unbox_group(args[self._group_at])
        announced = announcement.take(group)
        op = None
        if self._op_at:
            op = dispatcher.boxed_op_name(args[self._op_at])
        tensors = tensors_in(args[: self._group_at])
        observer = None
        call, is_sound = _UNSEEN
        if tensors and (not announced or announced.fingerprint):
            specs = tuple(map(spec_of, tensors))
            if specs[0] is UNUSUAL:
                device_type = tensors[0].device.type
            else:
                device_type = specs[0].device_type
            observer = self._observer_of(group, device_type)
        if observer and announced and not self._is_transfer:
            call = announced.fingerprint
        elif observer:
            call, is_sound = self._inspect(args, op, tensors, specs, observer.call_log)
            if self._is_wildcard and announced:  # Its buffer may be a stand-in for an empty one.
                call = announced.fingerprint

        redispatch = self._operator.redispatch
        if kwargs:
            redispatch = functools.partial(redispatch, **kwargs)
        results: list[Any] = []
        receipt = Receipt()
        tag = args[self._tag_at] if self._is_transfer else 0
        is_async = True
        postponed = None
        if announced:
            announced.sent = map(self._work_in, results)
        try:
            if observer and call and is_sound:
                is_async = self._is_async(args, observer.call_log)
                try:
                    observer.record(call, receipt, is_async, tag)
                except Postponed as interruption:
                    postponed = interruption.error
                if self._op_at and settings.traces_nans:
                    observer.trace(receipt, tensors_in([args[self._group_at - 1]]), op)
            keep_result(results, redispatch, (keys & self._keys_below, *args))
            if observer and call and not is_sound:
                observer.record(call, receipt, True, tag)
        except BaseException:
            if observer and not results:
                observer.call_log.retract(receipt.ticket)
            raise
        [result] = results
        if postponed:
            _finish_and_raise(None if announced else self._work_in(result), postponed)
        if observer and self._is_wildcard:
            observer.call_log.note_wildcard(self._work_in(result))
        elif observer and observer.call_log.device and not announced:
            self._note_queued(observer.call_log.device, group, result, is_async)
        return result

    def _inspect(
        self,
        args: Any,
        op: str | None,
        tensors: list[Tensor],
        specs: tuple[TensorSpec, ...],
        call_log: CallLog,
    ) -> Inspection:
        size = len(call_log.members)
        root = args[self._root_at] if self._root_at else None
        if self._is_transfer:
            return operators.inspect_transfer(
                self._name, tensors[0], root, args[self._tag_at], size
            )
        signature = call_log.key, op, root, specs
        found = self._known.get(signature)
        if found:
            return found
        is_nccl = call_log.device is not None
        found = operators.inspect_collective(self._name, args, op, tensors, size, is_nccl)
        if found.is_sound and UNUSUAL not in specs and not self._has_splits:
            if len(self._known) >= _MAX_KNOWN_CALLS:
                self._known.clear()
            self._known[signature] = found
        return found

    def _is_async(self, args: Any, call_log: CallLog) -> bool:
        if not self._is_transfer:  # The dispatcher leaves out arguments that have their defaults.
            return len(args) <= self._async_at or bool(args[self._async_at])
        if call_log.progress or not call_log.is_on_one_host:
            return not frames.is_in_a_blocking_transfer()
        return True

    def _work_in(self, result: Any) -> Any:
        if self._operator.returns_tensors:
            _, result = result
        return dispatcher.unbox_work(result)

    def _note_queued(self, device: Accelerator, group: Any, result: Any, is_async: bool) -> None:
        """A barrier must know of plain torch's calls that may be waiting for a peer."""
        if self._is_transfer:
            _thread.batch_device = device
            work = self._work_in(result)
            if work:
                pending.note_transfer(device, work.is_completed)
        elif is_async and frames.is_in_an_async_collective():
            work = self._work_in(result)
            if work:
                pending.note_collective(device, id(group), work.is_completed)


def _note_batch(work: Any) -> None:
    device = _thread.batch_device
    _thread.batch_device = None
    if device and work:
        pending.note_transfer(device, work.is_completed)


def _finish_and_raise(work: Any, error: BaseException) -> NoReturn:
    if work:
        with contextlib.suppress(RuntimeError):  # The handler's error is the one to raise.
            work.wait()
    raise error
