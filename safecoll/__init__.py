"""Safe `torch.distributed` collectives: `import safecoll as dist`."""

import importlib as _importlib
import typing as _typing

import torch.distributed as _dist

from safecoll._configure import configure as configure
from safecoll._faults import saved as _saved
from safecoll._faults.errors import DivergenceError as DivergenceError
from safecoll._faults.errors import LostRankError as LostRankError
from safecoll._faults.errors import MismatchError as MismatchError
from safecoll._faults.errors import StallError as StallError

__version__ = "0.5.1"

Report: _typing.TypeAlias = _saved.ReportDict

if _typing.TYPE_CHECKING:
    # mypy keeps a name's first definition and pyright its last, so ours go on both sides.
    # isort: off
    from safecoll._safe_calls import *  # noqa: F403
    from safecoll._unexported import *  # noqa: F403
    from torch.distributed import *  # type: ignore[assignment, no-redef, unused-ignore] # noqa: F403
    from safecoll._safe_calls import *  # noqa: F403
    from safecoll._additions import *  # noqa: F403
    # isort: on
else:
    # The names of `_additions`, by their modules. A job loads only those that it uses.
    _LAZY = {
        **dict.fromkeys(["is_watching", "watch"], "_lifecycle"),
        "functional": "functional",
        **dict.fromkeys(["all_ranks", "any_rank", "in_lockstep"], "_coordination.lockstep"),
        **dict.fromkeys(["main_first", "run_on_main"], "_coordination.main_rank"),
        **dict.fromkeys(["is_main", "setup"], "_coordination.setup"),
        **dict.fromkeys(["is_patched", "patch", "unpatch"], "_patch"),
        **dict.fromkeys(["assert_distinct", "assert_same"], "_replicas"),
    }

    def __getattr__(name: str) -> object:
        """The helpers, the test kit, torch's private names, and its submodules once imported."""
        if name == "testing" or (name == "functional" and name in _LAZY):
            return _importlib.import_module(f"safecoll.{name}")
        if name in _LAZY:
            globals()[name] = getattr(_importlib.import_module(f"safecoll.{_LAZY[name]}"), name)
            return globals()[name]
        if not name.startswith("__") and hasattr(_dist, name):
            return getattr(_dist, name)
        raise AttributeError(f"module 'safecoll' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})

    # Copied rather than left to __getattr__, which costs a microsecond on each use.
    globals().update({name: v for name, v in vars(_dist).items() if not name.startswith("_")})
    if _dist.is_available():
        from safecoll._safe_calls import SAFE_CALLS as _SAFE_CALLS

        globals().update(_SAFE_CALLS)
        if globals().pop("_patch_when_loaded", False):  # Set under `safecoll run`.
            __getattr__("patch")()
    else:
        _LAZY.clear()
    __all__ = [name for name in __dir__() if not name.startswith("_")]
