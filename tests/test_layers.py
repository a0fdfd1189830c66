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
    unused += (
        ["_checks", "_nccl"] if checks == "off" else ["_checks.record.nans", "_checks.in_flight"]
    )
    assert {f"safecoll.{name}" for name in unused} <= SOURCES.keys() - set(loaded)


# Within the checks too.
ROWS_OF_THE_CHECKS = ["times", "record", "detectors", "exchange", "compare", "monitor", "start_up"]


def test_the_checks_have_layers_of_their_own():
    def row(module):
        part = [*module.split("."), ""][2]
        return [*ROWS_OF_THE_CHECKS, part].index(part)

    inside = {module for module in SOURCES if module.startswith("safecoll._checks.")}
    assert not [
        (m, other) for m in inside for other in imports_of(m) & inside if row(other) > row(m)
    ]


def test_only_the_lifecycle_and_the_command_line_import_the_checks():
    importing = {m for m in SOURCES for other in imports_of(m) if "._checks" in other}
    outside = {module for module in importing if not module.startswith("safecoll._checks")}
    assert outside == {"safecoll._lifecycle", "safecoll._cli.status", "safecoll._cli.supervisor"}


def test_every_class_says_what_it_is():
    nodes = [(m, node) for m, source in SOURCES.items() for node in ast.walk(ast.parse(source))]
    classes = [(module, node) for module, node in nodes if isinstance(node, ast.ClassDef)]
    assert not [(module, node.name) for module, node in classes if not ast.get_docstring(node)]
