"""The layout that docs/internals.md describes."""

import ast
import graphlib
import re

import pytest

from tests.programs import ROOT, python

# A module imports only from its own row and the rows above it.
ROWS = [
    ["_torch"],
    ["_faults"],
    ["_core"],
    ["_nccl"],
    ["_checks"],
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


def modules_that_match(pattern):
    return {module for module, source in SOURCES.items() if re.search(pattern, source)}


def test_nothing_is_looked_up_in_a_later_row():
    assert modules_that_match(r"""sys\.modules(\[|\.get\()["']safecoll""") == {
        "safecoll._cli.boot.sitecustomize"
    }


def test_only_the_communicator_and_transports_launch():
    assert modules_that_match(r"\.launch\(") == {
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


def test_what_a_job_does_not_use_is_not_imported():
    python("""
        import sys, torch, safecoll
        assert not [name for name in sys.modules if name.startswith("safecoll._checks.detectors")]
        safecoll.init_process_group("gloo", store=safecoll.HashStore(), rank=0, world_size=1)
        safecoll.all_reduce(torch.ones(2, 2).t())
        unused = ("_compile", "_cli", "_backends.direct", "_backends.libnccl", "testing")
        unused += ("_replicas.assertions", "_buffers.checksum", "_checks.record.nans")
        assert not {f"safecoll.{name}" for name in unused} & sys.modules.keys()
    """)
