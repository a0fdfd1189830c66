"""The kernel's timers, which end a process whose GIL is held."""

import signal
import sys

import pytest

from tests.programs import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NCCL runs only on Linux")


@pytest.mark.slow
def test_it_ends_a_process_only_when_it_is_left_to_burn():
    program = """
        import ctypes, os, resource, signal
        from safecoll._backends.fuse import Fuse

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGABRT, signal.SIG_IGN)
        hold_the_gil = ctypes.PyDLL(None).usleep
        moved, put_out, discarded = Fuse("100% %s"), Fuse("put out"), Fuse("discarded")
        for fuse in (moved, put_out, discarded):
            fuse.light(1)
        put_out.light(0)
        discarded.discard()
        for _ in range(3):
            hold_the_gil(500_000)
            moved.light(1)
        print("alive", flush=True)
        hold_the_gil(30_000_000)
    """
    first, last = python(program, status=-signal.SIGABRT).splitlines()[-2:]
    assert first == "alive" and last.endswith(": 100% %s")
