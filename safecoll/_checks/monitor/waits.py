"""Notices that this rank has been waiting for long, from outside: a call pays nothing for it."""

from __future__ import annotations

from collections.abc import Sequence

from safecoll._checks.detectors.evidence import Ranges, Statement, Wait, to_ranges
from safecoll._checks.detectors.report import as_users_see_it
from safecoll._checks.monitor.comparison import Comparison
from safecoll._checks.record import site
from safecoll._checks.record.ledger import Ledger
from safecoll._checks.record.site import Place, Site
from safecoll._config import settings

# A neighbour's count takes up to this long to be published and read.
_WINDOW_LAG_SECONDS = 2.5
# A wait shorter than this is ordinary, and is left out of another rank's report.
_BRIEF_SECONDS = 0.5


class Waits:
    def __init__(self) -> None:
        self._progress = -1
        self._counts: dict[str, tuple[int, float]] = {}
        self._blocked: dict[int, tuple[Place, Site, float]] = {}
        self._reported: set[object] = set()
        self._refused: tuple[str, int] | None = None

    def note_refusal(self, error: BaseException, groups: Sequence[Comparison]) -> None:
        text = f"{error} ({site.of_caller()})".replace("\n", " ")
        self._refused = text[:300], _progress(groups)

    def refusal(self, groups: Sequence[Comparison]) -> str | None:
        """The error of this rank's latest call, if it was refused."""
        text, progress = self._refused or (None, 0)
        return text if progress == _progress(groups) else None

    def observe(self, now: float, groups: Sequence[Comparison]) -> bool:
        """Whether this rank has a long wait that no report has covered yet."""
        before, self._counts = self._counts, {}
        for ledger in [group.ledger for group in groups]:
            count, since = before.get(ledger.key, (-1, now))
            if count != ledger.count:
                count, since = ledger.count, now
                self._reported.discard(ledger.key)
            self._counts[ledger.key] = count, since
        if (progress := _progress(groups)) != self._progress:
            self._progress, threads = progress, {}
        else:
            threads = site.blocked_threads()
        still = {t: b for t, b in self._blocked.items() if t in threads and threads[t][0] == b[0]}
        self._reported -= self._blocked.keys() - still.keys()
        self._blocked = {thread: (*found, now) for thread, found in threads.items()} | still

        patience = settings.stall_after
        ahead = self._ahead(now, groups, max(patience, _WINDOW_LAG_SECONDS))
        long_waits = {*self._blocked_for(now, patience), *(group.ledger.key for group in ahead)}
        return bool(long_waits - self._reported)

    def statement(
        self, rank: int, now: float, groups: Sequence[Comparison], last: Ledger | None
    ) -> Statement:
        brief = min(_BRIEF_SECONDS, settings.stall_after)
        blocked, ahead = self._blocked_for(now, brief), self._ahead(now, groups, brief)
        transfer = _transfer(last) if blocked and last else None
        waiting_in = last if blocked and not transfer and last and last.is_compared else None
        waits = []
        for group in groups:
            ledger, number = group.ledger, group.ledger.count
            if (group in ahead or ledger is waiting_in) and (event := ledger.event_at(number)):
                call = str(as_users_see_it(event.fingerprint, ledger.members))
                about = ledger.key, ledger.title, to_ranges(ledger.members), number
                is_ahead = group in ahead and group.knows_of_a_laggard()
                waits.append(Wait(*about, call, str(event.site), is_ahead, ledger is waiting_in))
        self._reported.update(blocked, (wait.key for wait in waits))
        return Statement(
            rank,
            str(self._blocked[blocked[0]][1] if blocked else site.of_main_thread()),
            self.refusal(groups),
            {group.ledger.key: group.ledger.count for group in groups},
            is_blocked=bool(transfer) or any(map(self._is_in_a_call, blocked)),
            waits=tuple(waits),
            transfer=transfer,
        )

    def _is_in_a_call(self, thread: int) -> bool:
        """False for a bare `wait()`, which need have nothing to do with other ranks."""
        (code, _), *_ = self._blocked[thread]
        return site.owner_of(code.co_filename) in ("safecoll", "torch")

    def _blocked_for(self, now: float, seconds: float) -> list[int]:
        return [thread for thread, (*_, since) in self._blocked.items() if now - since >= seconds]

    def _ahead(self, now: float, groups: Sequence[Comparison], seconds: float) -> list[Comparison]:
        return [
            group
            for group in groups
            if now - self._counts.get(group.ledger.key, (0, now))[1] >= seconds
            and len(group.ledger.members) > 1
            and group.is_ahead()
        ]


def _progress(groups: Sequence[Comparison]) -> int:
    return sum(group.ledger.count + group.ledger.transfers for group in groups)


def _transfer(ledger: Ledger) -> tuple[str, Ranges] | None:
    """The ledger's latest call if it was a send or a receive, and the ranks that could end it."""
    if ledger.last_transfer is None or ledger.last_transfer[0] != ledger.count:
        return None
    _, is_send, index = ledger.last_transfer
    if index is None or not 0 <= index < len(ledger.members):
        return f"recv from any rank of {ledger.title}", to_ranges(ledger.members)
    peer = ledger.members[index]
    return f"{'send to' if is_send else 'recv from'} rank {peer}", [(peer, peer)]
