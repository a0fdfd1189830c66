"""What only a GPU can tell about CUDA: python -m benchmarks.gpu_questions --backend nccl"""

import os
import time

import torch
import torch.distributed as torch_dist

import safecoll
from benchmarks import harness
from benchmarks.harness import heading, say
from safecoll._nccl import deadline, marks
from safecoll._torch import devices, driver

LATE_SECONDS = 1.0


def answer(question, call):
    """The peer, or a kernel, is `LATE_SECONDS` late, so a call that waits for it is slow."""
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    say(question, "no" if seconds > LATE_SECONDS / 2 else "yes", f"{seconds * 1e3:.1f} ms")
    return result


def ones(*shape):
    return torch.ones(shape, device="cuda")


def let_rank_1_fall_behind():
    torch_dist.all_reduce(ones(1))
    torch.cuda.synchronize()
    time.sleep(LATE_SECONDS * torch_dist.get_rank())


def first_strided_receive(join, loading):
    os.environ["CUDA_MODULE_LOADING"] = loading
    join(safecoll)
    rank, column = torch_dist.get_rank(), ones(4, 2)[:, 0]
    (torch_dist.send if rank else torch_dist.recv)(ones(4), 1 - rank)  # It connects the two.
    let_rank_1_fall_behind()
    if rank:
        safecoll.send(ones(4), 0)
    else:
        question = f"Does the first strided `irecv` return at once, with {loading.lower()} loading?"
        answer(question, lambda: safecoll.irecv(column, 1)).wait()
    torch.cuda.synchronize()


def product_beside_reductions(join, connections):
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = str(connections)
    join(safecoll)
    factor = ones(64, 64)
    for module, step in ((torch_dist, 1), (safecoll, 1), (safecoll, 2)):
        tensors = [ones(8)[::step] for _ in range(2)]
        (factor @ factor).cpu()
        let_rank_1_fall_behind()
        handles = [module.all_reduce(tensor, async_op=True) for tensor in tensors]
        whose = "torch's" if module is torch_dist else "safecoll's" + " strided" * (step > 1)
        answer(
            f"Does a matrix product run beside two of {whose} reductions that wait for a peer, "
            f"with CUDA_DEVICE_MAX_CONNECTIONS={connections}?",
            lambda: (factor @ factor).cpu(),
        )
        assert all(handle.wait() for handle in handles)


def own_calls(join):
    value = torch.ones(1, device=join(safecoll))
    for _ in range(3):
        safecoll.all_reduce(value)
        torch.cuda.synchronize()
    if harness.why_not_direct():
        say("Do calls go direct?", "no", harness.why_not_direct())
    else:
        safecoll.all_reduce(value)
        answer("Does a mark land in the deadline's page with no further CUDA call?", await_marks)
    calls = {
        "registering a page": marks.Page,
        "making a stream": driver.new_stream,
        "asking about contexts": devices.gpus_in_use,
    }
    for name, call in calls.items():
        torch.cuda._sleep(int(2e9 * LATE_SECONDS))  # Cycles of about 2 GHz.
        answer(f"Does {name} return while a long kernel runs?", call)
        torch.cuda.synchronize()


def await_marks():
    until = time.monotonic() + LATE_SECONDS
    while deadline.unfinished_on(torch_dist.group.WORLD) and time.monotonic() < until:
        time.sleep(0.001)


if __name__ == "__main__":
    harness.arguments(__doc__)
    heading("Question", "Answer", "Time")
    for loading in ("LAZY", "EAGER"):
        harness.launch(first_strided_receive, 2, loading, backend="nccl")
    for connections in (1, 8):
        harness.launch(product_beside_reductions, 2, connections, backend="nccl")
    harness.launch(own_calls, 2, backend="nccl")
