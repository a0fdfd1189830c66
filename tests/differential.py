"""Random correct programs, with and without safecoll: python -m tests.differential FOLDER

Their values and exit statuses must be equal, and safecoll must accuse nobody. Ranks are forked from
this process, which has not imported safecoll, and run through to the interpreter's exit.
"""

import argparse
import atexit
import copy
import ctypes
import gc
import importlib
import json
import os
import random
import re
import signal
import socket
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as torch_dist

from tests.proxy import Proxy

SECONDS = 60
# Shorter than the pauses, so that the checks look into them.
STALL_AFTER = 0.3
ACCUSATIONS = re.compile(
    r"ranks disagree|deadlock|safecoll\.\w+Error|Still needed|could not|bug in safecoll"
)


class Program(NamedTuple):
    size: int
    hosts: int
    is_patched: bool
    # Each is the name of a method of `Rank`, and the seed of its own choices.
    steps: list
    ending: tuple
    # "given", "slow", or "by its port" for one that rank 0 serves anew at each start.
    store: str


class Rank:
    """One rank of a program. Every rank makes the same random choices."""

    def __init__(self, rank, size, dist, backend, folder, store):
        self.rank, self.size, self.dist, self.backend = rank, size, dist, backend
        self.device = "cuda" if backend == "nccl" else "cpu"
        self._folder, self._starts, self._dropped = Path(folder), 0, []
        self._store = self._server = self._connect()
        self._proxy = None
        if store == "slow":
            self._proxy = Proxy(self._server.port)
            self._store = torch_dist.TCPStore("127.0.0.1", self._proxy.port, wait_for_workers=False)
        self._port = self._agree_on_a_port() if store == "by its port" else None
        self.start()

    def _agree_on_a_port(self):
        if self.rank == 0:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self._server.set("port", str(probe.getsockname()[1]))
        return int(self._server.get("port"))

    def _connect(self):
        port = self._folder / "port"
        if self.rank == 0:
            server = torch_dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            port.with_name("draft").write_text(str(server.port))
            port.with_name("draft").rename(port)
            return server
        while not port.exists():
            time.sleep(0.005)
        return torch_dist.TCPStore("127.0.0.1", int(port.read_text()))

    def start(self):
        self._starts += 1
        place = {"rank": self.rank, "world_size": self.size, "timeout": timedelta(seconds=SECONDS)}
        if self._port:
            place["init_method"] = f"tcp://127.0.0.1:{self._port}"
        else:
            place["store"] = torch_dist.PrefixStore(str(self._starts), self._store)
        self._set_delay(0)
        self.dist.init_process_group(self.backend, **place)
        self.side, self.pair = self.dist.new_group(), self.dist.new_group([0, self.size - 1])
        for group in (None, self.side, self.pair):  # NCCL connects in a first call, and blocks.
            if self._is_in(group):
                self.dist.all_reduce(self._tensor(1), group=group)
        self._finish()
        self._set_delay(0.05 * (self.rank % 2))

    def _set_delay(self, seconds):
        if self._proxy:
            self._proxy.delay = seconds

    def _is_in(self, group):
        return group is not self.pair or self.rank in (0, self.size - 1)

    def _tensor(self, *shape, dtype=torch.float32):
        values = torch.arange(torch.Size(shape).numel()) + 10 * self.rank + 1
        return values.view(shape).to(self.device, dtype)

    def _finish(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def note(self, value):
        with open(self._folder / f"{self.rank}.values", "a") as file:
            print(value.flatten().tolist(), file=file)

    # Steps

    def reduce(self, chance):
        group = chance.choice([None, self.side, self.pair])
        dtype = chance.choice([torch.float32, torch.int64])
        op = chance.choice([torch_dist.ReduceOp.SUM, torch_dist.ReduceOp.MAX])
        tensor = self._tensor(chance.randint(1, 4), 2, dtype=dtype)
        if self._is_in(group):
            self.dist.all_reduce(tensor.view(-1) if self.rank else tensor, op, group)
            self.note(tensor)

    def loop_with_a_short_last_batch(self, chance):
        for rows in [4] * chance.randint(2, 6) + [chance.randint(1, 3)]:
            parts = [self._tensor(rows) for _ in range(self.size)]
            self.dist.all_gather(parts, self._tensor(rows))
            self.dist.all_reduce(total := torch.cat(parts))
        self.note(total)

    def move_in_another_form(self, chance):
        root, tensor = chance.randrange(self.size), self._tensor(2, 3)
        forms = [tensor, tensor.view(3, 2), tensor.view(-1), tensor.view(torch.uint8)]
        self.dist.broadcast(chance.choices(forms, k=self.size)[self.rank], root)
        self.note(tensor)

    def exchange_unevenly(self, chance):
        counts = [[chance.randint(1, 3) for _ in range(self.size)] for _ in range(self.size)]
        sent, received = counts[self.rank], [row[self.rank] for row in counts]
        output = self._tensor(sum(received))
        self.dist.all_to_all_single(output, self._tensor(sum(sent)), received, sent)
        self.note(output)

    def barrier(self, chance):
        group = chance.choice([None, self.side, self.pair])
        if self._is_in(group):
            self.dist.barrier(group)

    def transfer(self, chance):
        sender, receiver = chance.sample(range(self.size), 2)
        is_from_any = self.backend == "gloo" and chance.random() < 0.5
        tag = chance.randrange(2**20)  # A receive from any rank must not take a later send.
        for length in chance.choices([1, 2, 5], k=chance.randint(1, 3)):
            tensor = self._tensor(length)
            if self.rank == sender:
                self.dist.send(tensor, receiver, tag=tag)
            elif self.rank == receiver:
                self.dist.recv(tensor, None if is_from_any else sender, tag=tag)
                self.note(tensor)

    def _image(self):
        """Plain NCCL takes this layout as it is, and safecoll copies it."""
        return self._tensor(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)

    def queue_several(self, chance):
        tensors = [self._image() for _ in range(chance.randint(1, 4))]
        if self.backend == "nccl":  # It runs them in order, so one may follow on from another.
            tensors.append(tensors[0])
        handles = [self.dist.all_reduce(each, async_op=True) for each in tensors]
        way = chance.choice(["each", "last", "device"]) if self.backend == "nccl" else "each"
        for handle in {"each": handles, "last": handles[-1:], "device": []}[way]:
            handle.wait()
        if way == "device":
            self._finish()
        for tensor in tensors:
            self.note(tensor)

    def leave_pending_across_a_barrier(self, chance):
        early, tensor = chance.randrange(self.size), self._image()
        if self.rank == early:
            handle = self.dist.all_reduce(tensor, group=self.side, async_op=True)
        self.dist.barrier()
        if self.rank == early:
            handle.wait()
        else:
            self.dist.all_reduce(tensor, group=self.side)
        self.note(tensor)

    def drop_a_handle(self, chance):
        self._dropped.append(tensor := self._image())
        self.dist.all_reduce(tensor, group=self.side, async_op=True)
        self.reduce(chance)
        self.dist.barrier(self.side)
        self._finish()
        self.note(tensor)

    def pause(self, chance):
        late, way = chance.randrange(self.size), chance.choice(["sleep", "GIL", "stop"])
        if self.rank != late:
            pass
        elif way == "sleep":
            time.sleep(0.7)
        elif way == "GIL":
            ctypes.PyDLL(None).usleep(700_000)
        else:
            os.system(f"kill -STOP {os.getpid()}; sleep 0.7; kill -CONT {os.getpid()}")
        self.reduce(chance)

    def communicate_on_a_thread(self, chance):
        def work():
            if self.device == "cuda":
                torch.cuda.set_device(self.rank)
            time.sleep(delay * (self.rank == late))
            with torch.cuda.stream(torch.cuda.Stream() if self.device == "cuda" else None):
                self.dist.all_reduce(theirs, group=self.side)
            self._finish()

        late, delay = chance.randrange(self.size), chance.choice([0, 0.9])
        ours, theirs = self._tensor(2), self._tensor(3)
        (thread := threading.Thread(target=work, daemon=chance.random() < 0.5)).start()
        if self.rank != late:  # The late rank's main thread then waits for its own other one.
            thread.join()
        self.dist.all_reduce(ours)
        thread.join()
        self.note(torch.cat([ours, theirs]))

    def train(self, chance):
        """A few steps, between which the model is moved, cast, traced or copied."""
        torch.manual_seed(chance.getrandbits(32))
        network = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
        dtype = torch.float32
        for action in chance.choices(["move", "cast", "trace", "copy"], k=3):
            model = torch.nn.parallel.DistributedDataParallel(network.to(self.device))
            optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
            batch = self._tensor(3, 2, dtype=dtype) / 50
            for _ in range(2):
                model(batch).sum().backward()
                optimizer.step()
            if action == "trace" and hasattr(torch.jit, "trace"):
                self.note(torch.jit.trace(model, batch)(batch))
            elif action == "copy":
                network = copy.deepcopy(model).module
            del model
            torch.__future__.set_swap_module_params_on_conversion(action == "cast")
            if action == "cast":
                network = copy.deepcopy(network)  # DDP's reducer may still hold the old ones.
                torch.optim.SGD(network.parameters(), 0.01, foreach=False).step()
                network.to(dtype := torch.float64)
            elif action == "move":
                network.cpu()
            torch.__future__.set_swap_module_params_on_conversion(False)
        self.note(network[0].weight.detach())

    def restart(self, chance):
        self.dist.barrier()
        self._finish()
        self.side = self.pair = None
        if self._port:  # On plain torch, the old server must have closed before others come back.
            time.sleep(0.7 * bool(self.rank))
        self.dist.destroy_process_group()
        gc.collect()
        self.start()

    # Endings. Each returns the exit status.

    def just_exit(self, chance):
        return 0

    def destroy(self, chance):
        self.dist.destroy_process_group()
        return 0

    def exit_with_statuses(self, chance):
        return chance.choices([0, 0, 3], k=self.size)[self.rank]

    def two_go_on(self, chance):
        if self._is_in(self.pair):
            time.sleep(0.6)
            self.dist.all_reduce(tensor := self._tensor(2), group=self.pair)
            self.note(tensor)
        return 0

    def meet_while_exiting(self, chance):
        def meet():
            if self.device == "cuda":
                torch.cuda.set_device(self.rank)
            time.sleep(0.8 * (way != "now"))
            self.dist.all_reduce(tensor := self._tensor(2))
            self.note(tensor)

        way = chance.choices(["now", "handler", "first handler", "thread"], k=self.size)[self.rank]
        {
            "now": lambda work: work(),
            "handler": atexit.register,
            "first handler": _at_the_very_end.append,
            "thread": lambda work: threading.Thread(target=work).start(),
        }[way](meet)
        return 0


STEPS = {
    **dict.fromkeys(["reduce", "barrier", "transfer", "queue_several"], 4),
    **dict.fromkeys(["loop_with_a_short_last_batch", "move_in_another_form"], 3),
    **dict.fromkeys(["exchange_unevenly", "leave_pending_across_a_barrier", "drop_a_handle"], 3),
    **dict.fromkeys(["train", "restart"], 2),
    **dict.fromkeys(["pause", "communicate_on_a_thread"], 1),
}
ENDINGS = ["just_exit", "destroy", "exit_with_statuses", "two_go_on", "meet_while_exiting"]
# On torch 2.4, a store behind a relay can hang without safecoll too.
STORES = ["given", "by its port", "slow" if torch.__version__ >= "2.5" else "given"]
_at_the_very_end = []


def plan(seed):
    chance = random.Random(seed)
    size = chance.choice([2, 2, 3, 3, 4])
    names = chance.choices(list(STEPS), list(STEPS.values()), k=chance.randint(4, 12))
    steps = [(name, chance.getrandbits(32)) for name in names]
    ending = chance.choice(ENDINGS), chance.getrandbits(32)
    hosts, is_patched = chance.choice([1, 2, size]), chance.random() < 0.3
    return Program(size, hosts, is_patched, steps, ending, chance.choice(STORES))


def _be_a_rank(program, rank, library, backend, folder):
    log = os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.makedirs(shm_dir := f"{folder}/host{rank * program.hosts // program.size}", exist_ok=True)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank), SAFECOLL_SHM_DIR=shm_dir)
    os.environ["SAFECOLL_STALL_AFTER"] = str(STALL_AFTER)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    atexit.register(lambda: [work() for work in _at_the_very_end])
    dist = importlib.import_module(library)
    if library == "safecoll" and program.is_patched:
        dist.patch()
        dist = torch_dist
    if backend == "nccl":
        torch.cuda.set_device(rank)
    own = Rank(rank, program.size, dist, backend, folder, program.store)
    atexit.register(id, own)  # With the store, it lives until the process ends.
    for name, seed in program.steps:
        getattr(own, name)(random.Random(seed))
    own._finish()
    sys.exit(getattr(own, program.ending[0])(random.Random(program.ending[1])))


def status_of(pid, deadline):
    """An exit status, a negated signal, or "hung"."""
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            return "hung"
        time.sleep(0.02)
    return os.waitstatus_to_exitcode(ended[1])


def _read(folder, suffix, size):
    paths = [Path(folder, f"{rank}.{suffix}") for rank in range(size)]
    return [path.read_text() if path.exists() else "" for path in paths]


def run(program, library, backend, parent):
    """The ranks' statuses and values, and their output."""
    folder, ranks = tempfile.mkdtemp(dir=parent), range(program.size)
    sys.stdout.flush()
    pids = [os.fork() or _be_a_rank(program, rank, library, backend, folder) for rank in ranks]
    deadline = time.monotonic() + SECONDS
    statuses = [status_of(pid, deadline) for pid in pids]
    outcome = statuses, _read(folder, "values", program.size)
    return outcome, "\n".join(_read(folder, "log", program.size))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="an empty one for the ranks' files")
    parser.add_argument("--programs", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    options = parser.parse_args()
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")  # DDP imports it, which takes seconds in every rank.
    gc.freeze()
    faults = []
    for seed in range(options.first, options.first + options.programs):
        program = plan(seed)
        expected, plain = run(program, "torch.distributed", options.backend, options.folder)
        found, output = run(program, "safecoll", options.backend, options.folder)
        is_correct = set(expected[0]) <= {0, 3}
        if not is_correct or found != expected or ACCUSATIONS.search(output):
            faults.append(seed)
            print(seed, program, expected, found, output if is_correct else plain, sep="\n")
    print(json.dumps({"programs": options.programs, "faults": faults}))


if __name__ == "__main__":
    main()
