"""Everything that a job changes in torch and the interpreter, and every thread that it starts.

A new entry here is a new way to break a job that asked for nothing. It needs a good reason.
"""

import _thread
import atexit
import gc
import re
import signal
import sys
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as torch_dist
from torch import nn
from torch.utils.data import DataLoader

import safecoll as dist
from safecoll._checks.record import operators
from safecoll._safe_calls import SAFE_CALLS
from safecoll._torch import changes
from tests.programs import ROOT
from tests.ranks import eventually, on_ranks
from tests.replicas import models

# Methods of torch's process groups and backends that are wrapped, where this torch has them.
FOR_THE_CHECKS = {
    *("abort", "_abort"),
    *("_start_time_estimate", "_end_time_estimate"),
}
FOR_THE_DIRECT_PATH = {
    *("_add_ephemeral_timeout", "_register_on_completion_hook", "attach"),
    *(f"{un}register_{kind}_hook" for un in ("", "un") for kind in ("pre", "post")),
}
FUNCTIONS = {"torch.distributed.distributed_c10d._process_group_name"}
THREADS = {"safecoll-watchdog", "safecoll-start-up", "safecoll-request"}


def state():
    """By a name for each: what torch's modules and classes hold, and all hooks."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] == "torch" and type(module) is type(sys):
            for key, value in list(vars(module).items()):
                if issubclass(type(value), type):
                    home = f"{getattr(value, '__module__', '')}:{value.__name__}"
                    found |= {f"{home}.{k}": v for k, v in vars(value).items() if is_code(v)}
                elif is_code(value):
                    found[f"{name}.{key}"] = value
                elif key.startswith("_global_") and "hook" in key and value is not None:
                    found[f"{name}.{key}"] = repr(value)
    for name in torch._C._dispatch_get_all_op_names():
        if "c10d" in name and torch._C._dispatch_has_kernel_for_dispatch_key(name, "BackendSelect"):
            found[f"kernel {name}"] = True
    # Torch's `init_process_group` replaces `sys.excepthook` by itself.
    exception_hook = sys.excepthook.__module__.partition(".")[0] == "safecoll"
    hooks = exception_hook, sys.unraisablehook, threading.excepthook, warnings.showwarning
    return found | {
        "the collector": (gc.isenabled(), gc.get_threshold(), *gc.callbacks),
        "the interpreter": (*hooks, sys.getprofile(), sys.gettrace(), sys.getswitchinterval()),
        "imports": tuple(sys.meta_path),
        "signals": tuple(map(signal.getsignal, signal.valid_signals())),
    }


def is_code(value):
    return callable(value) or hasattr(type(value), "__get__")


def changes_since(before):
    now = state()
    return {
        name
        for name, value in now.items()
        if (name in before or name.startswith("kernel"))
        and value is not before.get(name)
        and (is_code(value) or value != before.get(name))
    }


def train():
    model = models.ddp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        models.step(model, optimizer)
    dist.all_reduce(torch.ones(2, 2)[:, 0])
    dist.all_reduce(torch.ones(2), async_op=True).wait()
    dist.barrier(dist.new_group())


def state_after_plain_torch():
    """Torch changes some of its own functions at their first use."""
    torch_dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with mock.patch.object(dist, "all_reduce"), mock.patch.object(dist, "barrier"):
        train()
    torch_dist.destroy_process_group()
    return state()


@pytest.mark.parametrize("hosts", [1, 2])
@on_ranks(2)
def test_what_a_default_job_changes_and_starts(join, hosts):
    loader = DataLoader(
        [0], collate_fn=count_threads, num_workers=1, multiprocessing_context="fork"
    )
    list(loader)  # It installs a signal handler.
    before, started, handlers = state_after_plain_torch(), set(), []
    start = threading.Thread.start
    with (
        mock.patch.object(threading.Thread, "start", lambda t: (started.add(t.name), start(t))),
        mock.patch.object(_thread, "start_new_thread", lambda *a: started.add(repr(a))),
        mock.patch.object(atexit, "register", lambda *a: handlers.append(a)),
    ):
        join(hosts=hosts)
        train()
        changed = changes_since(before)
        assert list(loader) == [1]
        dist.destroy_process_group()

    kernels = {name.partition("::")[2] for name in changed if name.startswith("kernel c10d::")}
    methods = {name.rpartition(".")[2] for name in changed if "distributed_c10d:" in name}
    rest = {name for name in changed if "c10d:" not in name}
    assert "allreduce_" in kernels and kernels <= {*operators.COLLECTIVES, *operators.P2P}
    assert methods <= FOR_THE_CHECKS | (FOR_THE_DIRECT_PATH if torch.version.cuda else set())
    assert rest == FUNCTIONS
    assert started - {"QueueFeederThread"} == THREADS
    assert not [each for each in handlers if "safecoll" in repr(each)]
    assert not changes_since(before)
    eventually(lambda: not [each for each in threading.enumerate() if "safecoll" in each.name])


def count_threads(_):
    return threading.active_count()


@pytest.mark.parametrize("when", ["from the start", "later"])
@on_ranks(2)
def test_with_everything_off_torch_is_as_it_was(join, when):
    before = state_after_plain_torch()
    if when == "later":
        join()
        train()
        assert changes_since(before)
    dist.configure(checks="off", nccl="torch")
    if when != "later":
        join()
    train()
    assert not changes_since(before)
    eventually(lambda: not [each for each in threading.enumerate() if "safecoll" in each.name])


registered = changes.names_of_all
PAGE = (ROOT / "docs" / "footprint.md").read_text("utf-8")


def listed(when):
    """The names in that row of the page, without the methods that this torch lacks."""
    [row] = re.findall(rf"(?m)^\| {re.escape(when)}[^|]*\|([^|]*)\|", PAGE)
    names = set(re.findall(r"`([^`]+)`", row))
    methods = set(re.findall(r"`([^`]+)`", row.partition(" methods ")[2]))
    return names - {m for m in methods if not any(m in vars(c) for c in changes._GROUP_CLASSES)}


@on_ranks(2)
def test_the_page_lists_just_what_the_registry_holds(join):
    dist.configure(nccl="torch")
    assert not registered()
    join()
    train()
    by_default = listed("The checks run")
    assert registered() == by_default
    with dist.patch():
        of_dynamo = {name for name in registered() if name.startswith("_safecoll_")}
        calls = {name for name in registered() if name in SAFE_CALLS}
        assert "all_reduce" in calls
        assert registered() - of_dynamo - calls == by_default | listed("The patch")
    dist.configure(audit=True, trace_nans=True)
    train()
    assert registered() == by_default
    dist.configure(replicas_every=1)
    assert registered() == by_default | listed("Replicas are compared")
    dist.configure(slow_after=60)
    for_slow_ranks = listed("Slow ranks") - (set() if torch.version.cuda else {"wait_tensor"})
    eventually(
        lambda: registered() == by_default | listed("Replicas are compared") | for_slow_ranks
    )
    dist.barrier()
    dist.destroy_process_group()
    eventually(lambda: not registered())


def test_the_page_lists_every_thread():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "safecoll").rglob("*.py"))
    started = re.findall(r'(?:OwnThread\("|_Aborter\("|name="safecoll-)([\w-]+)"', source)
    assert set(re.findall(r"`safecoll-([\w-]+)`", PAGE)) == set(started)


@on_ranks(2)
def test_a_new_hook_would_be_noticed(join):
    before = state_after_plain_torch()
    dist.configure(replicas_every="auto", slow_after=60)
    join()
    eventually(lambda: "the collector" in changes_since(before))
    assert "torch.optim.optimizer._global_optimizer_post_hooks" in changes_since(before)


@pytest.mark.parametrize("hosts", [1, 2])
@on_ranks(2)
def test_no_stack_is_read_until_calls_stop(rank, join, hosts):
    looks = []
    watched = "sys._current_frames", "gc.get_objects"
    join(hosts=hosts)
    sys.addaudithook(lambda event, _: event in watched and looks.append(event))
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    for step in range(4):
        time.sleep(0.6 * (rank == step % 2))  # Ranks wait for each other, as in any job.
        model(torch.ones(1, 4)).sum().backward()
    assert not looks
    dist.barrier()
    dist.configure(stall_after=1)
    eventually(lambda: looks)
    assert "gc.get_objects" not in looks
