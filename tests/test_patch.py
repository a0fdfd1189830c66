"""`patch()` and `safecoll run`."""

import os
import pickle
import signal
import sys
import types
import warnings

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones, zeros
from torch.distributed import _functional_collectives, distributed_c10d
from torch.overrides import TorchFunctionMode

import safecoll
from safecoll._checks import session
from tests.programs import ROOT, TORCHRUN, run
from tests.ranks import on_ranks

RUN = [sys.executable, "-m", "safecoll", "run"]


def column_sum():
    matrix = ones(2, 2)
    torch_dist.all_reduce(matrix[:, 0])
    return matrix.tolist()


@pytest.mark.parametrize("order", ["patch first", "init first"])
@on_ranks(2)
def test_the_patch_makes_torch_safe_and_starts_the_checks(rank, join, order):
    if order == "patch first":
        safecoll.patch()
    join(init=torch_dist.init_process_group)
    safecoll.patch()
    assert column_sum() == [[2, 1], [2, 1]]
    with pytest.raises(safecoll.MismatchError):
        torch_dist.barrier() if rank else column_sum()


@on_ranks(1)
def test_unpatch_restores_what_is_still_ours(join):
    def state():
        modules = (torch_dist, distributed_c10d, torch_dist.device_mesh, _functional_collectives)
        return [
            *map(dict, map(vars, modules)),
            dict(_functional_collectives.traceable_collective_remaps),
        ]

    join(init=torch_dist.init_process_group)
    before = state()
    with safecoll.patch():
        with safecoll.patch():
            assert session.current
        assert safecoll.is_patched() and torch_dist.all_reduce.__wrapped__ is safecoll.all_reduce
        assert (
            pickle.loads(pickle.dumps(torch_dist.init_process_group)) is safecoll.init_process_group
        )
    assert state() == before and not safecoll.is_patched() and not session.current
    safecoll.patch()
    torch_dist.barrier = print
    safecoll.unpatch()
    safecoll.unpatch()
    assert (torch_dist.barrier, torch_dist.gather) == (print, distributed_c10d.gather)


@on_ranks(1)
def test_a_late_patch_warns_once_and_names_the_module(join):
    early = sys.modules["early_bird"] = types.ModuleType("early_bird")
    early.__file__, early.reduce = "/project/early_bird.py", torch_dist.all_reduce
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            safecoll.patch()
            safecoll.unpatch()
    [warning] = caught
    assert "early_bird (all_reduce)" in str(warning.message) and warning.filename == __file__


@pytest.mark.parametrize("dynamo", ["before", "after"])
@on_ranks(2, timeout=120)
def test_compilation_with_live_and_stale_references(rank, join, dynamo):
    stale_reduce, stale_scatter = torch_dist.all_reduce, torch_dist.reduce_scatter_tensor

    def step(x):
        y, part = x + 1, zeros(1)
        torch_dist.all_reduce(y, torch_dist.ReduceOp.SUM)
        stale_reduce(x, torch_dist.ReduceOp.MAX)
        stale_scatter(part, y, op=torch_dist.ReduceOp.SUM)
        return x + y + part

    def check():
        compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
        assert compiled(ones(2) * rank).tolist() == [10, 10]

    join(init=torch_dist.init_process_group)
    if dynamo == "before":
        check()
    with safecoll.patch():
        check()
    check()


@on_ranks(2)
def test_p2p_objects_and_coalescing_keep_working(rank, join):
    join()
    originals = torch_dist.isend, torch_dist.irecv
    safecoll.patch()
    for batch in (torch_dist.batch_isend_irecv, distributed_c10d.batch_isend_irecv):
        for send, receive in (originals, (torch_dist.isend, torch_dist.irecv)):
            received = zeros(1)
            pair = [(send, ones(1) + rank), (receive, received)]
            for handle in batch([torch_dist.P2POp(op, t, 1 - rank) for op, t in pair]):
                handle.wait()
            assert received == 2 - rank
    torch_dist.all_gather_object(objects := [None, None], {"rank": rank})
    with torch_dist._coalescing_manager():
        torch_dist.all_reduce(received)
    assert (objects, received) == ([{"rank": 0}, {"rank": 1}], 3)


@on_ranks(2)
def test_a_handler_sees_what_it_would_without_the_patch(join):
    class Handler(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is getattr(torch_dist, function.__name__, None):
                seen.append((function.__name__, len(args), sorted(kwargs)))
            return function(*args, **kwargs or {})

    def calls():
        with Handler():
            torch_dist.reduce_scatter_tensor(zeros(1), ones(2))
            torch_dist.broadcast(ones(1), 0)
            return column_sum()

    join()
    seen = []
    calls()
    plain, seen = [(name, count, set(keys) - {"config"}) for name, count, keys in seen], []
    safecoll.patch()
    assert calls() == [[2, 1], [2, 1]]
    assert [(name, count, set(keys)) for name, count, keys in seen] == plain


@pytest.mark.slow
def test_run_patches_torchrun_workers_and_what_they_spawn(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "def report(*_):\n"
        "    print('patched', dist.all_reduce.__module__.startswith('safecoll'), flush=True)\n"
        "if __name__ == '__main__':\n"
        "    dist.init_process_group('gloo')\n"
        "    if dist.get_rank() == 0: torch.multiprocessing.spawn(report)\n"
        "    dist.all_reduce(torch.ones(1 + dist.get_rank()))\n"
    )
    output = run([*RUN, *TORCHRUN, "--nproc-per-node=2", script], status=1)
    assert "patched True" in output and "MismatchError" in output


def test_run_passes_everything_through(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'theirs'")
    program = (
        "import sys, sitecustomize; assert 'torch' not in sys.modules;"
        "import safecoll._core.settings as c, safecoll;"
        "print(sys.argv[1:], sitecustomize.mark, safecoll.is_patched(), c.settings.checks);"
        "sys.exit(7)"
    )
    arguments = ["--checks", "off", "a b", "--"]
    command = [*RUN, "--checks", "strict", sys.executable, "-c", program, *arguments]
    output = run(command, status=7, env={"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"})
    assert f"{arguments} theirs True strict" in output


def test_run_leaves_signals_and_foreign_pythons_alone(tmp_path):
    (tmp_path / "torch.py").write_text("")  # A Python that has torch but not safecoll.
    foreign = "import sys; sys.path[1:] = [p for p in sys.path if 'lib' in p and 'site-' not in p]"
    script = f'cd {tmp_path}; "$0" -c "{foreign}; import torch; print(42)"; kill -PIPE $$'
    assert run([*RUN, "sh", "-c", script, sys.executable], status=-signal.SIGPIPE).endswith("42\n")
    assert "cannot run no-such-command" in run([*RUN, "no-such-command"], status=127)


@on_ranks(1)
def test_torchs_deprecation_warnings_are_still_given(join):
    def warned():
        calls = {
            "all_reduce": [ones(2)],
            "all_reduce_coalesced": [[ones(2)]],
            "all_gather_coalesced": [[[ones(2)]], [ones(2)]],
            "all_gather_into_tensor": [ones(2), ones(2)],
            "reduce_scatter_tensor": [ones(2), ones(2)],
        }
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for name, arguments in calls.items():
                getattr(torch_dist, name)(*arguments)
        return [(each.category, str(each.message)) for each in caught]

    join()
    plain = warned()
    with safecoll.patch():
        assert warned() == plain != []
        deprecated = torch_dist.all_reduce_coalesced
        assert pickle.loads(pickle.dumps(deprecated)) is deprecated
        with warnings.catch_warnings(), pytest.raises(FutureWarning):
            warnings.simplefilter("error")
            deprecated([ones(2)])
