"""One rank's part in the checks that need talking: windows, stalls, and inquiries into both.

A rank that suspects something opens an *inquiry* under the next free number. Every rank concerned
appends a *statement*, and the opener turns those into one *verdict* that all of them read. A
healthy rank only publishes its windows, reads two neighbours', and asks for the next inquiry.

`step()` never blocks on a peer, and does not know of torch: a thread calls it, or a simulation.
"""

from __future__ import annotations

import collections
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from safecoll._checks import fingerprint, report, site
from safecoll._checks.channel import Channel
from safecoll._checks.ledger import Conflict, Ledger
from safecoll._checks.stalls import Stalls
from safecoll._checks.windows import Window
from safecoll._config import settings
from safecoll._errors import MismatchError, log

STORE_SECONDS = 1.0
# The opener waits this long for ranks to reach the disputed call, and this long for any answer.
_ARRIVAL_SECONDS = 1.0
_ANSWER_SECONDS = 2.5
# If the opener has died, the others conclude.
_TAKEOVER_SECONDS = 3.5
_GIVE_UP_SECONDS = 6.0
_PUBLIC_FIELDS = ("call", "dtype", "shape", "op", "root", "name")


@dataclass
class _Inquiry:
    subject: dict[str, Any]
    opened: float
    members: list[int]
    stated: dict[str, Any] = field(default_factory=dict)


class Watchdog:
    def __init__(self, rank: int, size: int, channel: Channel) -> None:
        self.rank, self.size, self.channel = rank, size, channel
        self.ledgers: list[Ledger] = []
        self.last: Ledger | None = None
        self.number = 0
        self.has_stopped = False
        self.stalls = Stalls()
        self.wake = threading.Event()
        self.concluded_at: float | None = None
        self._windows: dict[str, Window] = {}
        self._conflicts: dict[Ledger, Conflict] = {}
        self._errors: dict[str, MismatchError] = {}
        self._inquiry: _Inquiry | None = None
        self._next_exchange: float | None = None
        self._settled = threading.Condition()
        self._askers: list[Ledger] = []
        self._retired: list[Ledger] = []
        self._steps = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._inquiry or self._conflicts)

    def adopt(self, ledger: Ledger) -> None:
        with self._settled:
            ledger.error = self._errors.get(ledger.key)
            self.ledgers.append(ledger)

    def retire(self, ledger: Ledger) -> None:
        """Drop a destroyed group's ledger, after its last calls have been published."""
        self._retired.append(ledger)

    def dispute(self, ledger: Ledger, conflict: Conflict | None) -> None:
        """Called on a program's thread. Without a conflict, it asks whether a peer has one."""
        if self.has_stopped:
            return
        with self._settled:
            if conflict:
                self._conflicts.setdefault(ledger, conflict)
                ledger.is_disputed = True
            self._askers.append(ledger)
            fresh = self._steps + 2  # A step already under way may have read too early.
            self.wake.set()
            self._settled.wait_for(
                lambda: ledger.error or (self._steps >= fresh and not ledger.is_disputed),
                _GIVE_UP_SECONDS,
            )
            self._askers.remove(ledger)
            if conflict and not ledger.error and ledger.is_disputed:
                # The watchdog is stuck, on a store that does not answer perhaps.
                ledger.is_disputed = False
                if conflict.is_certain:
                    ledger.error = _error(self._verdict(self._subject(ledger, conflict), {}))

    def step(self, now: float, *, at_once: bool = False) -> None:
        self.channel.board.refresh()
        if self._next_exchange is None:  # Give this host's ranks time to appear on the board.
            self._next_exchange = now + STORE_SECONDS
        is_due = at_once or now >= self._next_exchange
        try:
            if is_due:
                self._next_exchange = now + STORE_SECONDS
                self._exchange_windows()
            self._follow_inquiries(now, from_store=is_due or bool(self._askers))
        finally:
            with self._settled:
                self._steps += 1
                self._settled.notify_all()
                if any(not ledger.is_disputed for ledger in self._askers):
                    self.wake.set()

    def _exchange_windows(self) -> None:
        known, shared = self._windows, [each for each in self.ledgers if len(each.members) > 1]
        self._windows = {e.key: known.get(e.key) or Window(e, self.channel) for e in shared}
        for window in self._windows.values():
            window.publish()
            if not window.ledger.is_disputed and (conflict := window.compare()):
                self._conflicts.setdefault(window.ledger, conflict)
                window.ledger.is_disputed = True
        while self._retired and not self.is_busy:
            self.ledgers.remove(self._retired.pop())

    def _follow_inquiries(self, now: float, from_store: bool) -> None:
        is_stalled = self.stalls.observe(now, self.ledgers, self._windows)
        while self._inquiry is None:
            key = f"inquiry/{self.number}"
            for ledger, conflict in list(self._conflicts.items()):
                if conflict.key != ledger.key or not ledger.event_at(conflict.count):
                    del self._conflicts[ledger]  # Voided or forgotten since.
                    ledger.is_disputed = False
            if conflicts := list(self._conflicts.items()):
                subject = self.channel.claim(key, self._subject(*conflicts[0]))
            elif is_stalled:
                subject = self.channel.claim(key, {"opener": self.rank, "key": None})
            elif not (subject := self.channel.get(key, from_store=from_store)):
                return
            self.number += 1
            members = report.from_ranges(subject.get("members", [[0, self.size - 1]]))
            if self.rank in members:
                self._inquiry = _Inquiry(subject, now, members)
        try:
            self._take_part(self._inquiry, f"inquiry/{self.number - 1}", now)
        except Exception:
            self._close(self._inquiry.subject["key"], None)
            raise

    def _take_part(self, inquiry: _Inquiry, prefix: str, now: float) -> None:
        subject, waited = inquiry.subject, now - inquiry.opened
        statement = self._statement(subject, now)
        if not inquiry.stated or (statement.get("call") and not inquiry.stated.get("call")):
            inquiry.stated = statement
            self.channel.append(f"{prefix}/statements", statement)

        verdict = self.channel.get(f"{prefix}/verdict")
        is_opener = subject["opener"] == self.rank
        if verdict is None and (is_opener or waited > _TAKEOVER_SECONDS + self.rank / self.size):
            said = [inquiry.stated, *self.channel.appended(f"{prefix}/statements")]
            said.sort(key=lambda each: bool(each.get("call")))
            statements = {each["rank"]: each for each in said}
            living = [r for r in inquiry.members if self.channel.board.is_alive(r) is not False]
            arrived = subject["key"] is None or all(s["call"] for s in statements.values())
            answered = all(rank in statements for rank in living)
            if waited < _ANSWER_SECONDS and not (
                answered and (arrived or waited > _ARRIVAL_SECONDS)
            ):
                return
            verdict = self.channel.claim(f"{prefix}/verdict", self._verdict(subject, statements))
            if verdict["author"] == self.rank:
                self.channel.clear(f"{prefix}/statements")
                if verdict["warning"]:
                    log.warning("%s", verdict["warning"])
        if verdict is not None:
            self._close(subject["key"], _error(verdict) if verdict["error"] else None)

    def _close(self, key: str | None, error: MismatchError | None) -> None:
        self._inquiry = None
        if key is None:
            return
        with self._settled:
            is_news = error is not None and key not in self._errors
            if error:
                error = self._errors.setdefault(key, error)
                self.concluded_at = time.monotonic()
            ledger = self._ledger(key)
            if is_news and ledger not in self._askers:
                log.error("safecoll.MismatchError: %s", error)
            if ledger:
                if (conflict := self._conflicts.pop(ledger, None)) and not error:
                    ledger.distrusted.add(conflict.peer)
                ledger.error, ledger.is_disputed = error, error is not None
            self._settled.notify_all()
        if ledger and is_news:
            ledger.abort()

    def _ledger(self, key: str) -> Ledger | None:
        return next((ledger for ledger in self.ledgers if ledger.key == key), None)

    def _subject(self, ledger: Ledger, conflict: Conflict) -> dict[str, Any]:
        ours, before = ledger.event_at(conflict.count), ledger.event_at(conflict.count - 1)
        assert ours is not None
        return {
            "opener": self.rank,
            "key": ledger.key,
            "title": ledger.title,
            "members": report.to_ranges(ledger.members),
            "order": None if sorted(ledger.members) == list(ledger.members) else ledger.members,
            "count": conflict.count,
            "is_certain": conflict.is_certain,
            "evidence": [
                [self.rank, ours.fingerprint, str(ours.site)],
                [conflict.peer, conflict.fingerprint, conflict.site or "line unknown"],
            ],
            "agreed": before
            and f"{report.describe(before.fingerprint, ledger.members)}, {before.site}",
        }

    def _statement(self, subject: dict[str, Any], now: float) -> dict[str, Any]:
        statement: dict[str, Any] = {
            "rank": self.rank,
            "refusal": self.stalls.refusal(self.ledgers),
        }
        statement["voided"] = [
            key for ledger in self.ledgers if ledger.voided for key in (*ledger.voided, ledger.key)
        ]
        if subject["key"] is None:
            return statement | self.stalls.statement(now, self.ledgers, self._windows, self.last)
        event = None
        if ledger := self._ledger(subject["key"]):
            ledger.is_disputed = True
            event = ledger.event_at(subject["count"])
        where = str(event.site if event else site.of_main_thread())
        return statement | {"call": event and event.fingerprint, "where": where}

    def _verdict(self, subject: dict[str, Any], statements: dict[int, Any]) -> dict[str, Any]:
        verdict: dict[str, Any] = {"author": self.rank, "error": None, "warning": None}
        if subject["key"] is None:
            silent = self._why_silent([r for r in range(self.size) if r not in statements])
            return verdict | {"warning": report.stall(settings.stall_after, statements, silent)}

        pair = subject["evidence"][0][0], subject["evidence"][1][0]
        accused = statements.get(pair[1])
        if accused and not accused["call"] and subject["key"] in accused["voided"]:
            return verdict  # Its backend rejected that call, so it was never sent.
        members = subject["order"] or report.from_ranges(subject["members"])
        stated: list[Any] = [
            [rank, s["call"], s["where"]] for rank, s in statements.items() if s["call"]
        ]
        calls = {
            rank: (fingerprint.from_data(call), where)
            for rank, call, where in [*subject["evidence"], *stated]
        }
        absent = {r: report.state_of(s) for r, s in statements.items() if r not in calls}
        if statements:
            absent |= self._why_silent([r for r in members if r not in calls and r not in absent])
        count, title = subject["count"], subject["title"]
        text = report.mismatch(title, members, count, calls, absent, subject["agreed"], pair)
        if not subject["is_certain"] and not accused:
            doubt = f"Rank {pair[1]} has ended or does not answer, so this raises no error."
            return verdict | {"warning": f"safecoll: {text}\n{doubt}"}
        alike = collections.defaultdict(list)
        for rank, (call, where) in calls.items():
            alike[report.as_users_see_it(call, members), where].append(rank)
        by_rank = [[report.to_ranges(ranks), *said] for said, ranks in alike.items()]
        return verdict | {"error": text, "calls": by_rank, "count": count, "members": members}

    def _why_silent(self, ranks: list[int]) -> dict[int, str]:
        """Asks the store about each rank, so it gives up rather than delay a report for long."""
        found, deadline = {}, time.monotonic() + 0.5
        for rank in ranks:
            is_alive = self.channel.board.is_alive(rank)
            if time.monotonic() > deadline:
                found[rank] = "does not answer"
            elif farewell := self.channel.get(f"left/{rank}"):
                refusal = farewell["refusal"]
                found[rank] = (
                    f"refused its arguments and ended: {refusal}" if refusal else report.ENDED
                )
            elif is_alive is not None:
                found[rank] = (
                    "does not answer (stopped, or holds the GIL)" if is_alive else "has died"
                )
            elif self.channel.store.get(f"joined/{rank}") or not self.channel.store.is_usable:
                found[rank] = "does not answer: it has died, or cannot be reached"
            else:
                found[rank] = report.UNCHECKED
        return found


def _error(verdict: dict[str, Any]) -> MismatchError:
    calls: dict[int, dict[str, Any]] = {}
    for ranges, data, where in verdict["calls"]:
        call = fingerprint.from_data(data)
        known = {name: getattr(call, name) for name in _PUBLIC_FIELDS} | {"site": where}
        calls |= dict.fromkeys(report.from_ranges(ranges), known)
    members = tuple(verdict["members"])
    return MismatchError(verdict["error"], dict(sorted(calls.items())), verdict["count"], members)
