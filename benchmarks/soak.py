"""A million collectives with memory and store size sampled: python -m benchmarks.soak [COUNT]

The two ranks share no memory and check strictly, which is the most that the store is ever used.
Half of the calls go through plain torch and the kernel, and a quarter are async. Linux only.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as torch_dist

import safecoll
from benchmarks.harness import heading, launch, say


def resident_mebibytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def main(join, total):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as own_folder:
        safecoll.configure(checks="strict", shm_dir=own_folder)
        join(safecoll)
        store = torch_dist.distributed_c10d._get_default_store().underlying_store
        heading("Collectives", "Seconds", "Resident MiB", "Store keys", "Shared KiB")
        start, size = time.monotonic(), torch_dist.get_world_size()
        for count in range(4, total + 1, 4):
            # Ever new shapes, so that the caches have to evict.
            tensor = torch.ones(1 + count // 4 % 97, 1 + count // 4 % 53)
            handle = torch_dist.broadcast(torch.ones(1), 0, async_op=True)
            safecoll.broadcast(tensor, 1)
            handle.wait()
            torch_dist.all_gather([torch.ones(1) for _ in range(size)], torch.ones(1))
            safecoll.all_reduce(total_of := torch.ones(2, 2)[:, 0])
            assert total_of[0] == size
            if count % (total // 5) == 0 or count == total // 10:
                shared = sum(f.stat().st_blocks * 512 for f in Path(own_folder).glob("*/*.[bj]*"))
                seconds, memory = time.monotonic() - start, resident_mebibytes()
                say(
                    f"{count:,}",
                    f"{seconds:.0f}",
                    f"{memory:.1f}",
                    store.num_keys(),
                    shared // 1024,
                )
        safecoll.configure(checks="off")


if __name__ == "__main__":
    launch(main, 2, int(sys.argv[1]) if sys.argv[1:] else 10**6)
