"""Reading other threads' stacks can neither crash them nor keep their variables alive."""

import gc
import sys
import threading
import time
import types
import weakref

import pytest

import safecoll as dist
from safecoll._checks.record import blocking
from safecoll._faults import stacks
from tests.programs import python
from tests.ranks import on_ranks, record_log


def test_a_thread_that_makes_garbage_while_it_is_read():
    """On Python 3.11, following `f_back` frame by frame crashes this within a second."""
    python("""
        import gc, random, sys, threading, time, torch
        from safecoll._faults import stacks

        def small(depth):
            if depth:
                return random.choice([small, large])(depth - 1)
            garbage = {"tensor": torch.empty(1)}
            garbage["self"] = garbage

        def large(depth, a=1, b=2, c=3, d=4, e=5):
            return small(depth)

        def compute():
            while time.monotonic() < end:
                small(random.randrange(60))

        gc.set_threshold(20)
        sys.setswitchinterval(1e-4)
        end, depths = time.monotonic() + 3, set()
        (thread := threading.Thread(target=compute)).start()
        while thread.is_alive():
            depths.add(len(stacks.of_other_threads().get(thread.ident, ())))
        assert len(depths) > 20 and gc.isenabled()
    """)


class Variable:
    pass


def test_the_result_is_plain_data_and_the_collector_stays_as_it_was():
    def work():
        alive.append(weakref.ref(variable := Variable()))
        has_begun.set()
        may_end.wait()
        return variable and None

    alive, has_begun, may_end = [], threading.Event(), threading.Event()
    (thread := threading.Thread(target=work)).start()
    has_begun.wait()
    gc.disable()
    try:
        stack = stacks.of_thread(thread.ident)
        may_end.set()
        thread.join()
        assert not gc.isenabled() and alive[0]() is None
    finally:
        gc.enable()
    assert work.__code__ in [code for code, _ in stack]


@on_ranks(2)
def test_without_the_gil_no_stack_is_read_and_faults_are_still_found(rank, join):
    lines, stacks.CAN_BE_READ = record_log(), False
    assert not stacks.of_other_threads()
    dist.configure(stall_after=1)
    join()
    dist.barrier()
    time.sleep(4.5 * rank)
    dist.barrier()
    assert dist.any_rank(any("have been waiting" in line for line in lines))
    with pytest.raises(dist.MismatchError):
        dist.barrier(name=str(rank))


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("x = loss.item()", "device"),
        ("print(str(loss.item()), file=None)", "device"),
        ("[] .append(\n loss\n .tolist()\n)", "device"),
        ("loss.wait()", "wait"),
        ("look(); idle.item()", None),
        ("idle.item() or loss.read()", None),
        ("look(idle.item)", None),
        ("os.wait()", None),
    ],
)
def test_a_wait_is_told_by_the_call_in_progress_and_not_by_its_line(line, kind):
    seen = []

    def look(*_):
        frame = sys._getframe(1)
        seen.append(blocking.kind_of(0, [(frame.f_code, frame.f_lasti)])[0])

    loss = types.SimpleNamespace(item=look, tolist=look, wait=look, read=look)
    names = {"loss": loss, "os": loss, "look": look, "idle": types.SimpleNamespace(item=int)}
    exec(compile(line, "train.py", "exec"), names)
    assert seen == [kind]
