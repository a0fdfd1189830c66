"""The layout that docs/internals.md describes."""

import ast
import graphlib
import re

import pytest
import torch

from tests.programs import ROOT, python

# A module imports only from its own row and the rows above it.
ROWS = [
    ["_torch"],
    ["_faults"],
    ["_core"],
    ["_nccl"],
    ["_checks"],
    ["_diagnostics"],
    ["_lifecycle", "_safe_calls", "_configure"],
    ["functional", "_coordination", "_replicas", "_patch"],
    ["testing"],
    ["_additions", "_unexported", "_cli", "__main__", ""],
]


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {name_of(path): path.read_text("utf-8") for path in (ROOT / "safecoll").rglob("*.py")}


def imports_of(module):
    """Those inside functions too. `from a import b` is of `a.b` if that is a module."""
    found = set()
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in SOURCES else node.module for name in names}
    return found & SOURCES.keys()


def row_of(module):
    name = module.removeprefix("safecoll").lstrip(".")
    for number, row in enumerate(ROWS):
        if any(name == part or (part and name.startswith(part + ".")) for part in row):
            return number
    pytest.fail(f"{module} is in no row")


def test_a_module_imports_only_from_rows_above():
    upward = [(m, other) for m in SOURCES for other in imports_of(m) if row_of(other) > row_of(m)]
    assert not upward


def test_there_is_no_circle():
    graph = {module: imports_of(module) for module in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_no_two_classes_have_one_name():
    classes = [node for source in SOURCES.values() for node in ast.parse(source).body]
    names = [node.name.lstrip("_") for node in classes if isinstance(node, ast.ClassDef)]
    assert {name for name in names if names.count(name) > 1} == set()


def modules_that_match(pattern):
    return {module for module, source in SOURCES.items() if re.search(pattern, source)}


def test_nothing_is_looked_up_in_a_later_row():
    assert modules_that_match(r"""sys\.modules(\[|\.get\()["']safecoll""") == {
        "safecoll._cli.boot.sitecustomize"
    }


def test_only_the_communicator_and_transports_launch():
    assert modules_that_match(r"\.launch\(works") == {
        "safecoll._core.communicator",
        "safecoll._core.backends.transport",
        "safecoll._nccl.direct",
    }


def test_a_collective_asks_for_no_backend_or_transport_by_name():
    asking = modules_that_match(r"""["'](gloo|nccl)["']|\b(Gloo|Nccl|Direct)\b[.(,)]""")
    assert "safecoll._core.communicator" in asking
    assert not {module for module in asking if module.startswith("safecoll._core.collectives")}


def test_private_torch_names_and_versions_are_in_one_package():
    private = modules_that_match(r"\b(torch|c10d|torch_dist)\._[a-zA-Z]|\bVERSION\b")
    outside = {module for module in private if not module.startswith("safecoll._torch")}
    assert outside == {"safecoll._unexported"}


@pytest.mark.parametrize("checks", ["on", "off"])
def test_what_a_job_does_not_use_is_not_imported(checks):
    program = """
        import sys, torch, safecoll
        assert not [name for name in sys.modules if name.startswith("safecoll._checks")]
        safecoll.init_process_group("gloo", store=safecoll.HashStore(), rank=0, world_size=1)
        safecoll.all_reduce(torch.ones(2, 2).t())
        print(*sys.modules)
    """
    loaded = python(program, env={"SAFECOLL_CHECKS": checks}).split()
    unused = ["_core.compiling", "_core.buffers.checksum", "_nccl.direct", "_nccl.libnccl", "_cli"]
    unused += ["testing", "functional", "_coordination", "_replicas", "_patch", "_torch.tracing"]
    unused += ["_diagnostics", *(["_checks", "_nccl"] if checks == "off" else [])]
    assert {f"safecoll.{name}" for name in unused} <= SOURCES.keys() - set(loaded)


def test_only_the_lifecycle_and_the_command_line_import_the_checks():
    importing = {m for m in SOURCES for other in imports_of(m) if "._checks" in other}
    inside = "safecoll._checks", "safecoll._diagnostics"
    outside = {module for module in importing if not module.startswith(inside)}
    assert outside == {"safecoll._lifecycle", "safecoll._cli.status", "safecoll._cli.supervisor"}


def test_only_the_lifecycle_imports_the_optional_checks():
    importing = {m for m in SOURCES for other in imports_of(m) if "._diagnostics" in other}
    assert {each for each in importing if "._diagnostics" not in each} == {"safecoll._lifecycle"}


def lines_in(modules):
    return sum(SOURCES[module].count("\n") for module in modules if module in SOURCES)


def test_the_package_does_not_grow_unnoticed():
    """Raise a limit only for something that is worth its lines, and lower it when you can."""
    program = """
        import sys, torch, safecoll
        print(*sys.modules, "then")
        safecoll.init_process_group("gloo", store=safecoll.HashStore(), rank=0, world_size=1)
        safecoll.all_reduce(torch.ones(2))
        print(*sys.modules)
    """
    by_the_import, by_a_job = (part.split() for part in python(program).split(" then\n"))
    has_gpus = torch.backends.cuda.is_built()
    assert lines_in(SOURCES) <= 31300
    assert lines_in(by_the_import) <= (8050 if has_gpus else 6950)
    assert lines_in(by_a_job) <= (21000 if has_gpus else 19500)
