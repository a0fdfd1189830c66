"""The watchdog's protocol at sizes that only a simulation reaches."""

import logging

from benchmarks.many_ranks import GRADIENTS, Simulation
from safecoll._checks.record.fingerprint import Fingerprint
from tests.ranks import on_ranks, record_log


@on_ranks(1)
def test_traffic_is_flat_and_the_report_short_at_1024_ranks(join):
    logging.getLogger("safecoll").setLevel(logging.CRITICAL)
    small, large = Simulation(8), Simulation(1024)
    (requests, volume), (more_requests, more_volume) = (
        s.healthy_traffic(2) for s in (small, large)
    )
    assert 0 < more_requests <= requests and more_volume < 1.1 * volume

    # The worst case for the report: every other rank disagrees, in twenty different ways.
    delay = large.mismatch(
        lambda r: GRADIENTS._replace(numel=r % 40, shape=(r % 40,)) if r % 2 else GRADIENTS
    )
    assert delay < 10
    [report] = {str(ledger.error) for ledger in large.ledgers}
    assert len(report.splitlines()) < 25 and max(map(len, report.splitlines())) < 200
    assert "ranks 0,2,4,6,8,10,... (512 ranks)" in report
    assert len(large.ledgers[7].error.calls) == 1024


@on_ranks(1)
def test_a_stall_gets_one_short_warning(join):
    lines, simulation = record_log(), Simulation(64)
    simulation.healthy_traffic(1)
    for ledger in simulation.ledgers[3:]:
        ledger.record(Fingerprint("barrier"), None, [0])
    while simulation.now < 59:
        simulation.tick()
    assert not lines
    while simulation.now < 130:
        simulation.tick()
    [warning] = lines
    assert "ranks 3-63  barrier, #41 of the default group, for ranks 0-2" in warning
    assert not any(ledger.error for ledger in simulation.ledgers)


@on_ranks(1)
def test_another_rank_concludes_if_the_opener_dies(join):
    logging.getLogger("safecoll").setLevel(logging.CRITICAL)
    simulation = Simulation(8)
    for rank, ledger in enumerate(simulation.ledgers):
        ledger.record(Fingerprint("barrier") if rank == 0 else GRADIENTS, None, [0])
    while not simulation.watchdogs[1].is_busy:
        simulation.tick()
    assert simulation.watchdogs.pop(1).inquiries.current.opener == 1
    while simulation.now < 10:
        simulation.tick()
    assert [bool(ledger.error) for ledger in simulation.ledgers] == [True, False, *[True] * 6]
