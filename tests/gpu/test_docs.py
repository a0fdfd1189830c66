"""What the manual says of a job on GPUs."""

import os
import sys

import safecoll
from tests.gpu.gpus import VISIBLE, needs_a_gpu, needs_the_direct_path, on_gpus, take
from tests.programs import ROOT, run
from tests.test_footprint import listed, registered

pytestmark = needs_a_gpu


@needs_the_direct_path
@on_gpus(2)
def test_the_page_lists_just_what_the_direct_path_changes(join):
    safecoll.configure(checks="off")
    join()
    assert registered() == listed("A CUDA build")
    take("direct")
    assert registered() == listed("A CUDA build") | listed("A group has made a direct")


def test_the_example_of_a_barrier():
    command = [sys.executable, ROOT / "docs" / "examples" / "barrier_ignores_the_gpu.py"]
    output = run(command, env=VISIBLE | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")})
    assert "torch     the GPU's work is unfinished" in output
    assert "safecoll  the GPU's work is finished" in output
