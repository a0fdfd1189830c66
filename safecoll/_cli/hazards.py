"""The self-test's cases. Each runs on every rank, through plain torch or through safecoll."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safecoll._configure import configure
from safecoll._torch import features


@dataclass(frozen=True)
class Rank:
    """A rank that runs a case, and the library that it runs it through."""

    dist: Any
    rank: int
    size: int
    device: torch.device

    def tensor(self, values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


@dataclass(frozen=True)
class SelfTestCase:
    """One case of the self-test, with its right answer."""

    title: str
    run: Callable[[Rank], Any]
    # From the rank and the number of ranks: a list of numbers, or the name of an exception.
    right: Callable[[int, int], Any]
    # It can damage plain torch's process without ending it.
    is_corrupting: bool = False
    needs_the_checks: bool = False


HAZARDS: list[SelfTestCase] = []


def _hazard(
    title: str, right: Callable[[int, int], Any], **traits: bool
) -> Callable[[Callable[[Rank], Any]], None]:
    return lambda run: HAZARDS.append(SelfTestCase(title, run, right, **traits))


@_hazard("gather a column", lambda rank, n: [0, 1] * n if rank == 0 else [])
def _(r: Rank) -> Any:
    outputs = None
    if r.rank == 0:
        outputs = [r.tensor([9, 9]) for _ in range(r.size)]
    r.dist.gather(r.tensor([[0, 0], [1, 1]])[:, 0], outputs, dst=0)
    if outputs:
        return torch.cat(outputs)
    return r.tensor([])


@_hazard("all_reduce a column", lambda rank, n: [0, 1, 2 * n, 3, 4 * n, 5])
def _(r: Rank) -> Any:
    matrix = r.tensor([[0, 1], [2, 3], [4, 5]])
    r.dist.all_reduce(matrix[:, 0])
    return matrix


@_hazard("all_reduce, rank 0 transposed", lambda rank, n: [0, n, 2 * n, 3 * n])
def _(r: Rank) -> Any:
    if r.rank == 0:
        matrix = r.tensor([[0, 2], [1, 3]]).t()
    else:
        matrix = r.tensor([[0, 1], [2, 3]])
    r.dist.all_reduce(matrix)
    return matrix


@_hazard("scatter columns", lambda rank, n: [rank, n + rank])
def _(r: Rank) -> Any:
    columns = r.tensor(range(2 * r.size)).view(2, r.size).chunk(r.size, dim=1)
    output = r.tensor([[9], [9]])
    r.dist.scatter(output, list(columns) if r.rank == 0 else None, src=0)
    return output


@_hazard("all_reduce z.conj().imag", lambda rank, n: [-n])
def _(r: Rank) -> Any:
    imaginary = r.tensor([1j], torch.complex64).conj().imag
    r.dist.all_reduce(imaginary)
    return imaginary.resolve_neg()


@_hazard("reduce keeps the other inputs", lambda rank, n: [n if rank == 0 else 1] * 4)
def _(r: Rank) -> Any:
    ones = r.tensor([1] * 4)
    r.dist.reduce(ones, dst=0)
    return ones


@_hazard("AVG of the ranks", lambda rank, n: [(n - 1) / 2])
def _(r: Rank) -> Any:
    value = r.tensor([r.rank])
    r.dist.all_reduce(value, r.dist.ReduceOp.AVG)
    return value


@_hazard("AVG of float16 40000", lambda rank, n: [40000])
def _(r: Rank) -> Any:
    value = r.tensor([40000], torch.float16)
    r.dist.all_reduce(value, r.dist.ReduceOp.AVG)
    return value


@_hazard("bool SUM, as a byte", lambda rank, n: [1])
def _(r: Rank) -> Any:
    flag = r.tensor([True], torch.bool)
    r.dist.all_reduce(flag)
    return flag.view(torch.uint8)


@_hazard("reduce_scatter_tensor MAX", lambda rank, n: [n])
def _(r: Rank) -> Any:
    output = r.tensor([0])
    r.dist.reduce_scatter_tensor(output, r.tensor([r.rank + 1] * r.size), r.dist.ReduceOp.MAX)
    return output


@_hazard("broadcast int16", lambda rank, n: [7])
def _(r: Rank) -> Any:
    value = r.tensor([7 if r.rank == 0 else 0], torch.int16)
    r.dist.broadcast(value, src=0)
    return value


@_hazard("all_gather uneven sizes", lambda rank, n: [k for k in range(n) for _ in range(k % 2 + 1)])
def _(r: Rank) -> Any:
    outputs = [r.tensor([9] * (rank % 2 + 1)) for rank in range(r.size)]
    r.dist.all_gather(outputs, r.tensor([r.rank] * (r.rank % 2 + 1)))
    return torch.cat(outputs)


@_hazard("all_gather into [t] * n", lambda rank, n: "ValueError" if n > 1 else [0])
def _(r: Rank) -> Any:
    outputs = [r.tensor([9])] * r.size
    r.dist.all_gather(outputs, r.tensor([r.rank]))
    return torch.cat(outputs)


@_hazard("reduce_scatter_tensor to 0-dim", lambda rank, n: [n], is_corrupting=True)
def _(r: Rank) -> Any:
    output = r.tensor(0)
    r.dist.reduce_scatter_tensor(output, r.tensor([1] * r.size))
    return output


@_hazard("all_reduce an expanded tensor", lambda rank, n: "ValueError", is_corrupting=True)
def _(r: Rank) -> Any:
    one = r.tensor([1])
    r.dist.all_reduce(one.expand(2**20))
    return one


@_hazard("a replica is off by one bit", lambda rank, n: "DivergenceError" if n > 1 else [1])
def _(r: Rank) -> Any:
    weight = r.tensor([1])
    weight.view(torch.int32).add_(r.rank == 1)
    getattr(r.dist, "assert_same", id)(weight)  # Plain torch has nothing that looks.
    return weight


@_hazard(
    "barrier against DDP",
    lambda rank, n: "MismatchError" if n > 1 else [0],
    is_corrupting=True,
    needs_the_checks=True,
)
def _(r: Rank) -> Any:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2).to(r.device))
    if r.device.type != "cpu":
        # A rank that had queued its call first, and blocked on its GPU, would be ended instead.
        configure(checks="strict")
        time.sleep(r.rank > 0)
    # Rank 0 has no batch, so it leaves the loop while the others broadcast DDP's buffers.
    for _ in range(r.rank > 0):
        try:
            model(torch.ones(2, 2, device=r.device)).sum().backward()
        except RuntimeError:
            break  # A rank that was blocked in C++ learns the reason from its next call.
    r.dist.barrier()
    return r.tensor([0])


if not features.CHECKS.is_there:  # Such a case would only hang, and the self-test says why.
    HAZARDS[:] = [each for each in HAZARDS if not each.needs_the_checks]
