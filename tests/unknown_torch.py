"""The hazards on a torch that seems to lack a private name: python -m tests.unknown_torch NAME...

The name is hidden from safecoll's code alone, as if torch had renamed it. It prints, for each name,
what safecoll logged. It imports safecoll only after the name is hidden.
"""

import ast
import builtins
import contextlib
import importlib
import json
import logging
import os
import re
import signal
import sys
import tempfile
import traceback
import types
from pathlib import Path

import torch

SOURCE = Path(__file__).parent.parent / "safecoll"
RANKS = 2


def private_names(file="*"):
    """All that `safecoll/_torch` spells, as attributes, in imports or in strings."""
    names = set()
    for path in (SOURCE / "_torch").glob(f"{file}.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in (
                "self",
                "sys",
            ):
                names.add(node.attr)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                names.update(node.module.split("."))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                names.update(re.findall(r"\w+", node.value))
    return sorted(name for name in names if re.fullmatch("_[a-zA-Z].*", name))


def _is_asked_by_safecoll():
    return sys._getframe(2).f_code.co_filename.startswith(str(SOURCE))


class _HiddenAttribute:
    def __init__(self, name, original):
        self.name, self.original = name, original

    def __get__(self, instance, owner):
        if _is_asked_by_safecoll():
            raise AttributeError(self.name)
        if self.original is None:
            return vars(instance)[self.name]
        bind = getattr(self.original, "__get__", None)
        return bind(instance, owner) if bind else self.original

    def __set__(self, instance, value):
        if hasattr(self.original, "__set__"):
            self.original.__set__(instance, value)
        else:
            vars(instance)[self.name] = value


def _classes():
    c10d = torch._C._distributed_c10d
    found = [each for each in vars(c10d).values() if isinstance(each, type)]
    found += [e for outer in found for e in vars(outer).values() if isinstance(e, type)]
    comptime = sys.modules["torch._dynamo.comptime"]
    found += [comptime.ComptimeContext, comptime.ComptimeVar, torch.library.Library]
    return [*found, torch.Tensor, torch.UntypedStorage]


def hide(name):
    def get(module, wanted):
        if wanted == name and _is_asked_by_safecoll():
            raise AttributeError(name)
        return types.ModuleType.__getattribute__(module, wanted)

    def importing(original):
        def guarded(module, *arguments, **keywords):
            is_hidden = module.startswith("torch") and name in module.split(".")
            if is_hidden and _is_asked_by_safecoll():
                raise ImportError(module)
            return original(module, *arguments, **keywords)

        return guarded

    hiding = type("Module", (types.ModuleType,), {"__getattribute__": get})
    for path, module in list(sys.modules.items()):
        if path.startswith("torch") and type(module) is types.ModuleType and name in vars(module):
            module.__class__ = hiding
    for kind in _classes():
        original = next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)
        if original is not None:
            with contextlib.suppress(TypeError):
                setattr(kind, name, _HiddenAttribute(name, original))
    if name in ("_schema", "_handle"):
        setattr(torch._ops.OpOverload, name, _HiddenAttribute(name, None))
    builtins.__import__ = importing(builtins.__import__)
    importlib.import_module = importing(importlib.import_module)


def use_everything(dist, rank, compiles):
    """Each value is worked out by hand."""
    column = torch.ones(2, 2)[:, 0]
    assert dist.all_reduce(column, async_op=True).wait() and column.tolist() == [2, 2]
    with torch.inference_mode():
        conjugate = torch.tensor([1j]).conj()
        dist.all_reduce(conjugate)
        assert conjugate.item() == -2j
    group = dist.new_group()
    with dist.patch():
        got = torch.zeros(1)
        ops = (torch.distributed.isend, torch.tensor([rank + 5.0])), (torch.distributed.irecv, got)
        batch = [torch.distributed.P2POp(op, tensor, 1 - rank, group) for op, tensor in ops]
        assert all(each.wait() for each in torch.distributed.batch_isend_irecv(batch))
        assert got.item() == 6 - rank
    assert dist.functional.all_reduce(torch.tensor(2.0 * rank), "mean") == 1
    assert dist.run_on_main(lambda: rank + 7) == 7
    dist.barrier()
    if compiles:

        def mean_and_sum(matrix):
            dist.all_reduce(matrix[:, 0], "mean")
            return dist.functional.all_reduce(matrix, dist.ReduceOp.SUM)

        total = torch.compile(mean_and_sum, backend="eager")(torch.full((1, 2), 2.0 * rank + 1))
        assert total.tolist() == [[4, 4]]


def run_hazards(dist, rank):
    from safecoll._cli.hazards import HAZARDS, Rank

    for hazard in HAZARDS:
        try:
            seen = hazard.run(Rank(dist, rank, RANKS, torch.device("cpu"))).flatten().tolist()
        except (ValueError, dist.MismatchError) as error:
            seen = "ValueError" if isinstance(error, ValueError) else type(error).__name__
        assert seen == hazard.right(rank, RANKS), (hazard.title, seen)


def _be_a_rank(name, rank, folder):
    signal.alarm(60)
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("safecoll").addHandler(handler)
    try:
        hide(name)
        import safecoll

        safecoll.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
        use_everything(safecoll, rank, compiles=name in _NEAR_THE_COMPILER)
        logged = lines.copy()
        run_hazards(safecoll, rank)
        Path(folder, str(rank)).write_text(json.dumps(logged))
    except BaseException:
        traceback.print_exc()
    os._exit(0)


_NEAR_THE_COMPILER = {*private_names("tracing"), *private_names("compiler"), "_pytree", "_cdata"}
_NEAR_THE_COMPILER |= {
    "_resolve_process_group",
    "_make_wrapper_subclass",
    "_distributed_c10d",
    "_none",
}
_NEAR_THE_COMPILER |= {"_disabled_torch_function_impl", "_get_backend"}

if __name__ == "__main__":
    import torch._dynamo.comptime
    import torch.distributed._functional_collectives

    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SAFECOLL_SHM_DIR"] = folder
            for pid in [os.fork() or _be_a_rank(name, rank, folder) for rank in range(RANKS)]:
                os.waitpid(pid, 0)
            results = [Path(folder, str(rank)) for rank in range(RANKS)]
            logged = results[0].read_text() if all(map(Path.exists, results)) else "null"
            print(f"\nRESULT {name} {logged}", flush=True)
