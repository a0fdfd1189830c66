"""A barrier returns while the GPU is still working: python barrier_ignores_the_gpu.py"""

import torch

import safecoll
from safecoll.testing import run


def is_finished_after_a_barrier(library):
    dist = {"torch": torch.distributed, "safecoll": safecoll}[library]
    dist.barrier()  # The first call connects the ranks, which takes a while.
    side_stream = torch.cuda.Stream()
    with torch.cuda.stream(side_stream):
        torch.cuda._sleep(4 * 10**9)  # It stands for about two seconds of copying a checkpoint.
    dist.barrier()
    return side_stream.query()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("This fault needs a GPU, and torch finds none.")
    else:
        for library in ("torch", "safecoll"):
            results = run(lambda name=library: is_finished_after_a_barrier(name), backend="nccl")
            print(f"{library:9} the GPU's work is", "finished" if all(results) else "unfinished")
