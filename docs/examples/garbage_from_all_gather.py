"""all_gather returns a huge number when ranks disagree: python garbage_from_all_gather.py

Lightning issue 18872 reports this symptom on GPUs, and its cause is unknown. Here the cause is one
rank whose tensor has another dtype.
"""

import torch

import safecoll
from safecoll.testing import run


def gather_the_ranks(dist):
    rank = dist.get_rank()
    own = torch.tensor([rank], dtype=torch.float32 if rank == 1 else torch.int32)
    parts = [torch.empty_like(own) for _ in range(3)]
    dist.all_gather(parts, own)
    return torch.cat(parts).tolist()


def with_torch():
    safecoll.configure(checks="off")  # They would also see the calls of plain torch.
    return gather_the_ranks(torch.distributed)


def with_safecoll():
    try:
        return gather_the_ranks(safecoll)
    except safecoll.MismatchError as error:
        return f"MismatchError: {error}"


if __name__ == "__main__":
    print("torch    ", run(with_torch, ranks=3)[0])
    print("safecoll ", run(with_safecoll, ranks=3)[0])
