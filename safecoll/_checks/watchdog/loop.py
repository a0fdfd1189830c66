"""Runs the checks of one rank.

A healthy rank only publishes its calls, reads its neighbours', and looks for the next inquiry.
`step()` never waits for a peer, and has no clock: a thread calls it, or a simulation does.
"""

from collections.abc import Callable
from typing import TypeVar

from safecoll._checks import devices, idle, status, swaps, times
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.exchange.evidence import Inquiry, Verdict
from safecoll._checks.exchange.inquiries import Inquiries
from safecoll._checks.exchange.messages import BadMessage
from safecoll._checks.lost_rank import check as lost_rank
from safecoll._checks.mismatch import check as mismatch
from safecoll._checks.record import summary
from safecoll._checks.stall import check as stall
from safecoll._checks.watchdog import this_rank
from safecoll._checks.watchdog.check import Check
from safecoll._checks.watchdog.inbox import Inbox, Leaving, Message, Refusal, Request, Restart
from safecoll._checks.watchdog.monitor import Monitor, Outcome, Tick
from safecoll._checks.watchdog.participation import Participation
from safecoll._checks.watchdog.registry import Listener
from safecoll._checks.watchdog.waits import progress_of
from safecoll._core.settings import settings
from safecoll._faults.ranges import includes

_R = TypeVar("_R")

# When several want an inquiry, the first one's is opened.
CHECKS = [
    mismatch.CHECK,
    lost_rank.CHECK,
    devices.CHECK,
    swaps.CHECK,
    stall.CHECK,
    idle.CHECK,
    status.CHECK,
]
# Stands in for a check that another rank has switched on, and this one has not.
_UNKNOWN = Check("", lambda monitor: None, lambda inquiry, evidence: None)


class Watchdog:
    """Runs the checks step by step. One thread owns it, and others use only `inbox` and `add`."""

    def __init__(
        self, channel: Channel, first_inquiry: int = 0, find_restart: Callable[[], object] = object
    ) -> None:
        self.inbox = Inbox()
        self.monitor = Monitor(channel)
        self.inquiries = Inquiries(channel, self.monitor.pace.poll_seconds, first_inquiry)
        self.checks = {check.topic: check for check in CHECKS}
        self.leaving: Leaving | None = None
        self._current: Participation | None = None
        self._find_restart = find_restart
        self._started_at: float | None = None
        self._retired_at: dict[str, float] = {}
        self._has_more_to_do = True

    def add(self, name: str, listener: Listener, *checks: Check) -> None:
        """Add a diagnostic. Both dicts are replaced, because other threads may be reading them."""
        self.checks = self.checks | {check.topic: check for check in checks}
        self.monitor.registry.listeners = self.monitor.registry.listeners | {name: listener}

    def safely(self, topic: str, work: Callable[..., _R], *arguments: object) -> _R | None:
        """Run a part of one check, so that an error in it costs no other and holds up no caller."""
        try:
            return work(*arguments)
        except Exception as error:
            self.monitor.channel.warn_of(error, f"{topic} check")
            for request in self.monitor.requests.copy():
                if request.topic == topic and not isinstance(error, BadMessage):
                    request.conflict = request.broken = None
            return None

    @property
    def is_busy(self) -> bool:
        return bool(self._current) or any(each.topic for each in self.monitor.requests)

    # Messages

    def wait_for_messages(self) -> None:
        """Receive messages until the next step is due."""
        seconds = times.TICK
        if self._has_more_to_do:
            seconds = 0
        elif self.is_busy:
            seconds = times.BUSY_TICK
        self._has_more_to_do = False
        for message in self.inbox.take(seconds):
            self.receive(message)

    def receive(self, message: Message) -> None:
        monitor = self.monitor
        if isinstance(message, Request):
            monitor.requests.append(message)
            monitor.verdicts.stop_if_final(message.call_log)
        elif isinstance(message, Refusal):
            monitor.refusal = message
        elif isinstance(message, Restart):
            monitor.departures.forget_all()
            self.inquiries = Inquiries(monitor.channel, monitor.pace.poll_seconds)
            self._current = None
        else:
            self.leaving = message
            monitor.is_leaving = True

    def _flag_disputed_groups(self) -> None:
        """Calls on a flagged group wait for the verdict."""
        monitor = self.monitor
        keys = {each.call_log.key for each in monitor.requests if each.conflict}
        dispute = self._current.inquiry.dispute if self._current else None
        if dispute and (not dispute.route or monitor.rank in dispute.calls):
            keys.add(dispute.key)
        for call_log in monitor.registry.call_logs:
            call_log.is_disputed = call_log.key in keys

    def _settle_requests(self) -> None:
        for request in self.monitor.requests.copy():
            if request.call_log.error or not (request.topic or request.call_log.is_disputed):
                self.monitor.requests.remove(request)
                request.is_settled.set()

    def end(self) -> None:
        self.leaving = None  # Its error keeps frames alive.
        while self.monitor.requests:
            self.monitor.requests.pop().is_settled.set()

    # A step

    def step(self, now: float, *, is_hurried: bool = False) -> None:
        for message in self.inbox.take():
            self.receive(message)
        self._advance(now, is_hurried)
        self._flag_disputed_groups()
        self.safely("progress", self._look)
        self.safely("inquiry", self._follow_inquiries)
        self._flag_disputed_groups()
        self._settle_requests()

    def _advance(self, now: float, is_hurried: bool) -> None:
        monitor = self.monitor
        if self._started_at is None:
            self._started_at = now
        has_started = now - self._started_at >= times.STARTING
        spanning = sum(not each.is_on_one_host for each in monitor.registry.call_logs)
        monitor.pace.advance(now, spanning)
        is_time_to_poll = is_hurried or (has_started and monitor.pace.is_time_to_poll())
        monitor.now = now
        monitor.tick = Tick(has_started or monitor.is_leaving, is_time_to_poll, is_hurried)

    def _look(self) -> None:
        monitor = self.monitor
        monitor.channel.shm.refresh()
        monitor.departures.look(monitor.now, monitor.registry.call_logs)
        monitor.activity.note_calls(monitor.now, progress_of(monitor.registry.call_logs))
        monitor.waits.note_calls(monitor.now, monitor.registry)
        self._observe_waits(reads_stacks=self._has_cause_to_read_stacks())
        if monitor.tick.is_time_to_poll:
            self._find_restart()
            monitor.departures.remember_rank_0()
        self._drop_retired_groups()
        self.inquiries.erase_finished(monitor.now)

    def _has_cause_to_read_stacks(self) -> bool:
        """Whether to read stacks, which are left alone while calls advance and nobody asks."""
        monitor = self.monitor
        if self._current:
            return True
        seconds = monitor.waits.seconds_without_progress(monitor.now)
        if any(each.how != "unchecked" for each in monitor.departures.known.values()):
            return seconds >= times.BRIEF_WAIT and not monitor.is_leaving
        return seconds >= settings.patience / 2

    def _observe_waits(self, *, reads_stacks: bool) -> None:
        monitor = self.monitor
        shm = monitor.channel.shm
        activity = monitor.activity
        is_a_first_look = reads_stacks and not monitor.waits.has_read_stacks
        monitor.waits.observe(monitor.now, monitor.registry, reads_stacks=reads_stacks)
        is_waiting = monitor.waits.is_in_a_call() or monitor.registry.is_holding_a_call
        activity.note_state(is_waiting, is_a_first_look)
        if shm.folder:
            where = str(this_rank.where(monitor)) if reads_stacks else None
            size = monitor.channel.size
            share = activity.waiting_share
            shm.write_note(summary.new_note(size, where, activity.state, activity.since, share))

    def _drop_retired_groups(self) -> None:
        monitor = self.monitor
        # A destroyed group stays this long, for peers that have yet to read its calls.
        stay = monitor.pace.window_seconds + monitor.pace.answer_seconds
        for call_log in [each.call_log for each in monitor.registry.groups if each.is_retired]:
            retired_at = self._retired_at.setdefault(call_log.key, monitor.now)
            if monitor.now - retired_at >= stay and not self.is_busy:
                monitor.retired_counts = this_rank.with_counts_of(
                    monitor.retired_counts, [call_log]
                )
                monitor.registry.remove(call_log.key)
                del self._retired_at[call_log.key]

    # Inquiries

    def _follow_inquiries(self) -> None:
        monitor = self.monitor
        own = self._most_urgent()
        if not self._current:
            from_store = monitor.tick.is_time_to_poll or bool(monitor.requests)
            inquiry = self.inquiries.join_next(own, from_store, self._hear_of)
            if not inquiry:
                return
            check = self.checks.get(inquiry.topic, _UNKNOWN)
            self._current = Participation(monitor, self.inquiries, inquiry, check)
        self._flag_disputed_groups()
        if not monitor.waits.has_read_stacks:
            self._observe_waits(reads_stacks=True)
        self.safely(self._current.inquiry.topic, self._take_part, self._current)

    def _most_urgent(self) -> Inquiry | None:
        """Every check is asked, because that is also when it does its own work."""
        monitor = self.monitor
        wanted = {
            topic: self.safely(topic, each.suspect, monitor) for topic, each in self.checks.items()
        }
        for topic, inquiry in wanted.items():
            if inquiry:
                return inquiry._replace(opener=monitor.rank, topic=topic)
        return None

    def _hear_of(self, inquiry: Inquiry) -> bool:
        """Note the ranks that it knows to be gone, and return whether it concerns this rank."""
        for departure in inquiry.gone:
            self.monitor.departures.note(departure)
        return inquiry.members is None or includes(inquiry.members, self.monitor.rank)

    def _take_part(self, current: Participation) -> None:
        verdict: Verdict | None = Verdict(author=self.monitor.rank)  # An error ends the inquiry.
        try:
            verdict = current.step()
            self._has_more_to_do = verdict is not None
        finally:
            if verdict:
                self._conclude(current, verdict)

    def _conclude(self, current: Participation, verdict: Verdict) -> None:
        monitor = self.monitor
        self._current = None
        self.inquiries.end(monitor.now, verdict)
        outcome = Outcome(current.inquiry, verdict, current.began_at, monitor.now)
        monitor.outcomes[current.check.topic] = outcome
        for departure in verdict.gone:
            monitor.departures.confirm(departure)
        monitor.verdicts.act_on(verdict, monitor.now)
        if current.check.conclude:
            current.check.conclude(monitor, outcome._replace(evidence=current.evidence))
