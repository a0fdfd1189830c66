"""Sees every collective below Python, where those of DDP, FSDP2, DTensor and compiled code pass.

A kernel at the BackendSelect key, which every call has, records the call and redispatches.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from itertools import starmap
from threading import get_ident
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from safecoll._buffers import layout, pending
from safecoll._buffers.forms import UNUSUAL, form_of
from safecoll._checks.record import fingerprint, site
from safecoll._checks.record.fingerprint import Fingerprint, of_list, of_tensor, of_tensors
from safecoll._errors import Postponed
from safecoll._torch import dispatcher, frames, nccl
from safecoll._torch.compiler import traced_whole_or_eager
from safecoll._torch.devices import Accelerator
from safecoll._torch.dispatcher import boxed_op_name, unbox_group

if TYPE_CHECKING:
    from safecoll._checks.record.ledger import Ledger

LedgerOf: TypeAlias = "Callable[[Any, str], Ledger | None]"

# From an operator's arguments, its reduce op and the group's size. Later torch versions only add
# arguments at the end.
_COLLECTIVES: dict[str, Callable[[Any, Any, int], Fingerprint]] = {
    "allreduce_": lambda a, op, n: of_tensors("all_reduce", a[0], op),
    "allreduce_coalesced_": lambda a, op, n: of_tensors("all_reduce", a[0], op),
    "reduce_": lambda a, op, n: of_tensor("reduce", a[0][0], op, a[3]),
    "broadcast_": lambda a, op, n: of_tensor("broadcast", a[0][0], None, a[2]),
    "allgather_": lambda a, op, n: of_list("all_gather", a[0][0]),
    "_allgather_base_": lambda a, op, n: of_tensor("all_gather", a[1]),
    "allgather_coalesced_": lambda a, op, n: of_tensors("all_gather", a[1])._replace(is_list=True),
    "allgather_into_tensor_coalesced_": lambda a, op, n: of_tensors("all_gather", a[1]),
    "gather_": lambda a, op, n: of_tensor("gather", a[1][0], None, a[3]),
    "gather_into_tensor_": lambda a, op, n: of_tensor("gather", a[1], None, a[3]),
    "scatter_": lambda a, op, n: of_tensor("scatter", a[0][0], None, a[3]),
    "reduce_scatter_": lambda a, op, n: of_list("reduce_scatter", a[1][0], op),
    "_reduce_scatter_base_": lambda a, op, n: of_tensor("reduce_scatter", a[0], op),
    "reduce_scatter_tensor_coalesced_": lambda a, op, n: of_tensors("reduce_scatter", a[0], op),
    "alltoall_": lambda a, op, n: fingerprint.of_all_to_all_lists(a[0], a[1]),
    "alltoall_base_": lambda a, op, n: fingerprint.of_all_to_all_single(a[0], a[1], a[3], a[4], n),
    "barrier": lambda a, op, n: Fingerprint("barrier"),
}
_TRANSFERS = ("send", "recv_", "recv_any_source_")
_MAX_KNOWN_CALLS = 512


def _one_each(lists: list[list[Tensor]], like: Tensor, size: int, may_be_uneven: bool) -> bool:
    return all(
        len(tensors) == size and (may_be_uneven or all(t.shape == like.shape for t in tensors))
        for tensors in lists
    )


def _splits_fit(tensor: Tensor, splits: list[int], size: int) -> bool:
    rows = tensor.shape[0]
    fit = (len(splits), sum(splits)) == (size, rows) if splits else not rows % size
    return fit and tensor.is_contiguous()


# Whether the sizes are ones that the backend takes, given the group's size and whether it is NCCL.
_FITS: dict[str, Callable[[Any, int, bool], bool]] = {
    "allgather_": lambda a, n, is_nccl: _one_each(a[0], a[1][0], n, is_nccl),
    "gather_": lambda a, n, _: _one_each(a[0], a[1][0], n, False),
    "scatter_": lambda a, n, _: _one_each(a[1], a[0][0], n, False),
    "reduce_scatter_": lambda a, n, _: _one_each(a[1], a[0][0], n, True),
    "_allgather_base_": lambda a, n, _: a[0].numel() == n * a[1].numel(),
    "_reduce_scatter_base_": lambda a, n, _: a[1].numel() == n * a[0].numel(),
    "alltoall_": lambda a, n, is_nccl: _one_each(a[:2], a[1][0], n, is_nccl),
    "alltoall_base_": lambda a, n, _: _splits_fit(a[0], a[3], n) and _splits_fit(a[1], a[4], n),
}


class Announcement:
    """Tells the kernel that this thread's next call on `group` is safecoll's.

    With a `fingerprint`, the kernel records that if the call gets as far as the backend. Without
    one, the call has been recorded. If an exception hides the call's work, it is added to `works`.
    """

    def __init__(self, group: Any, works: list[Any], fingerprint: Fingerprint | None) -> None:
        self.group, self._works, self.fingerprint = group, works, fingerprint
        # The work, once the kernel has sent the call.
        self.sent: Iterable[Any] = ()

    def around(self, function: Callable[..., Any], *args: Any) -> None:
        """Not a context manager, whose `__exit__` a signal could cut short."""
        before, count = _thread.announcement, len(self._works)
        try:
            _thread.announcement = self
            function(*args)
        finally:
            _thread.announcement = before
            if len(self._works) == count:
                self._works += self.sent


class _Thread(threading.local):
    announcement: Announcement | None = None
    # The device of the transfers in an open batch, whose own works mean nothing.
    batch_device: Accelerator | None = None


_thread = _Thread()
_callers: set[int] = set()
_undos: list[Callable[[], None]] = []


def install(ledger_of: LedgerOf) -> None:
    if _undos:
        return
    library = torch.library.Library("c10d", "IMPL")
    _undos.append(lambda: dispatcher.destroy_library(library))
    _undos.append(nccl.follow(_note_batch))
    for name in (*_COLLECTIVES, *_TRANSFERS):
        if operator := dispatcher.c10d_operator(name):
            kernel = _kernel(name, operator, ledger_of)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)


def uninstall() -> None:
    """Torch would free the kernels under another thread that is in one. Then they stay, idle."""
    _callers.intersection_update(site.current_frames())
    while _undos and not _callers:
        _undos.pop()()


def _kernel(name: str, operator: dispatcher.Operator, ledger_of: LedgerOf) -> Callable[..., Any]:
    redispatch, below = operator.redispatch, dispatcher.KEYS_BELOW_BACKEND_SELECT
    names, is_transfer = operator.arguments, name in _TRANSFERS
    group_at, async_at = names.index("process_group"), [*names, "async_op"].index("async_op")
    has_op, root_at = "reduce_op" in names, "root_rank" in names and names.index("root_rank")
    seen_ops = dispatcher.seen_boxed_ops if has_op else None
    is_wildcard = name == "recv_any_source_"
    has_one_list, has_splits = group_at == 1 and name != "barrier", name == "alltoall_base_"
    # By ledger, op, root and forms: a sound call's fingerprint, and the keys that it goes on with.
    known: dict[tuple[Any, ...], tuple[Fingerprint, Any]] = {}

    def work_in(result: Any) -> Any:
        return dispatcher.unbox_work(result[1] if operator.returns_tensors else result)

    @traced_whole_or_eager  # A compiled function's graph break leads here.
    def kernel(keys: Any, *args: Any) -> Any:
        _callers.add(get_ident())
        group, ledger, found, is_sound, onward = unbox_group(args[group_at]), None, None, True, None
        if announced := _thread.announcement:
            if announced.group is group:
                _thread.announcement = None
            else:  # A signal handler's call, perhaps.
                announced = None
        op = boxed_op_name(args[group_at + 1]) if has_op else None
        if seen_ops is not None:
            seen_ops.setdefault(op, args[group_at + 1])
        tensors = args[0] if has_one_list else _flat(args[:group_at])
        if tensors and (not announced or announced.fingerprint):
            form = form_of(tensors[0])
            device_type = tensors[0].device.type if form is UNUSUAL else form.device_type
            ledger = ledger_of(group, device_type)
        if not ledger:
            pass
        elif is_transfer:
            found, is_sound = _inspect_transfer(name, args, tensors[0], ledger)
            if is_wildcard and announced:  # Its buffer may be a stand-in for an empty one.
                found = announced.fingerprint
        elif announced:
            found = announced.fingerprint
        elif has_splits:
            found, is_sound = _inspect(name, args, op, tensors, ledger)
        else:
            forms = (form,) if len(tensors) == 1 else (form, *map(form_of, tensors[1:]))
            if seen := known.get(signature := (ledger.key, op, root_at and args[root_at], forms)):
                found, onward = seen
            else:
                found, is_sound = _inspect(name, args, op, tensors, ledger)
                if found and is_sound and UNUSUAL not in forms:
                    if len(known) >= _MAX_KNOWN_CALLS:
                        known.clear()
                    known[signature] = found, keys & below

        results: list[Any] = []
        receipt, tag = [0], args[-1] if is_transfer else 0
        is_async, postponed = True, None
        if announced:
            announced.sent = map(work_in, results)
        try:
            if ledger and found and is_sound:
                # The dispatcher leaves out arguments that have their defaults.
                if not is_transfer:
                    is_async = len(args) <= async_at or args[async_at]
                elif ledger.progress or not ledger.is_on_one_host:
                    is_async = not frames.is_in_a_blocking_transfer()
                try:
                    ledger.record(found, None, receipt, is_async, tag)
                except Postponed as interruption:
                    postponed = interruption.error
                if ledger.tracer and has_op and receipt[0]:
                    ledger.tracer(ledger, _flat(args[group_at - 1 : group_at]), op)
            for result in starmap(redispatch, ((onward or keys & below, *args),)):
                results.append(result)
            if not is_sound and ledger and found:
                ledger.record(found, None, receipt, True, tag)
        except BaseException:
            if ledger and not results:
                ledger.retract(receipt)
            raise
        if postponed:
            _finish_and_raise(None if announced else work_in(result), postponed)
        if not ledger:
            pass
        elif is_wildcard:
            ledger.note_wildcard(work_in(result))
        elif not ledger.device or announced:
            pass
        elif is_transfer:
            _thread.batch_device = ledger.device
            if work := work_in(result):
                pending.note_transfer(ledger.device, work.is_completed)
        elif is_async and frames.is_in_an_async_collective() and (work := work_in(result)):
            pending.note_collective(ledger.device, id(group), work.is_completed)
        return result

    return kernel


def _note_batch(work: Any) -> None:
    device, _thread.batch_device = _thread.batch_device, None
    if device and work:
        pending.note_transfer(device, work.is_completed)


def _finish_and_raise(work: Any, error: BaseException) -> NoReturn:
    if work:
        with contextlib.suppress(RuntimeError):  # The handler's error is the one to raise.
            work.wait()
    raise error


def _inspect_transfer(
    name: str, args: Any, tensor: Tensor, ledger: Ledger
) -> tuple[Fingerprint | None, bool]:
    peer = None if name == "recv_any_source_" else args[2]
    if tensor.layout is not torch.strided or not 0 <= (peer or 0) < len(ledger.members):
        return None, False
    found = of_tensor("send" if name == "send" else "recv", tensor, None, peer)
    return found, tensor.is_contiguous() and args[-1] >= 0


def _inspect(
    name: str, args: Any, op: str | None, tensors: list[Tensor], ledger: Ledger
) -> tuple[Fingerprint | None, bool]:
    """The fingerprint, and whether the backend is likely to take the call.

    One that it rejects is never sent, and so disagrees with nobody. A doubtful call is therefore
    recorded only once the backend has taken it.
    """
    size, is_nccl, found = len(ledger.members), ledger.device is not None, None
    try:
        found = _COLLECTIVES[name](args, op, size)
        dtype = tensors[0].dtype
        for tensor in tensors:
            if tensor.layout is not torch.strided or tensor.dtype is not dtype:
                return found, False
        if is_nccl and not layout.suits_nccl(tensors, op):
            return found, False
        has_a_root = found.root is None or 0 <= found.root < size
        return found, has_a_root and (name not in _FITS or _FITS[name](args, size, is_nccl))
    except (IndexError, RuntimeError):  # Malformed, so the backend will say what is wrong.
        return found, False


def _flat(values: Any) -> list[Tensor]:
    """The tensors in nested lists."""
    tensors: list[Tensor] = []
    for value in values:
        if type(value) is not list:
            tensors.append(value)
        else:
            tensors += _flat(value) if value and type(value[0]) is list else value
    return tensors
