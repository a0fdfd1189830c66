"""Random training loops with one planted fault each: python -m tests.planted [--library torch]

A program is written out as source, so that its lines and loops are real ones.
"""

import argparse
import collections
import faulthandler
import json
import multiprocessing
import os
import random
import re
import runpy
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch._dynamo  # DDP imports it, which would take seconds on every rank.
import torch.distributed as torch_dist

import safecoll
from safecoll.testing._rank import LOOPBACK, yield_to_other_ranks
from tests import ranks

# For each kind of fault, what a cause must say to be right. One that names no rank may be vaguer.
CAUSES = {
    "skip": "skipped|control flow",
    "extra": "extra call|control flow",
    "leave": "left .*loop|control flow",
    "dtype": "dtype",
    "shape": "shape",
    "op": "reduce ops",
    "root": "roots",
    "raise": "raised KeyError",
    "finally": "raised KeyError",
    **dict.fromkeys(["exit", "kill", "sleep", "transfer", "order"], "$^"),
}
ENDINGS = {
    "raise": "{}['label']",
    "finally": "{}['label']",
    "exit": "sys.exit()",
    "kill": "os.kill(os.getpid(), 9)",
    "sleep": "time.sleep(600)",
    "leave": "break",
}
HANG_SECONDS = 8
TEMPLATE = """\
import os, sys, time
import torch
from torch import ones

def main(dist, rank, size):
    halves = [dist.new_group(range(first, size, 2)) for first in (0, 1)]
    half, mate, SUM, MAX = halves[rank % 2], rank ^ 1, dist.ReduceOp.SUM, dist.ReduceOp.MAX
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for _ in range(2):
        model(ones(2)).sum().backward()
    try:
        for step in range({steps}):
            odd = (rank, step) == {where}
{body}
        dist.all_gather_object([None] * size, rank)
    finally:
        {clean_up}
"""


class Job(NamedTuple):
    kind: str
    size: int
    hosts: int
    culprit: int
    source: str
    correct_source: str


class Outcome(NamedTuple):
    statuses: list  # None for a rank that had not ended.
    reports: list
    outputs: list
    seconds: float


def _lines(random, size, number):
    """Correct statements, and for some the faulty forms in which `odd` goes wrong."""
    group = ", group=half" if size >= 4 and random.random() < 0.3 else ""
    n = 3 + number

    def reduction(length=n, dtype="torch.float32", op="SUM"):
        return f"dist.all_reduce(ones({length}, dtype={dtype}), {op}{group})"

    def swap(length=n, first="rank < mate"):
        send, receive = f"dist.send(ones({length}), mate)", f"dist.recv(ones({n}), mate)"
        return f"if mate < size: ({send}, {receive}) if {first} else ({receive}, {send})"

    return {
        "all_reduce": reduction(),
        "dtype": reduction(dtype="torch.int32 if odd else torch.float32"),
        "shape": reduction(length=f"{n} + odd"),
        "op": reduction(op="MAX if odd else SUM"),
        "broadcast": f"dist.broadcast(ones({n}), 0)",
        "root": f"dist.broadcast(ones({n}), int(odd))",
        "all_gather": f"dist.all_gather([ones({n}) for _ in range(size)], ones({n}))",
        "backward": "model(ones(2)).sum().backward()",
        "swap": swap(),
        "transfer": swap(length=f"{n} - odd"),
        "order": swap(first="(rank < mate) != odd"),
    }


def plan(seed):
    chance = random.Random(seed)
    kind, size, steps = chance.choice(list(CAUSES)), chance.randint(2, 8), chance.randint(3, 6)
    culprit = chance.randrange(size - size % 2 if kind in ("transfer", "order") else size)
    forms = [_lines(chance, size, number) for number in range(chance.randint(3, 5))]
    names = [
        "backward",
        "all_reduce",
        *chance.choices(["all_reduce", "broadcast", "all_gather", "swap"], k=3),
    ]
    body = [each[name] for each, name in zip(forms, names, strict=False)]
    chance.shuffle(body)
    at = chance.randrange(len(body))
    if kind == "skip":
        at = chance.choice([i for i, line in enumerate(body) if "mate" not in line])
        body[at : at + 1] = ["if not odd:", f"    {body[at]}"]
    elif kind == "extra":
        body[at:at] = ["if odd:", "    dist.all_reduce(torch.tensor(1))"]
    elif kind in ENDINGS:
        body[at:at] = ["if odd:", f"    {ENDINGS[kind]}"]
    else:
        body.insert(at, _lines(chance, size, 9)[kind])
    fields = {
        "steps": steps,
        "body": "\n".join(" " * 12 + line for line in body),
        "clean_up": "dist.barrier()" if kind == "finally" else "pass",
    }
    places = (culprit, chance.randrange(steps)), None
    sources = [TEMPLATE.format(where=where, **fields) for where in places]
    return Job(kind, size, chance.choice([1, 1, 2, size]), culprit, *sources)


def _be_a_rank(job, rank, folder, library, stall_after):
    log = os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.disable()  # Gloo may abort a rank, which is a result here.
    sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    os.environ.update(LOOPBACK)
    yield_to_other_ranks()
    if library == "DETAIL":
        torch_dist.set_debug_level(torch_dist.DebugLevel.DETAIL)
    dist = safecoll if library == "safecoll" else torch_dist
    safecoll.configure(report_dir=f"{folder}/reports", stall_after=stall_after)
    store = torch_dist.TCPStore("127.0.0.1", int(Path(folder, "port").read_text()))
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # As under torchrun, no rank serves it.
    ranks.join(rank, job.size, folder, hosts=job.hosts, store=store, init=dist.init_process_group)
    runpy.run_path(f"{folder}/train.py")["main"](dist, rank, job.size)
    dist.destroy_process_group()


def _serve_a_store(folder):
    ranks.tcp_store(0, folder)
    time.sleep(600)


def run(job, source, library="safecoll", to_the_end=False):
    """Until every rank has ended, or there is a report that names a suspect, or it hangs.

    With `to_the_end` no setting is changed, and it runs as under a launcher: until a rank fails.
    """
    context, is_faulty = multiprocessing.get_context("fork"), source is job.source
    stall_after = 3 if is_faulty and not to_the_end else None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(source)
        (server := context.Process(target=_serve_a_store, args=[folder])).start()
        ranks.eventually(Path(folder, "port").exists)
        arguments = folder, library, stall_after
        processes = [
            context.Process(target=_be_a_rank, args=(job, r, *arguments)) for r in range(job.size)
        ]
        for process in processes:
            process.start()
        start, reports = time.monotonic(), []
        limit = HANG_SECONDS if is_faulty and library != "safecoll" else 40
        limit += 30 * to_the_end  # A deadlock raises after a minute.
        while any(p.is_alive() for p in processes) and time.monotonic() - start < limit:
            time.sleep(0.02)
            paths = sorted(Path(folder, "reports").glob("*.json"), key=os.path.getmtime)
            reports = [json.loads(path.read_text()) for path in paths]
            has_failed = any(process.exitcode for process in processes)
            if has_failed if to_the_end else is_faulty and any(r["suspects"] for r in reports):
                break
        seconds, statuses = time.monotonic() - start, [process.exitcode for process in processes]
        for process in (*processes, server):
            process.kill()
            process.join()
        outputs = [Path(folder, f"{rank}.log").read_text() for rank in range(job.size)]
        return Outcome(statuses, reports, outputs, seconds)


def score(job, outcome):
    """By the first report that names a suspect."""
    report = next((r for r in outcome.reports if r["suspects"]), {"suspects": [], "cause": None})
    cause = report["cause"]
    named = re.match(r"ranks? (\d\S*)", cause or "")
    is_right = re.search(CAUSES[job.kind], cause or "") and (
        not named or named[1] == str(job.culprit)
    )
    return {
        "culprit among the suspects": job.culprit in report["suspects"],
        "culprit alone": report["suspects"] == [job.culprit],
        "cause stated": bool(cause),
        "cause wrong": bool(cause and not is_right),
    }


def is_silent(outcome):
    said = [re.sub(r"\[Gloo\] Rank \d+ is connected.*\n", "", text) for text in outcome.outputs]
    return set(outcome.statuses) == {0} and not outcome.reports and not any(said)


def score_torch(job, outcome):
    """Generously: any peer's error may mention the culprit's rank, and among other ranks."""
    others = "\n".join(text for rank, text in enumerate(outcome.outputs) if rank != job.culprit)
    return {
        "culprit mentioned": bool(
            re.search(rf"(?i)\branks? (\d+, )*{job.culprit}\b(?! is conn)", others)
        ),
        "hang": None in outcome.statuses,
        "exit 0 on every rank": set(outcome.statuses) == {0},
    }


def survey(seeds, library="safecoll"):
    totals = collections.Counter()
    for seed in seeds:
        outcome = run(job := plan(seed), job.source, library)
        if library != "safecoll":
            totals.update(name for name, holds in score_torch(job, outcome).items() if holds)
            continue
        found = score(job, outcome) | {"false alarm": not is_silent(run(job, job.correct_source))}
        totals.update(name for name, holds in found.items() if holds)
        if found["cause wrong"] or found["false alarm"] or not found["culprit among the suspects"]:
            print(seed, job[:4], found, *(report["text"] for report in outcome.reports), sep="\n")
    return totals


def endings_across_hosts(seeds):
    """How the faulty jobs end on several hosts. One whose rank only sleeps gets a warning."""
    totals = collections.Counter()
    for seed in seeds:
        job = plan(seed)
        job = job._replace(hosts=job.size if job.hosts == 1 else job.hosts)
        outcome = run(job, job.source, to_the_end=True)
        if any(outcome.statuses):
            ending = "a rank is aborted" if -signal.SIGABRT in outcome.statuses else "fails"
        elif None not in outcome.statuses:
            ending = "exits 0"
        else:
            ending = "is warned of" if outcome.reports else "hangs"
        totals[ending] += 1
        if ending != ("is warned of" if job.kind == "sleep" else "fails"):
            print(seed, job[:4], ending, *outcome.outputs, sep="\n", flush=True)
    return totals


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--library", choices=["safecoll", "torch", "DETAIL"], default="safecoll")
    parser.add_argument("--endings", action="store_true", help="across hosts, with no setting")
    options = parser.parse_args()
    torch.set_num_threads(1)
    seeds = range(options.first, options.first + options.jobs)
    print(dict(endings_across_hosts(seeds) if options.endings else survey(seeds, options.library)))
