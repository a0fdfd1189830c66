"""Loops for the tests of slow ranks. Sleeps stand for work, so that a busy CPU does not decide."""

import inspect
import re
import time

import torch
import torch.distributed as torch_dist

import safecoll

WINDOW = 2


def start(join, **options):
    """Form the group. The list receives this rank's reports."""
    reports = []
    safecoll.configure(slow_after=WINDOW, on_report=reports.append, replicas_every=0)
    join(**options)
    return reports


def steps_until(condition, seconds=30, device="cpu"):
    """Every rank makes as many, until the condition holds on all."""
    deadline = time.monotonic() + seconds
    step = 0
    while True:
        yield step
        step += 1
        if step % 10 == 0:
            flags = torch.tensor([not condition(), time.monotonic() > deadline], device=device)
            torch_dist.all_reduce(flags := flags.int())
            is_unmet, is_late = flags.tolist()
            if not is_unmet or is_late:
                return


def steps_for(windows, device="cpu"):
    return steps_until(lambda: False, windows * WINDOW, device)


def decode(seconds):
    time.sleep(seconds)


DECODE = f"at slow_jobs.py:{inspect.getsourcelines(decode)[1] + 1} in decode"


def percent_in(report):
    return int(re.search(r"slowed the job by (\d+)%", report["text"])[1])


def assert_blames(reports, suspects, percent, place=DECODE):
    """`percent` is the share of a step that the delay would be on an idle machine."""
    assert reports, "no warning came"
    report = reports[0]
    summary = report["kind"], report["is_fatal"], report["suspects"]
    assert summary == ("slow_rank", False, suspects), report["text"]
    assert f"mostly {place}" in report["text"], report["text"]
    assert abs(percent_in(report) - percent) <= percent / 3, report["text"]
