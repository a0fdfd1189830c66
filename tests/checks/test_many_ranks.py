"""The watchdog's protocol at sizes that only a simulation reaches."""

import logging

import pytest

import safecoll as dist
from benchmarks.many_ranks import GRADIENTS, SimulatedStore, Simulation
from safecoll._checks.exchange.pace import Pace
from safecoll._checks.record.events import Receipt
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.start_up.check import StartUpCheck
from safecoll._checks.start_up.detector import Process
from tests.ranks import on_ranks, record_log


@pytest.mark.parametrize("size", [4096, 16384, 65536])
def test_a_large_job_asks_the_store_no_more_often_than_it_can_bear(size):
    requests, seconds = 0, 400
    for rank in range(0, size, size // 32):
        pace = Pace(size, rank)
        for tick in range(5 * seconds):
            pace.advance(tick / 5, groups=4)
            requests += pace.is_time_to_poll()
            requests += sum(sum(pace.turns(key, rank, size)) for key in "abcd")
    assert 8000 < requests / 32 * size / seconds < 8850  # A fifth of what a TCPStore serves.


@pytest.mark.slow
@on_ranks(1, timeout=200)
def test_the_report_is_short_at_1024_ranks(join):
    logging.getLogger("safecoll").setLevel(logging.CRITICAL)
    simulation = Simulation(1024, sizes=(8, 8, 128))
    simulation.work(1)  # First calls are new, and so are compared as they are made.
    assert 0 < simulation.work(4)[0] < 8850

    # The worst case for the report: every other rank disagrees, in twenty different ways.
    delay = simulation.mismatch(
        lambda r: GRADIENTS._replace(numel=r % 40, shape=(r % 40,)) if r % 2 else GRADIENTS
    )
    assert delay < 10
    [report] = {str(call_log.error) for call_log in simulation.call_logs}
    assert len(report.splitlines()) < 25 and max(map(len, report.splitlines())) < 200
    assert "ranks 0,2,4,6,8,10,... (512 ranks)" in report
    error = simulation.call_logs[7].error
    assert len(error.calls) == 1024 and error.report["suspects"] == list(range(1, 1024, 2))


@on_ranks(1)
def test_a_stall_is_repeated_at_growing_intervals_until_it_ends(join):
    lines, simulation = record_log(), Simulation(8)
    simulation.work(2)
    for observer in simulation.observers[3:]:
        observer.record(Fingerprint("barrier"), Receipt())
    minutes = []
    while simulation.now < 1000:
        simulation.tick()
        minutes += [round(simulation.now / 60)] * (len(lines) - len(minutes))
    assert minutes == [1, 3, 7, 15]
    assert all("ranks 3-7  barrier, #9 of the default group, for ranks 0-2" in x for x in lines)
    for observer in simulation.observers[:3]:
        observer.record(Fingerprint("barrier"), Receipt())
    for _ in range(400):
        simulation.tick()
    assert len(lines) == 5 and "the stall has ended" in lines[-1]
    assert not any(call_log.error for call_log in simulation.call_logs)


@on_ranks(1)
def test_another_rank_concludes_if_the_opener_dies(join):
    logging.getLogger("safecoll").setLevel(logging.CRITICAL)
    simulation = Simulation(8)
    for rank, observer in enumerate(simulation.observers):
        simulation.record_as_familiar(observer, Fingerprint("barrier") if rank == 0 else GRADIENTS)
    while not (busy := [each for each in simulation.watchdogs if each._current]):
        simulation.tick()
    opener = busy[0]._current.inquiry.opener
    del simulation.watchdogs[opener]
    while simulation.now < 10:
        simulation.tick()
    assert [not call_log.error for call_log in simulation.call_logs] == [
        r == opener for r in range(8)
    ]


@on_ranks(1)
def test_a_late_rank_of_a_large_job_is_named_although_few_ranks_say_all(join):
    lines, simulation = record_log(), Simulation(80)
    simulation.work(2)
    for observer in simulation.observers[:70] + simulation.observers[71:]:
        observer.record(GRADIENTS, Receipt())
    while not lines:
        assert simulation.now < 90
        simulation.tick()
    assert "for rank 70" in lines[0] and "Not arrived:\n  rank 70 " in lines[0]


@on_ranks(1)
def test_an_open_inquiry_of_an_earlier_job_neither_hides_nor_adds_a_starting_rank(join):
    lines, store = record_log(), SimulatedStore()
    dist.configure(stall_after=2)

    def starting(rank, token):
        own = Process(rank, 3, "node", 1, "", "2", token, "0", "train.py")
        return StartUpCheck(own, None, 1800, lambda: store)

    starting(2, "killed").step(5)  # It opens an inquiry and answers it, but never judges it.
    assert "inquiry/0/answers" in store.values
    checks = [starting(rank, f"alive {rank}") for rank in (0, 1)]
    for step in range(16):
        for check in checks:
            check.step(step / 4)
    [warning] = lines
    assert "rank 2" in warning.partition("Registered:\n")[0] and "  ranks 0-1  on node" in warning
