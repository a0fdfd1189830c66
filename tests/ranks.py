"""Runs the body of a test on real processes, by default joined in a real Gloo group."""

import contextlib
import functools
import gc
import inspect
import logging
import os
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import pytest
import torch.distributed as torch_dist

import safecoll
from safecoll._core import observer
from safecoll._faults.logs import Warnings
from safecoll.testing._failures import raise_the_first
from safecoll.testing._rank import LOOPBACK, yield_to_other_ranks
from safecoll.testing._team import Team

GROUP_TIMEOUT = timedelta(seconds=150)
_pools = {}
servers = []
internal_errors = []


def join(rank, size, folder, backend="gloo", *, hosts=1, init=None, **options):
    """Form the group. With several `hosts`, ranks share memory only with those of their own."""
    os.makedirs(shm_dir := f"{folder}/host{rank * hosts // size}", exist_ok=True)
    safecoll.configure(shm_dir=options.pop("shm_dir", shm_dir))
    options.setdefault("timeout", GROUP_TIMEOUT)
    if hosts > 1:
        options["store"] = options.get("store") or tcp_store(rank, folder)
    if "store" not in options:
        options.setdefault("init_method", f"file://{folder}/store")
    (init or safecoll.init_process_group)(backend, rank=rank, world_size=size, **options)


class Fabric(NamedTuple):
    """The function like `join` that forms the ranks' group, and their variables."""

    join: Callable
    environment: tuple = ()


GLOO = Fabric(join)


def tcp_store(rank, folder):
    port = Path(folder, "port")
    if rank == 0:
        server = torch_dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        servers.append(server)  # It must outlast rank 0's group, as a launcher's does.
        port.with_name("draft").write_text(str(server.port))
        port.with_name("draft").rename(port)
        return server
    eventually(port.exists)
    return torch_dist.TCPStore("127.0.0.1", int(port.read_text()))


def eventually(condition, seconds=20, about=""):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"it never happened {about}"
        time.sleep(0.01)
    return outcome


@contextlib.contextmanager
def in_a_child(condition):
    """Yields whether to run the block, which a child does if `condition`, so that it may end."""
    if not condition:
        yield True
    elif child := os.fork():
        yield False
        os.waitpid(child, 0)
    else:
        try:
            yield True
        finally:
            os._exit(0)


def record_log(level=logging.WARNING):
    """A list that receives what safecoll logs from now on. For ranks that the test owns."""
    lines, handler = [], logging.Handler(level)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("safecoll").addHandler(handler)
    return lines


def _note_internal_errors():
    """Safecoll outlives a bug in one of its checks, but no test may."""

    def noting(self, part, error):
        internal_errors.append("".join(traceback.format_exception(error)))
        report(self, part, error)

    report = Warnings.internal_error
    Warnings.internal_error = noting


def _start(size, folder, join, is_shared, rank):
    _note_internal_errors()
    gc.freeze()
    yield_to_other_ranks()
    if is_shared:
        join(rank, size, folder)


def _call(body, arguments, size, folder, join, rank):
    own = {"rank": rank, "size": size, "join": functools.partial(join, rank, size, folder)}
    wanted = inspect.signature(body).parameters
    body(**arguments, **{name: value for name, value in own.items() if name in wanted})
    assert not internal_errors, internal_errors[0]
    _assert_that_the_watchdog_runs()


def _assert_that_the_watchdog_runs():
    """A test that expects no report would also pass with a dead watchdog."""
    recently = time.monotonic() - 0.5

    def has_looked():
        running = observer.job
        return not running or recently < running.watchdog.monitor.waits._looked_at

    eventually(has_looked, about="that the watchdog took another step")


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def on_ranks(*sizes, timeout=60, fabric=GLOO):
    """As `safecoll.testing.on_ranks` and on its processes, but unpatched, and with more control.

    The test may take `rank` and `size`. If it takes `join`, it gets new processes and calls
    `join()` to form the group; otherwise it shares processes that are already in one.
    """

    def decorate(body):
        parameters = inspect.signature(body).parameters
        is_shared = "join" not in parameters

        @functools.wraps(body)
        def test(world_size, **arguments):
            __tracebackhide__ = True
            team = is_shared and _pools.pop((world_size, fabric), None)
            with contextlib.ExitStack() as stack:
                if is_new := not team:
                    team = Team(range(world_size), LOOPBACK | dict(fabric.environment))
                stack.push(team)
                about = world_size, team.folder, fabric.join
                if is_new:
                    raise_the_first(
                        team.call(functools.partial(_start, *about, is_shared), 120), 120
                    )
                outcomes = team.call(functools.partial(_call, body, arguments, *about), timeout)
                raise_the_first(outcomes, timeout)
                if is_shared:
                    _pools[world_size, fabric] = team
                    stack.pop_all()

        names = ["world_size", *(p for p in parameters if p not in ("rank", "size", "join"))]
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        return pytest.mark.parametrize("world_size", sizes, ids="{}ranks".format)(test)

    return decorate


@functools.cache
def subgroup(*members):
    """Every rank must ask for the same groups in the same order."""
    return torch_dist.new_group(list(members), timeout=GROUP_TIMEOUT)
