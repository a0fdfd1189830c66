"""Runs the body of a test on real processes, by default joined in a real Gloo group."""

import contextlib
import functools
import gc
import importlib
import inspect
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as torch_dist

import safecoll

GROUP_TIMEOUT = timedelta(seconds=40)
_bodies = {}
_pools = {}
servers = []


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
    """How ranks start, and the function like `join` that forms their group."""

    join: Callable
    start_method: str = "fork"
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


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never happened"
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


def _serve(rank, size, folder, pipe, fabric, joined):
    os.environ.update(fabric.environment)
    torch.set_num_threads(1)
    join = fabric.join
    gc.freeze()
    if sys.platform == "linux":  # Gloo's socket thread spins; this keeps it from preempting others.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if joined:
        join(rank, size, folder)
    while True:
        key, arguments = pipe.recv()
        importlib.import_module(key[0])  # A rank that was not forked has yet to.
        body = _bodies[key]
        own = {"rank": rank, "size": size}
        own["join"] = functools.partial(join, rank, size, folder)
        wanted = inspect.signature(body).parameters
        try:
            body(**arguments, **{name: value for name, value in own.items() if name in wanted})
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


class Pool:
    def __init__(self, size, fabric, joined):
        context = multiprocessing.get_context(fabric.start_method)
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, size, self.folder.name, theirs, fabric, joined)
            )
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, key, arguments, timeout):
        """The failures, by rank. After the first, the other ranks get only a moment to report."""
        for pipe in self.pipes:
            pipe.send((key, arguments))
        pending, failures = list(self.pipes), {}
        deadline = time.monotonic() + timeout
        while pending and (ready := wait(pending, max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                pending.remove(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = "the process died"
                if failure:
                    failures[self.pipes.index(pipe)] = failure
                    deadline = min(deadline, time.monotonic() + 1)
        return failures | {self.pipes.index(pipe): "still running" for pipe in pending}

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.folder.cleanup()


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def on_ranks(*sizes, timeout=60, fabric=GLOO):
    """Run the test on every rank, once for each world size.

    The test may take `rank` and `size`. If it takes `join`, it gets new processes and calls
    `join()` to form the group; otherwise it shares processes that are already in one.
    """

    def decorate(body):
        key = body.__module__, body.__qualname__
        _bodies[key] = body
        parameters = inspect.signature(body).parameters
        shared = "join" not in parameters

        @functools.wraps(body)
        def test(world_size, **arguments):
            pool = (shared and _pools.pop((world_size, fabric), None)) or Pool(
                world_size, fabric, shared
            )
            failures = {0: "interrupted"}
            try:
                failures = pool.run(key, arguments, timeout)
            finally:
                if shared and not failures:
                    _pools[world_size, fabric] = pool
                else:
                    pool.close()
            if failures:
                report = "\n".join(f"rank {rank}: {text}" for rank, text in failures.items())
                pytest.fail(report, pytrace=False)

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
