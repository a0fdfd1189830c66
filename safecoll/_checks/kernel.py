"""Sees every collective below Python, where those of DDP, FSDP2, DTensor and compiled code pass.

A kernel at the BackendSelect key, which every call has, records the call and redispatches.
"""

import collections
import contextlib
import functools
import time
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any, NoReturn, TypeAlias

import torch

from safecoll._checks import announcement
from safecoll._checks.announcement import Announcement
from safecoll._checks.observer import GroupObserver
from safecoll._checks.record import ahead, operators
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Receipt
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._core.buffers import pending
from safecoll._core.buffers.layout import tensors_in
from safecoll._core.buffers.specs import UNUSUAL, spec_of
from safecoll._core.signals import Postponed, keep_result
from safecoll._faults import stacks
from safecoll._torch import dispatcher, frames, observing
from safecoll._torch.changes import Changes
from safecoll._torch.compiler import traced_whole_or_eager
from safecoll._torch.dispatcher import boxed_op_name
from safecoll._torch.observing import unbox_group
from safecoll._torch.owners import waits_for_peers

ObserverOf: TypeAlias = Callable[[Any, str], GroupObserver | None]


_MAX_KNOWN_CALLS = 512
# Who records a call, its fingerprint, whether it looks sound, and the keys that it goes on with.
_Plan: TypeAlias = tuple[GroupObserver | None, Fingerprint | None, bool, Any]


changes = Changes()
# The threads that have been in a kernel.
_callers: set[int] = set()


def install(observer_of: ObserverOf) -> None:
    if changes:
        return
    library = torch.library.Library("c10d", "IMPL")
    changes.note("c10d operators", lambda: observing.destroy_library(library))
    observing.follow_estimates(changes)
    for name in (*operators.COLLECTIVES, *operators.P2P):
        operator = dispatcher.c10d_operator(name)
        if operator:
            kernel = _Kernel(name, operator, observer_of).kernel
            library.impl(name, kernel, "BackendSelect", with_keyset=True)


def note_this_thread() -> None:
    """Every kernel that `changes` holds must call this first."""
    _callers.add(get_ident())


def uninstall() -> None:
    """Torch would free the kernels under another thread that is in one. Then they stay, idle."""
    _callers.discard(get_ident())
    if _callers and stacks.CAN_BE_READ:
        _callers.intersection_update(stacks.of_other_threads())
    if not _callers:
        changes.undo()


class _Kernel:
    """Records the calls of one c10d operator. Any thread may be in it."""

    def __init__(self, name: str, operator: dispatcher.Operator, observer_of: ObserverOf) -> None:
        self._name = name
        self._operator = operator
        self._observer_of = observer_of
        self._is_p2p = name in operators.P2P
        self._is_wildcard = name == "recv_any_source_"
        self._has_splits = name == "alltoall_base_"
        self._keys_below = observing.keys_below_backend_select()
        # The places of its arguments. Those that it lacks are 0, which is always of tensors.
        at = collections.defaultdict(int, {each: i for i, each in enumerate(operator.arguments)})
        self._group_at = at["process_group"]
        self._has_one_list = self._group_at == 1 and name != "barrier"
        self._op_at = at["reduce_op"]
        self._root_at = at["root_rank"] or at["dst"] or at["src"]
        self._tag_at = at["tag"]
        self._async_at = at["async_op"] or len(operator.arguments)
        # By group, op, root and specs: the plan of a sound call, but for its observer.
        self._known: dict[tuple[Any, ...], tuple[Fingerprint | None, bool, Any]] = {}

    @traced_whole_or_eager  # A compiled function's graph break leads here.
    @waits_for_peers
    def kernel(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        _callers.add(get_ident())
        group = unbox_group(args[self._group_at])
        announced = announcement.take(group)
        op = boxed_op_name(args[self._op_at]) if self._op_at else None
        tensors = args[0] if self._has_one_list else tensors_in(args[: self._group_at])
        observer, call, is_sound, onward = self._plan(keys, group, args, tensors, op, announced)
        redispatch = self._operator.redispatch
        if kwargs:
            redispatch = functools.partial(redispatch, **kwargs)
        results: list[Any] = []
        if announced:
            announced.sent = map(self._work_in, results)
        if observer is None or call is None:
            keep_result(results, redispatch, (onward, *args))
            return results[0]

        call_log = observer.call_log
        receipt = Receipt()
        tag = args[self._tag_at] if self._is_p2p else 0
        is_async = self._is_async(args, call_log)
        gpu = tensors[0].device.index if call_log.progress else None
        postponed = None
        try:
            if is_sound:
                try:
                    observer.record(call, receipt, is_async, tag, gpu, args[self._group_at - 1])
                except Postponed as interruption:
                    postponed = interruption.error
            keep_result(results, redispatch, (onward, *args))
            if not is_sound:
                observer.record(call, receipt, True, tag, gpu)
        except BaseException:
            if not results:
                call_log.retract(receipt.call_id)
            raise
        [result] = results
        if postponed:
            _finish_and_raise(None if announced else self._work_in(result), postponed)
        if self._is_wildcard:
            call_log.note_wildcard(self._work_in(result))
        elif call_log.device and not announced:
            self._note_queued(observer, group, result, is_async, receipt)
        return result

    def _plan(
        self,
        keys: Any,
        group: Any,
        args: Any,
        tensors: Any,
        op: str | None,
        announced: Announcement | None,
    ) -> _Plan:
        if not tensors or (announced and not announced.fingerprint):
            return None, None, True, keys & self._keys_below
        specs = tuple(map(spec_of, tensors))
        device_type = tensors[0].device.type if specs[0] is UNUSUAL else specs[0].device_type
        observer = self._observer_of(group, device_type)
        if observer is None:
            return None, None, True, keys & self._keys_below
        if announced and (self._is_wildcard or not self._is_p2p):
            return observer, announced.fingerprint, True, keys & self._keys_below
        call_log = observer.call_log
        size = len(call_log.members)
        root = args[self._root_at] if self._root_at else None
        if self._is_p2p:
            found = operators.inspect_p2p(self._name, tensors[0], root, args[self._tag_at], size)
            return observer, *found, keys & self._keys_below
        signature = call_log.key, op, root, specs
        known = self._known.get(signature)
        if known is None:
            is_nccl = call_log.device is not None
            found = operators.inspect_collective(self._name, args, op, tensors, size, is_nccl)
            known = *found, keys & self._keys_below
            if found.is_sound and UNUSUAL not in specs and not self._has_splits:
                if len(self._known) >= _MAX_KNOWN_CALLS:
                    self._known.clear()
                self._known[signature] = known
        return observer, *known

    def _is_async(self, args: Any, call_log: CallLog) -> bool:
        if not self._is_p2p:  # The dispatcher leaves out arguments that have their defaults.
            return len(args) <= self._async_at or bool(args[self._async_at])
        if call_log.progress or not call_log.is_on_one_host:
            return not frames.is_in_a_blocking_p2p_call()
        return True

    def _work_in(self, result: Any) -> Any:
        if self._operator.returns_tensors:
            _, result = result
        return dispatcher.unbox_work(result)

    def _note_queued(
        self, observer: GroupObserver, group: Any, result: Any, is_async: bool, receipt: Receipt
    ) -> None:
        """A barrier must know of plain torch's calls that may be waiting for a peer.

        Their works would keep their tensors alive, so none is kept.
        """
        call_log = observer.call_log
        assert call_log.device
        caller = frames.torch_function_above_the_kernel() if is_async else None
        async_op = bool(caller.f_locals.get("async_op")) if caller else None
        if self._is_p2p and call_log.p2p_log and receipt.call_id:
            unmet = call_log.p2p_log.of_plain_torch
            is_first = not unmet
            unmet[receipt.call_id.route] = receipt.call_id, time.monotonic()
            comparison = observer.registry.get(call_log.key)
            if is_first and comparison:
                are_met = functools.partial(ahead.is_all_p2p_met, comparison)
                pending.note_p2p(call_log.device, pending.Source(group), are_met)
        elif caller and async_op:
            work = self._work_in(result)
            if work:
                # It must live until torch returns it, or the program would get another object.
                caller.f_locals["_safecoll_work"] = work
                is_done = functools.partial(_is_done_or_dropped, weakref.ref(work))
                pending.note_collective(call_log.device, pending.Source(group), is_done)
        for listener in observer.wait_listeners:
            if self._is_p2p or async_op is not None:
                listener.on_unseen_wait()
            elif not is_async:
                listener.after_wait()


def _is_done_or_dropped(reference: weakref.ref[Any]) -> bool:
    """Whether the work has finished or is gone. After that only the ranks' counts show a wait."""
    work = reference()
    return work is None or bool(work.is_completed())


def _finish_and_raise(work: Any, error: BaseException) -> NoReturn:
    if work:
        with contextlib.suppress(RuntimeError):  # The handler's error is the one to raise.
            work.wait()
    raise error
