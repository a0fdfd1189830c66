"""How well slow ranks are found, and at what cost: python -m benchmarks.slow_ranks [PART...]

The parts are `jobs`, `cost` and `store`.
"""

import collections
import functools
import logging
import math
import random
import re
import sys
import threading
import time

import torch
import torch.distributed as torch_dist

import safecoll
from benchmarks import harness, steps
from benchmarks.harness import heading, say
from benchmarks.many_ranks import Simulation, seconds_per_request
from safecoll._diagnostics.slow_ranks import check, sampler
from safecoll._diagnostics.slow_ranks.detector import Spot
from safecoll._diagnostics.slow_ranks.sampler import CloseSample, Slice
from safecoll.testing import run

JOBS = 100
ROUNDS = 100
WINDOW = 3
SIZES = 64, 1024, 16384


# Seeded jobs


def load(seconds):
    time.sleep(seconds)


def augment(seconds):
    time.sleep(seconds)


def log(seconds):
    time.sleep(seconds)


def ddp(size):
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1e-5)
    return lambda: model(torch.ones(1, 4)).sum(), lambda loss: loss.backward()


def fsdp2(size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    mesh = init_device_mesh("cpu", (size,))
    for module in (model[1], model):
        fully_shard(module, mesh=mesh)
    return lambda: model(torch.ones(1, 4)).sum(), lambda loss: loss.backward()


def two_dimensions(size):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2, size // 2))
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(4, 4), process_group=mesh.get_group(0)
    )

    def forward():
        safecoll.all_reduce(torch.ones(4), group=mesh.get_group(1))
        return model(torch.ones(1, 4)).sum()

    return forward, lambda loss: loss.backward()


Job = collections.namedtuple("Job", "model size work culprit function slowdown")


def job_of(seed):
    chance = random.Random(seed)
    model = (ddp, fsdp2, two_dimensions)[seed // 2 % 3]
    size = 4 if model is two_dimensions else chance.choice([2, 3, 4])
    work = {function: chance.uniform(0.02, 0.05) for function in (load, augment, log)}
    culprit = chance.randrange(size) if seed % 2 else None
    return Job(model, size, work, culprit, chance.choice(list(work)), chance.uniform(0.15, 0.5))


def train(seed):
    """The reports, and the share of the time that the planted delay took."""
    job = job_of(seed)
    rank = torch_dist.get_rank()
    reports = []
    jitter = random.Random(f"{seed} {rank}")
    forward, backward = job.model(job.size)
    extra = 0.0

    def spend(function):
        function(
            job.work[function] * jitter.uniform(0.95, 1.05) + extra * (function is job.function)
        )

    def time_steps(count):
        began = time.monotonic()
        for _ in range(count):
            spend(load)
            loss = forward()
            spend(augment)
            backward(loss)
            spend(log)
        seconds = torch.tensor((time.monotonic() - began) / count)
        torch_dist.broadcast(seconds, 0)
        return seconds.item()

    time_steps(2)
    balanced = time_steps(6)
    safecoll.configure(slow_after=WINDOW, on_report=reports.append)
    extra = balanced * job.slowdown * (rank == job.culprit)
    slowed = time_steps(math.ceil(2.5 * WINDOW / balanced / (1 + job.slowdown * (seed % 2))))
    return reports, balanced * job.slowdown / slowed


def jobs():
    counts = collections.Counter()
    for seed in range(JOBS):
        job = job_of(seed)
        reports, share = run(functools.partial(train, seed), job.size, timeout=120)[0]
        texts = [each["text"] for each in reports]
        if job.culprit is None:
            marks = {"Balanced": True, "of which warned": bool(reports)}
            is_right = not reports
        else:
            stated = re.search(r"by (\d+)%", texts[0]) if texts else None
            line = f"slow_ranks.py:{job.function.__code__.co_firstlineno + 1} in"
            marks = {
                "Slowed": True,
                "Rank right": bool(reports) and reports[0]["suspects"] == [job.culprit],
                "Line right": bool(reports) and line in texts[0],
                "Share within a third": bool(stated)
                and abs(int(stated[1]) / 100 / share - 1) < 1 / 3,
            }
            is_right = all(marks.values())
        counts.update({name: int(mark) for name, mark in marks.items()})
        if not is_right:
            print(f"Seed {seed}, {job.model.__name__}, {share:.0%}: {texts}", file=sys.stderr)
    heading(*counts)
    say(*counts.values())


# The cost to a step


def compare_steps(join, make_step, case, target):
    """The looks are rare, so each sample is long. Both variants have all the other checks."""
    step = make_step(join)
    safecoll.watch()

    def with_setting(slow_after):
        def measure():
            safecoll.configure(slow_after=slow_after)
            for _ in range(repeats // 4):  # The watchdog starts or stops the sampler meanwhile.
                step()
            return harness.timed(step, repeats)()

        return measure

    repeats = torch.tensor(math.ceil(1 / harness.timed(step, 10)()))
    torch_dist.broadcast(repeats, 0)
    repeats = repeats.item()
    measures = {"off": with_setting("off"), "on": with_setting(300)}
    (seconds, _), (_, ratio) = harness.compare(measures, ROUNDS).values()
    measures["on"]()
    share = share_of_the_sampler(harness.timed(step, 20 * repeats))
    say(case, f"{seconds * 1e3:.0f} ms", f"{ratio:.3f}x (target {target}x)", f"{share:.2%}")


def share_of_the_sampler(work):
    """Of one core. It is known far more exactly than a ratio of times."""
    [thread] = [each for each in threading.enumerate() if each.name == "safecoll-sampler"]
    clock = time.pthread_getcpuclockid(thread.ident)
    used = time.clock_gettime(clock)
    began = time.monotonic()
    work()
    return (time.clock_gettime(clock) - used) / (time.monotonic() - began)


def cost():
    heading("Step", 'With slow_after="off"', "With slow_after=300", "The sampler's CPU")
    harness.launch(compare_steps, 2, steps.with_real_compute, "DDP with real compute", 1.005)
    harness.launch(compare_steps, 2, steps.bound_by_the_host, "DDP bound by the host", 1.02)


# The store's load


class SlowSimulation(Simulation):
    """Only this check runs, and its samples are made up from `slow`: by rank, the share it costs.

    Every rank also waits for the network, for the share `transfer`. A step takes a second.
    """

    tick_seconds = 2.5

    def __init__(self, size, slow, transfer=0.02):
        # For the rest of this process.
        safecoll.configure(slow_after=300)
        sampler.Sampler.start = lambda each: None
        sampler.Sampler.look_closely = lambda each: self._look(each)
        super().__init__(size)
        for watchdog in self.watchdogs:
            watchdog.checks = {}
            check.start(watchdog)
        self.slow = slow
        self.transfer = transfer
        self.most_statements = 0
        self._looks = set()
        self._sliced_at = 0.0

    @property
    def close_looks(self):
        return sum(rank == 0 for rank, _ in self._looks)

    def tick(self):
        super().tick()
        for key, value in self.store.values.items():
            if key.endswith("answers"):
                self.most_statements = max(self.most_statements, value.count(b"\n"))
        samplers = [each.monitor.registry.listeners["slow"].sampler for each in self.watchdogs]
        seconds = samplers[0].slice_seconds
        if self.now - self._sliced_at >= seconds:
            self._sliced_at += seconds
            for rank, each in enumerate(samplers):
                each.slices.append(self._slice_of(rank, seconds))

    def _waiting_of(self, rank):
        return self.transfer + max(self.slow.values(), default=0) - self.slow.get(rank, 0)

    def _slice_of(self, rank, seconds):
        waiting = seconds * self._waiting_of(rank)
        found = Slice(held=waiting, groups={self.call_logs[rank].key})
        found.doing.update(waiting=waiting, working=seconds - waiting)
        line = "data.py:41 in decode"
        found.spots[Spot("decode", line, line, False)] = seconds - waiting
        return found

    def _look(self, looking):
        rank = looking._monitor.rank
        key = self.call_logs[rank].key
        waiting = self._waiting_of(rank)
        self._looks.add((rank, self.now))
        looking.close_samples.clear()
        for number in range(round(self.now), round(self.now + looking.close_look_seconds)):
            looking.close_samples.extend([CloseSample(key, number, waiting / 20, True)] * 20)
            looking.close_samples.append(CloseSample(key, number, 1 - waiting, False))


def store():
    """The worst case: every rank waits a lot, and a warning stands."""
    seconds_each = seconds_per_request(200)
    logging.getLogger("safecoll").setLevel(logging.CRITICAL)
    heading("Ranks", "Warned after", "Requests/s that it adds", "Store busy")
    for size in SIZES:
        simulation = SlowSimulation(size, slow={size // 3: 0.3})
        simulation.tick_seconds = max(2.5, simulation.watchdogs[0].monitor.pace.poll_seconds / 2)
        while not simulation.watchdogs[0].monitor.verdicts.warnings:
            simulation.tick()
        warned_at = simulation.now
        simulation.store.traffic.clear()
        while simulation.now < warned_at + 360:
            simulation.tick()
        pace = simulation.watchdogs[0].monitor.pace
        for_news = size / max(pace.poll_seconds, simulation.tick_seconds)
        added = simulation.store.traffic["requests"] / (simulation.now - warned_at) - for_news
        say(size, f"{warned_at / 60:.0f} min", f"{added:.0f}", f"{added * seconds_each:.1%}")


if __name__ == "__main__":
    parts = {"jobs": jobs, "cost": cost, "store": store}
    for name in sys.argv[1:] or parts:
        parts[name]()
