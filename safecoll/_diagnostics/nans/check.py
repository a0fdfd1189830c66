"""Under `trace_nans`: asks every rank where its inputs first stopped being finite."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from typing_extensions import override

from safecoll._checks.exchange.evidence import Evidence, Inquiry, Question, Snapshot
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Event
from safecoll._checks.record.fingerprint import as_users_see_it
from safecoll._checks.watchdog.check import Check, answers_in, encoded
from safecoll._checks.watchdog.loop import Watchdog
from safecoll._checks.watchdog.monitor import Monitor, Outcome
from safecoll._checks.watchdog.registry import Listener
from safecoll._core.buffers.layout import tensors_in
from safecoll._core.settings import settings
from safecoll._diagnostics.nans.tracer import Tracer
from safecoll._faults.ranges import to_ranges
from safecoll._faults.report import Report
from safecoll._faults.text import name_ranks, table

_MAX_NAMES = 6

_MAX_ANSWERED_NAMES = 64
# After a report the next one waits, at first and at most for these seconds.
FIRST_NAN_QUIET = 30.0
LONGEST_NAN_QUIET = 600.0
# An inquiry that some rank could not answer yet is opened again.
NAN_RETRY = 5.0


class FirstNan(NamedTuple):
    """A rank's first input that was not finite."""

    number: int
    time: float
    # The group's.
    key: str
    title: str
    call: str
    site: str
    parameters: tuple[str, ...]


def start(watchdog: Watchdog) -> None:
    nans = _Nans()
    check = Check("nans", nans.suspect, nans.detect, nans.extend, conclude=nans.conclude)
    watchdog.add("nans", nans, check)


class _Nans(Listener):
    """Traces NaNs. The program's threads feed its tracer, and the watchdog's does the rest."""

    def __init__(self) -> None:
        self._tracer = Tracer()
        self._quiet = 0.0
        self._quiet_until = 0.0
        self._next_try = 0.0
        self._is_leaving = False

    @override
    def on_call(self, call_log: CallLog, event: Event, async_op: bool, inputs: Any) -> None:
        if settings.traces_nans and "reduce" in event.fingerprint.call:
            self._tracer.look(call_log, tensors_in([inputs]), event.fingerprint.op)

    def suspect(self, monitor: Monitor) -> Inquiry | None:
        self._tracer.read()
        now = monitor.now
        if monitor.is_leaving and not self._is_leaving:
            self._is_leaving = True
            self._next_try = 0.0
        if now < self._quiet_until:  # What lasts is reported later, and what passes is not.
            self._tracer.forget_what_has_passed()
        first = self._tracer.first
        if first and now >= self._next_try and (self._is_leaving or now >= self._quiet_until):
            return Inquiry(question=Question(first.call_log.key, first.number))
        return None

    def extend(self, monitor: Monitor, inquiry: Inquiry, snapshot: Snapshot) -> Snapshot:
        self._tracer.read()
        key, number = inquiry.question
        group = monitor.registry.get(key)
        if group and not (monitor.is_leaving or self._tracer.has_read(group.call_log, number)):
            return snapshot._replace(is_provisional=True)
        first = self._tracer.first
        if not first:
            return snapshot
        answer = FirstNan(
            number=first.number,
            time=first.time,
            key=first.call_log.key,
            title=first.call_log.title,
            call=str(as_users_see_it(first.event.fingerprint, first.call_log.members)),
            site=str(first.event.site),
            parameters=tuple(first.parameters()[:_MAX_ANSWERED_NAMES]),
        )
        return snapshot._replace(answer=encoded(answer))

    def detect(self, inquiry: Inquiry, evidence: Evidence) -> Report | None:
        is_whole = not any(snapshot.is_provisional for snapshot in evidence.snapshots.values())
        if is_whole or self._is_leaving:
            return _report_on(answers_in(inquiry, evidence, FirstNan))
        return None

    def conclude(self, monitor: Monitor, outcome: Outcome) -> None:
        if outcome.verdict.report:
            self._next_try = monitor.now
            self._quiet = min(2 * self._quiet or FIRST_NAN_QUIET, LONGEST_NAN_QUIET)
            self._quiet_until = monitor.now + self._quiet
            self._tracer.note_reported()
        else:
            self._next_try = monitor.now + NAN_RETRY


def _report_on(answers: Mapping[int, FirstNan]) -> Report | None:
    if not answers:
        return None
    # Within a group the numbers give the order, and between groups only the clocks can.
    by_group: dict[str, FirstNan] = {}
    for answer in sorted(answers.values()):
        by_group.setdefault(answer.key, answer)
    first = min(by_group.values(), key=lambda answer: answer.time)
    origins = {
        rank: answer
        for rank, answer in answers.items()
        if answer.key == first.key and answer.number == first.number
    }
    where = f"collective #{first.number} of {first.title}"
    lines = [
        f"{name_ranks(origins)} brought a NaN or an infinity into {where}",
        *table({rank: (answer.call, answer.site) for rank, answer in origins.items()}),
    ]
    names = list(dict.fromkeys(name for each in origins.values() for name in each.parameters))
    if len(names) > _MAX_NAMES:
        names[_MAX_NAMES:] = [f"and {len(names) - _MAX_NAMES} more"]
    if names:
        lines.append(f"Gradients that are not finite there: {', '.join(names)}")
    lines.append("This is only a warning. A gradient scaler overflows on purpose.")
    return Report("nan", "\n".join(lines), to_ranges(sorted(answers)), tuple(sorted(origins)))
