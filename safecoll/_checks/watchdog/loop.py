"""Runs the checks of one rank.

A healthy rank only publishes its windows, reads its neighbours', and asks for the next inquiry.
`step()` never waits for a peer, and does not know of torch: a thread calls it, or a simulation.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TypeVar

from safecoll._checks import times
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.exchange.messages import BadMessage, Inquiry, Verdict
from safecoll._checks.record import snapshot
from safecoll._checks.watchdog import table
from safecoll._checks.watchdog.check import Check, Tick
from safecoll._checks.watchdog.inbox import (
    Inbox,
    Leaving,
    Message,
    NewCheck,
    Refusal,
    Request,
    Restart,
)
from safecoll._checks.watchdog.inquiries import Inquiries
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._checks.watchdog.waits import progress_of
from safecoll._core.settings import settings

_R = TypeVar("_R")


class Watchdog:
    """Runs the checks step by step.

    One thread owns it. Others use only `inbox` and `follow_settings`.
    """

    def __init__(
        self, channel: Channel, first_inquiry: int = 0, find_restart: Callable[[], object] = object
    ) -> None:
        self.inbox = Inbox()
        self.monitor = Monitor(channel)
        self.inquiries = Inquiries(self.monitor, first_inquiry)
        # By topic, the most urgent first.
        self.checks: dict[str, Check] = {}
        self.leaving: Leaving | None = None
        self._find_restart = find_restart
        self._requests: list[Request] = []
        self._started_at: float | None = None
        self._retired_at: dict[str, float] = {}
        self._has_more_to_do = True
        # Those that `follow_settings` has built, which may still be in the inbox.
        self._built: dict[str, Check] = {}

    def follow_settings(self) -> None:
        """Build the checks that are wanted. It has none until this is first called.

        It runs on the caller's thread, since a check may have to see the caller's very next step.
        """
        for row in table.CHECKS:
            if row.is_wanted() and row.topic not in self._built:
                self._built[row.topic] = row.build(self.monitor)
                self.inbox.post(NewCheck(row.topic, self._built[row.topic]))

    def before_leaving(self) -> None:
        """On the thread that ends the checks."""
        for topic, check in self._built.items():
            self._safely(topic, check.before_leaving)

    def _safely(self, topic: str, work: Callable[..., _R], *arguments: object) -> _R | None:
        """Run a part of one check, so that an error in it costs no other."""
        try:
            return work(*arguments)
        except Exception as error:
            self.monitor.channel.warn_of(error, f"{topic} check")
            if topic in self.checks and not isinstance(error, BadMessage):
                self.checks[topic].release_callers()
            return None

    def close(self) -> None:
        """Once its thread has ended, or has been given up on."""
        self.inbox.close()
        for check in self._built.values():
            check.close()

    @property
    def is_busy(self) -> bool:
        return bool(self.inquiries.current) or any(each.is_busy() for each in self.checks.values())

    # Messages

    def wait_for_messages(self) -> None:
        """Until the next step is due."""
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
            self._requests.append(message)
            monitor.verdicts.stop_if_final(message.call_log)
            for topic, check in self.checks.items():
                self._safely(topic, check.hear, message)
        elif isinstance(message, Refusal):
            monitor.status.refusal = message
        elif isinstance(message, NewCheck):
            known = self.checks | {message.topic: message.check}
            self.checks = {
                row.topic: known[row.topic] for row in table.CHECKS if row.topic in known
            }
        elif isinstance(message, Restart):
            monitor.departures.forget_all()
            self.inquiries = Inquiries(monitor, 0)
            for check in self.checks.values():
                check.start_afresh()
        else:
            self.leaving = message
            monitor.is_leaving = True

    def _settle_requests(self) -> None:
        checks = self.checks.values()
        for request in self._requests.copy():
            call_log = request.call_log
            if call_log.error or not any(each.is_looking_into(call_log) for each in checks):
                self._requests.remove(request)
                for topic, check in self.checks.items():
                    self._safely(topic, check.reply, request)
                request.is_settled.set()

    def end(self) -> None:
        self.leaving = None  # Its error keeps frames alive.
        while self._requests:
            self._requests.pop().is_settled.set()

    # A step

    def step(self, now: float, *, is_hurried: bool = False) -> None:
        self._receive_all()
        tick = self._tick(now, is_hurried)
        self._safely("progress", self._look, tick)
        for topic, check in self.checks.items():
            self._safely(topic, check.look, tick)
        self._safely("inquiry", self._follow_inquiries, tick)
        self._settle_requests()

    def _receive_all(self) -> None:
        for message in self.inbox.take():
            self.receive(message)

    def _tick(self, now: float, is_hurried: bool) -> Tick:
        monitor = self.monitor
        if self._started_at is None:
            self._started_at = now
        has_started = now - self._started_at >= times.STARTING
        spanning = sum(not each.is_on_one_host for each in monitor.registry.call_logs)
        monitor.pace.advance(now, spanning)
        is_time_for_news = is_hurried or (has_started and monitor.pace.is_time_for_news())
        may_use_the_store = has_started or monitor.is_leaving
        return Tick(now, may_use_the_store, is_time_for_news, is_hurried)

    def _look(self, tick: Tick) -> None:
        monitor = self.monitor
        monitor.channel.board.refresh()
        monitor.departures.look(tick.now, monitor.registry.call_logs)
        monitor.activity.note_calls(tick.now, progress_of(monitor.registry.call_logs))
        monitor.waits.note_calls(tick.now, monitor.registry)
        self._observe_waits(tick.now, reads_stacks=self._has_cause_to_read_stacks(tick.now))
        if tick.is_time_for_news:
            self._find_restart()
            monitor.departures.remember_rank_0()
        self._drop_retired_groups(tick.now)
        self.inquiries.erase_finished(tick.now)

    def _has_cause_to_read_stacks(self, now: float) -> bool:
        """While this rank's calls advance and nobody asks, its threads are left alone."""
        monitor = self.monitor
        if self.inquiries.current:
            return True
        seconds = monitor.waits.seconds_without_progress(now)
        if any(each.how != "unchecked" for each in monitor.departures.known.values()):
            return seconds >= times.BRIEF_WAIT and not monitor.is_leaving
        return seconds >= settings.patience / 2

    def _observe_waits(self, now: float, *, reads_stacks: bool) -> None:
        monitor = self.monitor
        board = monitor.channel.board
        activity = monitor.activity
        is_a_first_look = reads_stacks and not monitor.waits.has_read_stacks
        monitor.waits.observe(now, monitor.registry, reads_stacks=reads_stacks)
        is_waiting = monitor.waits.is_in_a_call() or monitor.registry.is_holding_a_call
        activity.note_state(is_waiting, is_a_first_look)
        if board.folder:
            where = str(monitor.status.where()) if reads_stacks else None
            size = monitor.channel.size
            share = activity.waiting_share
            board.write_note(snapshot.new_note(size, where, activity.state, activity.since, share))

    def _drop_retired_groups(self, now: float) -> None:
        monitor = self.monitor
        for group in monitor.registry.groups:
            key = group.call_log.key
            if not group.is_retired:
                continue
            # It stays this long for peers that have yet to read it.
            stay = monitor.pace.window_seconds + monitor.pace.answer_seconds
            if now - self._retired_at.setdefault(key, now) >= stay and not self.is_busy:
                monitor.status.remember(group.call_log)
                monitor.registry.remove(key)
                del self._retired_at[key]

    def _follow_inquiries(self, tick: Tick) -> None:
        inquiries = self.inquiries
        from_store = tick.is_time_for_news or bool(self._requests)
        inquiries.join_next(tick.now, self._most_urgent(tick.now), from_store)
        inquiry = inquiries.current
        if not inquiry:
            return
        # Another rank may have switched on a check that this one lacks.
        check = self.checks.get(inquiry.topic) or Check(self.monitor)
        if not self.monitor.waits.has_read_stacks:
            self._observe_waits(tick.now, reads_stacks=True)
        self._safely(inquiry.topic, self._take_part, tick.now, inquiry, check)

    def _take_part(self, now: float, inquiry: Inquiry, check: Check) -> None:
        inquiries = self.inquiries
        verdict: Verdict | None = Verdict(self.monitor.rank)  # If it fails, the inquiry ends.
        try:
            inquiries.speak(now, check)
            if check.gives_way and self._is_busy_above(check):
                verdict = inquiries.put_off()
            else:
                verdict = inquiries.verdict(now, check)
            self._has_more_to_do = verdict is not None
        finally:
            if verdict:
                inquiries.end(now, verdict)
                check.conclude(now, inquiry, verdict)

    def _most_urgent(self, now: float) -> Inquiry | None:
        """Every check is asked, since that is also when it does its own work."""
        wanted = {
            topic: self._safely(topic, each.suspect, now) for topic, each in self.checks.items()
        }
        for topic, inquiry in wanted.items():
            if inquiry:
                return inquiry._replace(topic=topic)
        return None

    def _is_busy_above(self, check: Check) -> bool:
        above = itertools.takewhile(lambda each: each is not check, self.checks.values())
        return any(each.is_busy() for each in above)
