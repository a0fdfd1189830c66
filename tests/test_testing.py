"""`safecoll.testing`, as its users meet it."""

import abc
import collections
import ctypes
import dataclasses
import enum
import functools
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import typing
import unittest
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as torch_dist

import safecoll
from safecoll.testing import on_ranks, run
from tests import programs
from tests.ranks import eventually

LOCK = threading.Lock()


def test_lambdas_closures_and_results():
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    offset = torch.tensor(10)
    assert run(lambda: torch.distributed.get_rank(), ranks=3) == [0, 1, 2]
    assert run(lambda: offset + factorial(3 + torch_dist.get_rank())) == [16, 34]
    assert run(functools.partial(max, 1, 2), 1, backend=" Gloo ") == [2]
    assert run(lambda: LOCK.locked(), 1) == [False]


def test_classes_that_no_rank_could_import():
    class Colour(enum.Enum):
        RED = 1

        def shout(self):
            return self.name

    @dataclasses.dataclass(frozen=True)
    class Result:
        colour: Colour
        sizes: list = dataclasses.field(default_factory=list)

    class Base(abc.ABC, typing.Generic[typing.AnyStr]):
        @abc.abstractmethod
        def width(self): ...

    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    class Net(torch.nn.Linear, Base):
        def __init__(self):
            super().__init__(self.width(), 1)

        width = classmethod(lambda cls: 3)
        size = property(lambda self: self.in_features)

    Pair = collections.namedtuple("Pair", "a b")

    def body():
        Twice.apply(x := torch.ones(1, requires_grad=True)).backward()
        result = dataclasses.replace(Result(Colour.RED), sizes=[Net().size, x.grad.item()])
        return Pair(result, result.colour.shout())

    [pair] = run(body, 1)
    assert type(pair) is Pair and pair == (Result(Colour.RED, [3, 2]), "RED")


@pytest.mark.parametrize("factor", [1, 3])
@on_ranks([1, 2], timeout=30, patch=True)
def test_the_body_runs_patched_and_checked_with_its_fixtures(tmp_path, capsys, factor):
    matrix, size = torch.full((2, 2), factor), torch_dist.get_world_size()
    torch_dist.all_reduce(matrix[:, 0])
    assert matrix.tolist() == [[size * factor, factor]] * 2
    (tmp_path / os.environ["RANK"]).touch()
    torch_dist.barrier()
    assert len(list(tmp_path.iterdir())) == size
    with pytest.raises(TypeError, match="capsys does not pickle"):
        capsys.readouterr()


class TestWithUnittest(unittest.TestCase):
    shared = 1

    def setUp(self):
        self.own = 2

    def test_it_passes_and_fails_as_a_test_does(self):
        @on_ranks([1, 2])
        def body(self, expected):
            self.assertEqual(self.own + self.shared + torch_dist.get_rank() * 0, expected)

        body(self, 3)
        with self.assertRaisesRegex(AssertionError, "3 != 4"):
            body(self, 4)
        with self.assertRaisesRegex(unittest.SkipTest, "^not today$"):
            on_ranks(1)(lambda self: self.skipTest("not today"))(self)


def test_output_and_the_environment(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SAFECOLL_STALL_AFTER", "7")
    monkeypatch.chdir(tmp_path)
    run(lambda: print("é", safecoll._core.settings.settings.stall_after, os.getcwd(), end=""))
    assert capsys.readouterr().out == "".join(f"[rank {r}] é 7.0 {tmp_path}\n" for r in (0, 1))


def on_rank_1(action):
    def body():
        if torch_dist.get_rank() == 1:
            action()
        torch_dist.all_reduce(torch.ones(1))

    return functools.partial(run, body, 3, timeout=20)


def test_a_failure_shows_the_first_rank_with_a_rewritten_assertion():
    def check():
        assert [1, 1 + torch_dist.get_rank() * 2] == [1, 2]

    with pytest.raises(AssertionError) as caught:
        on_rank_1(check)()
    assert re.match(
        r"(?s)rank 1 failed first:.*in check\n.*assert \[1, 3\] == \[1, 2\]", str(caught.value)
    )
    assert "peer" not in str(caught.value) and "_team.py" not in str(caught.value)


@pytest.mark.parametrize(
    ("action", "kind", "words"),
    [
        (lambda: ctypes.string_at(0), RuntimeError, r"(?s)^rank 1 was ended by SIGSEGV.*<lambda>"),
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            RuntimeError,
            "^rank 1 was ended by SIGKILL",
        ),
        (lambda: os._exit(0), RuntimeError, "^rank 1 exited with status 0"),
        (lambda: sys.exit(3), RuntimeError, "(?s)^rank 1 failed first.*SystemExit: 3"),
        (lambda: torch_dist.barrier(), safecoll.MismatchError, r"rank 1 +barrier"),
        (lambda: pytest.fail("no"), AssertionError, "Failed: no"),
        (lambda: pytest.skip("later"), pytest.skip.Exception, "^later$"),
        (lambda: pytest.xfail("known"), pytest.xfail.Exception, "^known$"),
    ],
)
def test_each_way_to_end(action, kind, words):
    with pytest.raises(kind, match=words) as caught:
        on_rank_1(action)()
    assert kind is not safecoll.MismatchError or caught.value.report["suspects"] == [1]


def test_a_rank_that_returns_early_is_named_to_a_backward_pass():
    def body():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        for _ in range(3 - torch_dist.get_rank()):
            model(torch.ones(1)).backward()

    with pytest.raises(safecoll.LostRankError, match="rank 1 has left"):
        run(body)


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    try:
        return ") Z " not in stat.read_text()
    except OSError:
        return False


def test_a_hang_shows_every_stack_and_leaves_nothing(tmp_path):
    def hold_the_gil():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        (tmp_path / "pids").write_text(
            f"{os.getpid()} {child.pid} {safecoll._core.settings.settings.shm_dir}"
        )
        ctypes.PyDLL(None).sleep(60)

    def wait_for_it():
        hold_the_gil() if torch_dist.get_rank() else torch_dist.barrier()

    with pytest.raises(
        TimeoutError, match=r"(?s)1 s.*rank 0 is at.*wait_for_it.*rank 1 is at.*hold_the_gil"
    ) as caught:
        run(wait_for_it, timeout=1)
    assert "another thread" not in str(caught.value)
    *pids, folder = (tmp_path / "pids").read_text().split()
    assert not os.path.exists(folder)
    eventually(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: run(3), TypeError, "fn is of type int"),
        (lambda: run(int, 0), ValueError, "ranks is 0"),
        (lambda: run(int, timeout=None), ValueError, "timeout is None"),
        (lambda: on_ranks(2, backend="mpi"), ValueError, "backend is 'mpi'"),
        (lambda: on_ranks(int), ValueError, r"on_ranks\(ranks=2\)"),
        (lambda: run(functools.partial(id, threading.Lock())), TypeError, "cannot be sent"),
        (lambda: run(threading.Lock, 1), TypeError, "cannot be sent"),
        (lambda: run(int, backend="nccl"), unittest.SkipTest, "needs a GPU"),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


SCRIPT = """
    import os, sys, threading, time, torch
    from safecoll.testing import run

    class Net(torch.nn.Linear):
        pass

    def train():
        model = torch.nn.parallel.DistributedDataParallel(Net(500, 500))
        model(torch.ones(500, 500)).sum().backward()
        return model.module

    def hang():
        print("pid", os.getpid(), flush=True)
        time.sleep(60)

    print("started", flush=True)
    torch.set_num_threads(2)
    Net(500, 500)(torch.ones(500, 500)).sum().backward()
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()
    assert [type(model) for model in run(train)] == [Net, Net] and "pytest" not in sys.modules
    run(hang)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_plain_script_that_has_used_autograd_and_is_interrupted(tmp_path, number):
    (script := tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    (temporary := tmp_path / "tmp").mkdir()
    variables = os.environ | {
        "TMPDIR": str(temporary),
        "PYTHONPATH": str(programs.ROOT),
        "PYTHONUNBUFFERED": "1",
    }
    with subprocess.Popen(
        [sys.executable, script], env=variables, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            lines = [process.stdout.readline() for _ in range(3)]
        finally:
            process.send_signal(number)
    assert lines[0] == "started\n" and all("pid" in line for line in lines[1:])
    eventually(lambda: not any(is_running(line.split()[-1]) for line in lines[1:]))
    eventually(lambda: not list(temporary.glob("safecoll*")))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_in_another_project_under_xdist(tmp_path, mode):
    (tmp_path / "test_theirs.py").write_text(
        textwrap.dedent("""
            import dataclasses, torch.distributed as dist
            from safecoll.testing import on_ranks

            @dataclasses.dataclass
            class Config:
                size: int = 2

            @on_ranks([1, 2])
            def test_size():
                print("said on a rank")
                assert dist.get_world_size() == Config().size

            @on_ranks(2, backend="nccl")
            def test_gpu():
                assert dist.get_backend() == "nccl"
        """)
    )
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-n2",
        f"--import-mode={mode}",
        "-p",
        "no:cacheprovider",
    ]
    output = programs.run(command, status=1, cwd=tmp_path)
    assert "1 failed, 1 passed, 1 skipped" in output and "test_size[1ranks]" in output
    assert "assert 1 == 2" in output and "[rank 0] said on a rank" in output


def test_ranks_are_patched_only_if_the_test_is_or_asks():
    assert run(safecoll.is_patched) == [False, False]
    with safecoll.patch():
        assert run(safecoll.is_patched, 1) == [True]
        assert run(safecoll.is_patched, 1, patch=False) == [False]
    with pytest.raises(ValueError, match="patch is 'yes'"):
        on_ranks(patch="yes")


def test_the_checks_run_on_ranks_that_are_not_patched():
    with pytest.raises(safecoll.MismatchError):
        run(lambda: torch_dist.all_reduce(torch.ones(1 + torch_dist.get_rank())))


def test_warning_filters_reach_the_ranks():
    class Stale(FutureWarning):
        pass

    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        warnings.filterwarnings("ignore", "known", Stale)
        run(lambda: warnings.warn("known to be old", Stale, stacklevel=1), 1)
        run(lambda: warnings.warn("another kind", UserWarning, stacklevel=1), 1)
        with pytest.raises(Stale, match="old"):
            run(lambda: warnings.warn("old", Stale, stacklevel=1), 1)


def test_a_failed_comparison_shows_pytests_diff():
    def differ():
        assert {"loss": 1, "steps": 8 + torch_dist.get_rank()} == {"loss": 1, "steps": 7}

    def fail_later():
        with pytest.raises(AssertionError):
            differ()
        raise KeyError("label")

    with pytest.raises(AssertionError, match=r"(?s)Differing items.*8.* != .*7"):
        run(differ, 1)
    with pytest.raises(KeyError) as caught:
        run(fail_later, 1)
    assert "Differing" not in str(caught.value)
