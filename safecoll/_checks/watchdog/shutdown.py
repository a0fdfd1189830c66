"""A watchdog's last acts: it compares the rank's last calls, and says how the rank has ended."""

import time

from safecoll._checks import times
from safecoll._checks.exchange.evidence import Departure, EarlierFault, Inquiry
from safecoll._checks.record import blocking
from safecoll._checks.watchdog import this_rank
from safecoll._checks.watchdog.inbox import How, Leaving, Request
from safecoll._checks.watchdog.loop import Watchdog
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._checks.watchdog.waits import broken_call
from safecoll._faults import delivery, stop
from safecoll._faults.report import Report
from safecoll._torch import failures


def shut_down(watchdog: Watchdog, leaving: Leaving) -> None:
    monitor = watchdog.monitor
    error = blocking.first_of(leaving.error)
    last = monitor.registry.latest
    # Torch's own error for a closed connection does not say whose it was.
    if error and last and not monitor.verdicts.latest and not _timeout_behind(monitor, error):
        has_timed_out = failures.is_timeout(error)
        if has_timed_out or failures.is_connection_loss(error):
            broken = broken_call(last, last.ranges)
            watchdog.receive(Request(last, broken=broken, has_timed_out=has_timed_out))
    _finish_comparing(watchdog, leaving.deadline)
    departure = _departure(monitor, leaving.how, error)
    monitor.channel.put(f"left/{monitor.rank}", departure)
    _linger(watchdog, departure, leaving.deadline)


def _finish_comparing(watchdog: Watchdog, deadline: float) -> None:
    patience = time.monotonic() + times.LAST_COMPARISON
    with watchdog.monitor.channel.store.until(patience):  # A slow store must not hold up the end.
        watchdog.step(time.monotonic(), is_hurried=True)
    while time.monotonic() < deadline:
        listeners = watchdog.monitor.registry.listeners.values()
        is_up_to_date = all(each.is_up_to_date() for each in listeners)
        if not watchdog.is_busy and (is_up_to_date or time.monotonic() >= patience):
            return
        time.sleep(times.BUSY_TICK)
        watchdog.step(time.monotonic())


def _departure(monitor: Monitor, how: How, error: BaseException | None) -> Departure:
    departure = Departure(monitor.rank, how)
    timeout = error and _timeout_behind(monitor, error)
    if timeout:
        delivery.announce(timeout)
        earlier = EarlierFault(timeout.id, timeout.suspects, timeout.summary)
        departure = departure._replace(is_consequence=True, after=earlier)
    elif error and not stop.is_due_to_a_peer(error):
        departure = departure._replace(exception=blocking.describe(error))
    elif error:
        departure = departure._replace(is_consequence=True)
        fault = monitor.verdicts.latest
        if fault:
            monitor.verdicts.tell(fault)
            earlier = EarlierFault(fault.report.id, fault.report.suspects, fault.report.summary)
            departure = departure._replace(after=earlier)
    return this_rank.completed(monitor, departure)


def _timeout_behind(monitor: Monitor, error: BaseException) -> Report | None:
    """Gloo closes its connections at a timeout, so that is behind its peers' errors too."""
    if monitor.verdicts.latest or not (
        failures.is_timeout(error) or failures.is_connection_loss(error)
    ):
        return None
    return monitor.verdicts.warnings.get("timeout")


def _linger(watchdog: Watchdog, departure: Departure, deadline: float) -> None:
    """When this rank ends, the store may go and the launcher ends the others. Let them read."""
    monitor = watchdog.monitor
    channel = monitor.channel
    since = monitor.verdicts.concluded_at
    takes_the_store = channel.store.is_served_by_rank_0 and monitor.rank == 0
    is_failing = departure.exception and departure.how != "unchecked"
    if is_failing and takes_the_store and channel.spans_hosts:
        since = time.monotonic() + times.STARTING  # A rank that has just started does not ask yet.
        notice = Inquiry(monitor.rank, members=[], gone=(departure,))
        watchdog.inquiries.join_next(
            notice, True, lambda each: each.opener == monitor.rank and bool(each.gone)
        )
    if since is None:
        return
    seconds = times.LINGERING
    if channel.spans_hosts:
        seconds = monitor.pace.poll_seconds + times.LINGERING_ACROSS_HOSTS
    time.sleep(max(min(since + seconds, deadline) - time.monotonic(), 0))
