"""A column of a matrix is sent as if it were contiguous: python strided_tensor.py"""

import torch

import safecoll
from safecoll.testing import run

HAS_A_GPU = torch.cuda.is_available()


def use_a_column(library):
    dist = {"torch": torch.distributed, "safecoll": safecoll}[library]
    device = "cuda" if HAS_A_GPU else "cpu"
    matrix = torch.tensor([[0, 0], [1, 1]], device=device)
    parts = [torch.zeros(2, dtype=torch.int64, device=device) for _ in range(2)]
    try:
        dist.gather(matrix[:, 0], parts if dist.get_rank() == 0 else None, dst=0)
        gathered = torch.cat(parts).tolist()
    except (RuntimeError, ValueError):
        gathered = "an error"
    if HAS_A_GPU:
        return f"gather gives {gathered}"
    matrix = torch.arange(6).view(3, 2)
    dist.all_reduce(matrix[:, 0])
    return f"gather gives {gathered}, and all_reduce leaves {matrix.tolist()}"


if __name__ == "__main__":
    if not HAS_A_GPU:
        print(
            "The wrong gather needs a GPU or an old torch. On Gloo, all_reduce has the same fault."
        )
    for library in ("torch", "safecoll"):
        backend = "nccl" if HAS_A_GPU else "gloo"
        results = run(lambda name=library: use_a_column(name), ranks=2, backend=backend)
        print(f"{library:9}", results[0])
