"""The hooks that a program has put on its groups. Torch cannot list them."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from safecoll._torch import c10d, groups
from safecoll._torch.changes import Changes

# Stands for whatever was registered while nobody was listening.
UNKNOWN = "unknown"
_hooks: weakref.WeakKeyDictionary[Any, set[object]] = weakref.WeakKeyDictionary()


def of(group: Any) -> set[object]:
    """Return the set of a group's hooks, which stays up to date once `follow()` has been called."""
    return _hooks.setdefault(group, set())


def follow(changes: Changes) -> None:
    """Hear of each hook that is registered from now on."""
    for group in groups.all_groups():
        if groups.GROUPS_HAVE_HOOKS:
            of(group).add(UNKNOWN)
        # It asks the group's default backend, and on older torch "cpu:gloo" has none.
        with contextlib.suppress(RuntimeError):
            if type(group) is c10d.ProcessGroup and group._has_hooks():
                of(group).add("completion")
    listeners: dict[str, Any] = {"attach": _attach, "_register_on_completion_hook": _on_completion}
    for kind in ("pre", "post"):
        listeners[f"register_{kind}_hook"] = functools.partial(_change, set.add, kind)
        listeners[f"unregister_{kind}_hook"] = functools.partial(_change, set.discard, kind)
    changes.listen(listeners)


def note_that_groups_are_new() -> None:
    for known in _hooks.values():
        known.discard(UNKNOWN)


def find_out(known: set[object], call: Callable[[], object], is_own: Callable[[str], bool]) -> None:
    """Make a call through the group. Python code in it that `is_own` disowns is a hook's."""
    if sys.getprofile() is not None:
        call()
        return
    files = set()

    def note(frame: FrameType, *_: object) -> None:
        # The constructor of a dataclass or a named tuple is in no file.
        is_a_tuples = str(frame.f_globals.get("__name__")).startswith("namedtuple_")
        if not is_a_tuples and frame.f_code.co_name not in ("__new__", "__init__"):
            files.add(frame.f_code.co_filename)

    try:
        sys.setprofile(note)
        call()
    finally:
        sys.setprofile(None)
    known.update([] if all(map(is_own, files)) else ["earlier"])
    known.discard(UNKNOWN)


def _change(change: Any, kind: str, call: Callable[[], Any], group: Any, *arguments: Any) -> Any:
    returned = call()
    numbers = [int(each) for each in arguments if hasattr(each, "__index__")]
    change(of(group), (kind, *numbers))
    return returned


def _on_completion(call: Callable[[], Any], group: Any, *_: object) -> Any:
    of(group).add("completion")
    return call()


def _attach(call: Callable[[], Any], group: Any, *_: object) -> Any:
    """Torch attaches hooks of its own to each group as it makes it."""
    if not any(frame.f_globals is vars(c10d) for frame, _ in traceback.walk_stack(None)):
        of(group).add("attached")
    return call()
