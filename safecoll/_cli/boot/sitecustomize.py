"""`safecoll run` puts this folder on PYTHONPATH, so every Python under it runs this file first.

Any Python 3 may run it, with or without torch or safecoll, so it imports almost nothing.
"""

import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _patch() -> None:
    loading = sys.modules.get("safecoll")
    if loading is not None:  # It is what imports torch, and will patch when it is complete.
        vars(loading)["_patch_when_loaded"] = True
        return
    try:
        import safecoll

        if safecoll.is_available():
            safecoll.patch()
    except Exception as error:
        if not (isinstance(error, ImportError) and error.name == "safecoll"):
            print("safecoll: this process runs unpatched:", repr(error), file=sys.stderr)


class _AfterTorch:
    """An import hook that lets the other finders find torch, and patches once it has loaded."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch":
            return None
        others = [f for f in sys.meta_path if type(f).__name__ != type(self).__name__]
        specs = (f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec"))
        spec: Any = next((spec for spec in specs if spec is not None), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)
        return spec


class _Loader:
    """Torch's own loader, followed by the patch."""

    def __init__(self, loader: "Any", hook: "Any") -> None:
        self._loader = loader
        self._hook = hook

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self._hook in sys.meta_path:
            sys.meta_path.remove(self._hook)
            _patch()


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if "torch" in sys.modules:  # A .pth file has imported it.
    _patch()
else:
    sys.meta_path.insert(0, _AfterTorch())  # type: ignore[arg-type, unused-ignore]
_run_the_hidden_sitecustomize()
