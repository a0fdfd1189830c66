"""Puts the safe calls into `torch.distributed`."""

from __future__ import annotations

import functools
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

from safecoll import _lifecycle
from safecoll._core.collectives import p2p
from safecoll._faults.logs import warn_user
from safecoll._safe_calls import SAFE_CALLS
from safecoll._torch import c10d, compiler, features, groups, operations, owners, torch_dist
from safecoll._torch.changes import Changes, patched

# Torch compares these by identity, and none of them can go direct.
_UNWRAPPED = ("isend", "irecv", "init_process_group", "init_device_mesh", "destroy_process_group")


def _in_torchs_place(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
    """The safe call, in a frame that shows how it was reached. It keeps torch's warning."""
    if name in _UNWRAPPED:
        return call
    deprecation = getattr(getattr(torch_dist, name), "__deprecated__", None)

    @functools.wraps(call)
    def under_torchs_name(*args: Any, **kwargs: Any) -> Any:
        if deprecation is not None and not compiler.is_tracing():
            warnings.warn(deprecation, FutureWarning, stacklevel=2)
        return call(*args, **kwargs)

    under_torchs_name.__module__ = __name__  # Where pickle finds it.
    under_torchs_name.__qualname__ = f"_BY_NAME.{name}"
    compiler.allow_compiling_directly(under_torchs_name)
    return compiler.run_uncompiled_after_graph_break(under_torchs_name)


# Torch's P2POp stays, so that isinstance holds for all of them. It learns to accept our isend.
_CALLS = {
    name: _in_torchs_place(name, call) for name, call in SAFE_CALLS.items() if name != "P2POp"
}
_BY_NAME = types.SimpleNamespace(**_CALLS)


_lock = threading.RLock()
_changes = Changes()
_were_checks_running = False
_has_warned = False


class _Scope:
    """Leaving the `with` block undoes the patch, unless it was in place before."""

    def __init__(self, undoes: bool) -> None:
        self._undoes = undoes

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        if self._undoes:
            unpatch()


def is_patched() -> bool:
    """Whether `patch()` is in effect.

    Examples:
        >>> assert not dist.is_patched()
    """
    return bool(patched)


def patch() -> _Scope:
    """Make `torch.distributed` safe for all code in this process, and start the checks.

    Call it before importing the code that communicates. After `init_process_group`, every rank
    must call it at the same point. Calling it again does nothing. It is also a context manager.

    Raises:
        RuntimeError: if the checks cannot start, and `checks` is "strict" or "debug".

    Examples:
        >>> with dist.patch():
        ...     torch.distributed.all_reduce(torch.ones(2, 2)[:, 0])
    """
    global _were_checks_running
    with _lock:
        if patched:
            return _Scope(undoes=False)
        _warn_of_stale_references()
        for name, call in _CALLS.items():
            _changes.replace(vars(torch_dist), name, call)
        # A DeviceMesh initialises the default group through its own reference.
        _changes.replace(
            vars(torch_dist.device_mesh), "init_process_group", _CALLS["init_process_group"]
        )
        if features.PATCHED_BATCHES.works:
            _changes.replace(vars(c10d), groups.P2P_OP_CHECK, p2p.check_op)
        else:
            _changes.replace(vars(torch_dist), "P2POp", p2p.P2POp)
        _keep_originals_compilable()
        patched.update(id(call.__code__) for call in _CALLS.values())
        _were_checks_running = _lifecycle.is_watching()
        if c10d.is_initialized():
            _lifecycle.watch()
        return _Scope(undoes=True)


def unpatch() -> None:
    """Undo `patch()`, and end the checks that it started. What others replaced since is kept.

    Examples:
        >>> dist.unpatch()
    """
    with _lock:
        if not patched:
            return
        patched.clear()
        _changes.undo()
        if not _were_checks_running:
            _lifecycle.stop_checks("unchecked")


def _keep_originals_compilable() -> None:
    """Let Dynamo trace a reference to torch's reducing calls that was bound before the patch.

    It turns the op into a string only for functions that `torch.distributed` still names.
    """
    namespace, remaps = compiler.traceable_remaps()
    for name, call in _CALLS.items():
        original = getattr(c10d, name, None)
        if original in remaps and "op" in operations.parameters_of(name):
            remap = _naming_its_op(remaps[original])
            # Dynamo looks the replacement up by name in that module.
            remap.__name__ = f"_safecoll_{call.__name__}"
            _changes.replace(namespace, remap.__name__, remap)
            _changes.replace(remaps, original, remap)


def _naming_its_op(traceable: Callable[..., Any]) -> Callable[..., Any]:
    def remap(*args: Any, **kwargs: Any) -> Any:
        if "op" in kwargs:
            from safecoll._torch import tracing

            kwargs["op"] = (tracing.op_name(kwargs["op"]) or "premul_sum").lower()
        return traceable(*args, **kwargs)

    return remap


def _warn_of_stale_references() -> None:
    global _has_warned
    if _has_warned:
        return
    originals = {id(getattr(c10d, name)): name for name in _CALLS if hasattr(c10d, name)}
    holders = []
    for module_name, module in list(sys.modules.items()):
        names = vars(module) if issubclass(type(module), type(sys)) else {}
        file = names.get("__file__")
        if module_name == "__main__" or (isinstance(file, str) and owners.owner_of(file) == "user"):
            held = sorted({originals[id(v)] for v in list(names.values()) if id(v) in originals})
            holders += [f"{module_name} ({', '.join(held)})"] if held else []
    if holders:
        _has_warned = True
        warn_user(
            "safecoll.patch() came after these modules took functions from torch.distributed, and "
            f"they keep the unsafe ones: {'; '.join(holders)}. Call patch() before importing them."
        )
