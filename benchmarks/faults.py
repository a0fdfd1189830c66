"""Faulty programs under plain torch, its DETAIL mode and safecoll: python -m benchmarks.faults

Each runs on two Gloo ranks. A fault counts as caught if a rank raises an error that says that the
ranks disagree. The time runs from the faulty call to the first such error.
"""

import multiprocessing
import os
import signal
import time
from multiprocessing.connection import wait

import torch
import torch.distributed as torch_dist
from torch import ones

import safecoll
from benchmarks.harness import heading, join_group, say, serve_store

PATIENCE = 10
SUM, MAX = torch_dist.ReduceOp.SUM, torch_dist.ReduceOp.MAX


def barrier_against_ddp(d, odd):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
    return d.barrier if odd else lambda: model(ones(2, 2)).sum().backward()


def unrelated_barriers(d, odd):
    name = {"name": "save" if odd else "eval"} if d is safecoll else {}
    return lambda: d.barrier(**name)


def one_call(call):
    return lambda d, odd: lambda: call(d, odd)


FAULTS = {
    "float32 against int32": one_call(
        lambda d, odd: d.all_reduce(ones(2).int() if odd else ones(2))
    ),
    "shape (2,3) against (3,2)": one_call(lambda d, odd: d.all_reduce(ones(2 + odd, 3 - odd))),
    "4 against 8 elements": one_call(lambda d, odd: d.all_reduce(ones(4 + 4 * odd))),
    "broadcast into a larger tensor": one_call(lambda d, odd: d.broadcast(ones(4 + 4 * odd), 0)),
    "barrier against all_reduce": one_call(
        lambda d, odd: d.barrier() if odd else d.all_reduce(ones(1))
    ),
    "object call against tensor call": one_call(
        lambda d, odd: (
            d.all_gather_object([0, 0], 1) if odd else d.all_gather([ones(2), ones(2)], ones(2))
        )
    ),
    "barrier against DDP": barrier_against_ddp,
    "SUM against MAX": one_call(lambda d, odd: d.all_reduce(ones(2), MAX if odd else SUM)),
    "different roots": one_call(lambda d, odd: d.broadcast(ones(2), odd)),
    "splits that do not pair up": one_call(
        lambda d, odd: d.all_to_all_single(ones(2 + odd), ones(2), [1 + odd, 1], [1, 1])
    ),
    "two unrelated barriers": unrelated_barriers,
}


def rank_main(rank, port, mode, fault, pipe):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    if mode == "DETAIL":
        torch_dist.set_debug_level(torch_dist.DebugLevel.DETAIL)
    module = safecoll if mode == "safecoll" else torch_dist
    join_group(rank, 2, port, module)
    call = FAULTS[fault](module, rank)
    module.barrier()
    start = time.monotonic()
    try:
        call()
        pipe.send("missed")
    except Exception as error:
        is_named = isinstance(error, safecoll.MismatchError) or "mismatch between" in str(error)
        pipe.send(f"caught in {time.monotonic() - start:.2f} s" if is_named else "unrelated error")
    time.sleep(PATIENCE)


def outcome(context, mode, fault):
    server, processes = serve_store(), {}
    for rank in range(2):
        ours, theirs = context.Pipe()
        processes[ours] = context.Process(
            target=rank_main, args=(rank, server.port, mode, fault, theirs)
        )
        processes[ours].start()
        theirs.close()
    pending, seen = list(processes), []
    while pending and (ready := wait(pending, PATIENCE)):
        for pipe in ready:
            pending.remove(pipe)
            try:
                seen.append(pipe.recv())
            except EOFError:
                processes[pipe].join()
                seen.append(f"crash ({signal.Signals(-processes[pipe].exitcode).name})")
    seen += ["hang"] * len(pending)
    for process in processes.values():
        process.kill()
        process.join()
    ranking = ("crash", "caught", "hang", "unrelated", "missed")
    return next(text for word in ranking for text in seen if text.startswith(word))


if __name__ == "__main__":
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["benchmarks.harness"])
    heading("Fault", "torch", "torch, DETAIL", "safecoll")
    for name in FAULTS:
        say(name, *(outcome(forks, mode, name) for mode in ("torch", "DETAIL", "safecoll")))
