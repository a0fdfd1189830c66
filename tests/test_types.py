"""What mypy makes of a user's file."""

import re
import sys

import pytest

from tests.programs import run

# A line that ends in a comment must have that type, or be an error.
PROGRAM = """
from dataclasses import dataclass
import torch
import safecoll as dist
from safecoll import functional

@dataclass
class Batch:
    tokens: torch.Tensor

def count(folder: str) -> int:
    return len(folder)

def page(report: dist.Report) -> None:
    reveal_type(report["suspects"])  # list[int]
    reveal_type(report["ranks"][0]["host"])  # str | None
    report["suspect"]  # error

tensor = torch.ones(2)
name: str | None = None
reveal_type(functional.all_reduce(tensor, "mean"))  # Tensor
reveal_type(functional.all_reduce(0.5))  # Tensor
reveal_type(functional.all_reduce({"loss": 0.5}))  # dict[str, Tensor]
reveal_type(dist.functional.all_gather([tensor]))  # list[Tensor]
reveal_type(functional.broadcast(Batch(tensor), src=0))  # Batch
reveal_type(functional.reduce_scatter((tensor, tensor)))  # tuple[Tensor, Tensor]
reveal_type(functional.gather(data=tensor))  # Tensor
reveal_type(functional.shift(Batch(tensor)))  # Batch
reveal_type(functional.all_gather_cat(tensor, dim=0))  # Tensor
reveal_type(functional.gather_cat(tensor, return_lengths=True))  # tuple[Tensor, list[int]]
reveal_type(functional.all_gather_object(1))  # list[int]
reveal_type(functional.broadcast_object(name or "run"))  # str
reveal_type(dist.run_on_main(count, "data"))  # int
reveal_type(dist.MismatchError().report["kind"])  # str
dist.all_reduce(tensor, "MAX")
dist.all_reduce(tensor, dist.ReduceOp.SUM)
dist.configure(checks="warn", stall_after="off", on_report=page)
dist.all_reduce(tensor, "average")  # error
functional.all_reduce(tensor, "average")  # error
functional.all_gather(tensor, dst=0)  # error
dist.configure(checks="yes")  # error
dist.configure(nccl="fast")  # error
dist.configure(on_report=count)  # error
"""


@pytest.mark.slow
def test_a_users_file(tmp_path):
    pytest.importorskip("mypy")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    output = run([sys.executable, "-m", "mypy", "--strict", program], status=1, timeout=280)
    found = {int(line): "error" for line in re.findall(r"program.py:(\d+): error", output)}
    for line, kind in re.findall(r'program.py:(\d+): note: Revealed type is "(.*)"', output):
        found.setdefault(int(line), re.sub(r"\w+\.", "", kind))
    lines = enumerate(PROGRAM.split("\n"), 1)
    assert found == {n: line.partition("  # ")[2] for n, line in lines if "  # " in line}, output
