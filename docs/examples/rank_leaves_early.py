"""One rank runs out of batches, and the job hangs: python rank_leaves_early.py"""

import contextlib
import time
from datetime import timedelta

import torch
from torch.nn.parallel import DistributedDataParallel

import safecoll
from safecoll.testing import run


def train(dist, wrap_batches=iter, group=None):
    model = DistributedDataParallel(torch.nn.BatchNorm1d(2), process_group=group)
    batches = [torch.randn(4, 2)] * (5 - dist.get_rank())
    for batch in wrap_batches(batches):
        model(batch).sum().backward()
    dist.barrier(group)
    return "the job finishes"


def with_torch():
    safecoll.configure(checks="off")  # They would also see the calls of plain torch.
    group = torch.distributed.new_group(timeout=timedelta(seconds=10))
    start = time.monotonic()
    try:
        return train(torch.distributed, group=group)
    except RuntimeError:
        seconds = time.monotonic() - start
        return (
            f"the job hangs for {seconds:.0f} s until its timeout, which is 30 minutes by default"
        )


def with_safecoll():
    # A rank that waits inside DDP gets Gloo's error first, and safecoll's in its next call.
    with contextlib.suppress(RuntimeError):
        return train(safecoll)
    try:
        safecoll.barrier()
    except safecoll.MismatchError as error:
        return f"MismatchError: {error}"


if __name__ == "__main__":
    print("torch    ", run(with_torch)[1])
    print("safecoll ", run(with_safecoll)[1])
    print("fixed    ", run(lambda: train(safecoll, safecoll.in_lockstep))[1])
