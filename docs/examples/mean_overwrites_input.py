"""Averaging with all_reduce overwrites your tensor with the sum: python mean_overwrites_input.py"""

import torch

import safecoll
from safecoll.testing import run


def with_torch():
    x = torch.tensor(float(torch.distributed.get_rank()))
    torch.distributed.all_reduce(x)  # Not every backend has ReduceOp.AVG.
    mean = x / torch.distributed.get_world_size()
    return f"the mean is {mean}, and x is now {x}"


def with_safecoll():
    x = torch.tensor(float(safecoll.get_rank()))
    mean = safecoll.functional.all_reduce(x, "mean")
    return f"the mean is {mean}, and x is still {x}"


if __name__ == "__main__":
    print("Four ranks average x = rank. This is what rank 3 sees.")
    print("torch    ", run(with_torch, ranks=4)[3])
    print("safecoll ", run(with_safecoll, ranks=4)[3])
