"""The audit against what torch's own NCCL backends do."""

import contextlib
from ctypes import c_int

from tests import audit_cases
from tests.gpu.gpus import needs_a_gpu, needs_the_doubles, on_gpus
from tests.nccl.doubles import libnccl

pytestmark = [needs_a_gpu, needs_the_doubles]


@contextlib.contextmanager
def dry_run():
    with libnccl.load().muted() as library:
        yield
        # Torch's older backend leaves NCCL's group open when it refuses the dtype of a send.
        while library.variable("depth", c_int).value:
            library.ncclGroupEnd()


@on_gpus(2, timeout=200)
def test_it_names_just_the_calls_that_plain_torch_gets_wrong(rank, join):
    join()
    found = audit_cases.disagreements(range(700), rank, "cuda", dry_run)
    assert not found, "\n".join(found)
