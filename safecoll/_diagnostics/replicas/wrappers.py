"""Finds this process's DDP and FSDP wrappers, of which torch keeps no list."""

from __future__ import annotations

import weakref
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

from safecoll._torch import replicas
from safecoll._torch.changes import Changes


class Wrappers:
    """Notes each wrapper as it is made, since `gc.freeze()` would hide it from a later search."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        hook = register_module_module_registration_hook(self._note)
        changes = Changes()
        changes.note("register_module_module_registration_hook", hook.remove)
        self.close = changes.undo

    def _note(self, parent: Any, *_: object) -> None:
        if replicas.is_a_wrapper(parent):
            self._known[id(parent)] = parent

    def among(self, modules: list[Any]) -> list[Any]:
        """All wrappers. `modules` supplies those that were made earlier, copied or loaded."""
        for module in modules:
            self._note(module)
        return list(self._known.values())
