"""Asks every rank where it is, when `safecoll status` wants to know."""

from __future__ import annotations

from typing import NamedTuple

from typing_extensions import override

from safecoll._checks.exchange.evidence import Evidence, Question
from safecoll._checks.exchange.messages import Inquiry, Verdict
from safecoll._checks.record import snapshot
from safecoll._checks.record.snapshot import RankStatus
from safecoll._checks.status import status_request
from safecoll._checks.watchdog.check import QuestionCheck


class HostStatus(NamedTuple):
    """A rank's own state, and that of the ranks on its host which cannot answer."""

    by_rank: dict[int, RankStatus]


class StatusCheck(QuestionCheck[HostStatus]):
    """Collects every rank's state in a file, where `safecoll status` finds it."""

    answer_type = HostStatus
    _is_asked = False

    @override
    def question(self, now: float) -> Question | None:
        self._is_asked |= status_request.take(self.monitor.channel.board.folder)
        if self._is_asked:
            return Question()
        return None

    @override
    def answer(self, question: Question) -> HostStatus | None:
        board = self.monitor.channel.board
        own = board.own
        if own is None:
            return None
        peers = {rank: snapshot.sighting_of(file, file.state) for rank, file in board.peers.items()}
        mute = {r: each for r, each in peers.items() if each.state not in ("running", "waiting")}
        return HostStatus(mute | {board.rank: snapshot.sighting_of(own, "alive")})

    @override
    def detect(
        self, question: Question, answers: dict[int, HostStatus], evidence: Evidence
    ) -> None:
        seen = {}
        for rank, silence in evidence.silent.items():
            state = "unknown"
            if silence.departure:
                state = "dead" if silence.departure.how == "died" else "left"
            seen[rank] = RankStatus(state, silence.info.host or None, silence.info.pid or None)
        for answer in answers.values():
            seen |= answer.by_rank
        status_request.answer(self.monitor.channel.board.folder, seen)

    @override
    def conclude(self, now: float, inquiry: Inquiry, verdict: Verdict) -> None:
        if inquiry.opener == self.monitor.rank:
            self._is_asked = False
