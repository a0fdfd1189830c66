"""A rank's last acts: it compares its last calls, and says how it ended."""

from __future__ import annotations

import time
from typing import Literal

from safecoll._checks.detectors.evidence import Departure
from safecoll._checks.monitor.messages import Inquiry
from safecoll._checks.monitor.watchdog import Watchdog
from safecoll._checks.record import threads
from safecoll._torch import groups

How = Literal["exited", "destroyed", "unchecked"]

_TICK_SECONDS = 0.05
# Peers get this long to catch up with what an examiner has yet to compare.
_EXAMINING_SECONDS = 1.5


def take_leave(watchdog: Watchdog, how: How, raised: BaseException | None, deadline: float) -> None:
    channel, verdicts, error = watchdog.channel, watchdog.verdicts, threads.first_of(raised)
    is_consequence = error is not None and threads.is_due_to_a_peer(error)
    # Torch's own error for a closed connection does not say whose it was.
    last = watchdog.last if error and groups.is_connection_loss(error) else None
    if last and not verdicts.latest:
        watchdog.suspect_a_loss(last, last.ranges)
    watchdog.is_leaving, patience = True, time.monotonic() + _EXAMINING_SECONDS
    watchdog.step(time.monotonic(), at_once=True)
    while (now := time.monotonic()) < deadline and (
        watchdog.is_busy
        or (now < patience and not all(each.is_settled() for each in watchdog.examiners.values()))
    ):
        time.sleep(_TICK_SECONDS)
        watchdog.step(time.monotonic())

    departure = Departure(watchdog.rank, how, is_consequence=is_consequence)
    if is_consequence and (held := verdicts.latest):
        verdicts.tell(held)
        first_line = held.report.text.partition("\n")[0].rpartition("this fault: ")[2]
        departure = departure._replace(after=(held.report.id, held.report.suspects, first_line))
    elif error and not is_consequence:
        departure = departure._replace(exception=threads.describe(error))
    channel.put(
        f"left/{watchdog.rank}", departure := watchdog.testimony.departure(departure, watchdog.last)
    )

    # When this rank ends, the store may go and the launcher ends the others. Let them read.
    since, takes_the_store = (
        verdicts.concluded_at,
        channel.store.is_served_by_rank_0 and not watchdog.rank,
    )
    if departure.exception and takes_the_store and channel.spans_hosts and how != "unchecked":
        since = time.monotonic() + 1  # A rank that has just started does not ask yet.
        watchdog.inquiries.join_next(since, Inquiry(watchdog.rank, [], gone=(departure,)), True)
    if since is not None:
        linger = watchdog.pace.news_seconds + 0.3 if channel.spans_hosts else 0.2
        time.sleep(max(min(since + linger, deadline) - time.monotonic(), 0))
