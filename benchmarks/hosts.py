"""Ranks in separate network namespaces with separate /dev/shm: python -m benchmarks.hosts

Needs Linux, root, `ip` and `unshare`. The two namespaces are joined only to each other.
"""

import contextlib
import json
import os
import subprocess
import sys
import time

import torch

import safecoll
from benchmarks.harness import heading, say

ADDRESSES = ["10.213.0.1", "10.213.0.2"]
FAULTS = {
    "SUM against MAX": lambda odd: safecoll.all_reduce(torch.zeros(2), "max" if odd else "sum"),
    "barrier against all_reduce": lambda odd: (
        safecoll.barrier() if odd else safecoll.all_reduce(torch.zeros(2))
    ),
}


def rank_main(fault):
    safecoll.init_process_group("gloo")
    safecoll.barrier()
    assert len(os.listdir(f"/dev/shm/{os.listdir('/dev/shm')[0]}")) == 1, "memory is shared"
    start, completed = time.monotonic(), 0
    try:
        FAULTS[fault](safecoll.get_rank())
        while time.monotonic() - start < 30:
            completed += 1
            time.sleep(0.01)
            safecoll.barrier()
    except safecoll.MismatchError:
        print(json.dumps([time.monotonic() - start, completed]))


@contextlib.contextmanager
def namespaces():
    def ip(*words):
        subprocess.run(["ip", *words], check=True)

    names = [f"safecoll{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def run(names, checks, fault):
    environment = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    environment |= {"GLOO_SOCKET_IFNAME": "wire", "SAFECOLL_CHECKS": checks}
    own_memory = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs tmpfs /dev/shm && exec "$@"',
        "-",
    ]
    program = ["timeout", "90", sys.executable, "-m", "benchmarks.hosts", fault]
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", name, *own_memory, *program],
            env=os.environ | environment | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        for rank, name in enumerate(names)
    ]
    outputs = [rank.communicate()[0].splitlines() for rank in ranks]
    if not all(outputs) or any(rank.returncode for rank in ranks):
        return "MISSED", ""
    seconds, completed = map(max, zip(*(json.loads(lines[-1]) for lines in outputs), strict=True))
    return f"{seconds:.1f} s", "yes" if completed else "no"


if __name__ == "__main__":
    if sys.argv[1:]:
        rank_main(sys.argv[1])
    else:
        heading("Fault", "Checks", "Both ranks raise after", "The faulty call completed")
        with namespaces() as hosts:
            for name in FAULTS:
                for level in ("on", "strict"):
                    say(name, level, *run(hosts, level, name))
