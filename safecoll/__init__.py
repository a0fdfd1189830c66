"""Safe `torch.distributed` collectives: `import safecoll as dist`."""

import typing as _typing

import torch.distributed as _dist

from safecoll._configure import configure as configure
from safecoll._errors import DivergenceError as DivergenceError
from safecoll._errors import LostRankError as LostRankError
from safecoll._errors import MismatchError as MismatchError
from safecoll._errors import StallError as StallError

__version__ = "0.3.3"

if _typing.TYPE_CHECKING:
    # mypy keeps a name's first definition and pyright its last, so ours go on both sides.
    # isort: off
    from safecoll._collectives.public import *  # noqa: F403
    from safecoll._unexported import *  # noqa: F403
    from torch.distributed import *  # type: ignore[assignment, no-redef, unused-ignore] # noqa: F403
    from safecoll._collectives.public import *  # noqa: F403
    from safecoll._additions import *  # noqa: F403
    # isort: on
else:
    # Copied rather than left to __getattr__, which costs a microsecond on each use.
    globals().update({name: v for name, v in vars(_dist).items() if not name.startswith("_")})
    if _dist.is_available():
        from safecoll._additions import *  # noqa: F403
        from safecoll._collectives.public import SAFE_CALLS as _SAFE_CALLS

        globals().update(_SAFE_CALLS)
        if globals().pop("_patch_when_loaded", False):  # Set under `safecoll run`.
            globals()["patch"]()

    def __getattr__(name: str) -> object:
        """Torch's private names, its submodules once they have been imported, and the test kit."""
        if name == "testing":
            return __import__("safecoll.testing").testing
        if not name.startswith("__") and hasattr(_dist, name):
            return getattr(_dist, name)
        raise AttributeError(f"module 'safecoll' has no attribute {name!r}")
