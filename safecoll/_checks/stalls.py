"""Notices that this rank has been waiting for long, from outside: a call pays nothing for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from safecoll._checks import report, site
from safecoll._checks.ledger import Ledger
from safecoll._checks.site import Place, Site
from safecoll._checks.windows import Window
from safecoll._config import settings

# A neighbour's count takes up to this long to be published and read.
_WINDOW_LAG_SECONDS = 2.5
# A wait shorter than this is ordinary, and is left out of another rank's report.
_BRIEF_SECONDS = 0.5


class Stalls:
    def __init__(self) -> None:
        self._progress = -1
        self._counts: dict[str, tuple[int, float]] = {}
        self._blocked: dict[int, tuple[Place, Site, float]] = {}
        self._reported: set[object] = set()
        self._refused: tuple[str, int] | None = None

    def note_refusal(self, error: BaseException, ledgers: Sequence[Ledger]) -> None:
        text = f"{error} ({site.of_caller()})".replace("\n", " ")
        self._refused = text[:300], _progress(ledgers)

    def refusal(self, ledgers: Sequence[Ledger]) -> str | None:
        """The error of this rank's latest call, if it was refused."""
        text, progress = self._refused or (None, 0)
        return text if progress == _progress(ledgers) else None

    def observe(self, now: float, ledgers: Sequence[Ledger], windows: Mapping[str, Window]) -> bool:
        """Whether this rank has a long wait that no report has covered yet."""
        before, self._counts = self._counts, {}
        for ledger in list(ledgers):
            count, since = before.get(ledger.key, (-1, now))
            if count != ledger.count:
                count, since = ledger.count, now
                self._reported.discard(ledger.key)
            self._counts[ledger.key] = count, since
        if (progress := _progress(ledgers)) != self._progress:
            self._progress, threads = progress, {}
        else:
            threads = site.blocked_threads()
        still = {t: b for t, b in self._blocked.items() if t in threads and threads[t][0] == b[0]}
        self._reported -= self._blocked.keys() - still.keys()
        self._blocked = {thread: (*found, now) for thread, found in threads.items()} | still

        patience = settings.stall_after
        ahead = self._ahead(now, windows, max(patience, _WINDOW_LAG_SECONDS))
        long_waits = {*self._blocked_for(now, patience), *(ledger.key for ledger in ahead)}
        return bool(long_waits - self._reported)

    def statement(
        self,
        now: float,
        ledgers: Sequence[Ledger],
        windows: Mapping[str, Window],
        last: Ledger | None,
    ) -> dict[str, Any]:
        brief = min(_BRIEF_SECONDS, settings.stall_after)
        blocked, ahead = self._blocked_for(now, brief), self._ahead(now, windows, brief)
        self._reported.update(blocked, (ledger.key for ledger in ahead))
        transfer = _transfer(last) if blocked and last else None
        waiting_in = last if blocked and not transfer else None
        if waiting_in:
            self._reported.add(waiting_in.key)
        waits = [
            {
                "key": ledger.key,
                "title": ledger.title,
                "members": report.to_ranges(ledger.members),
                "count": count,
                "call": report.describe(event.fingerprint, ledger.members),
                "site": str(event.site),
                "is_ahead": ledger in ahead and windows[ledger.key].knows_of_a_laggard(),
                "is_blocked": ledger is waiting_in,
            }
            for ledger in ledgers
            if (ledger in ahead or ledger is waiting_in)
            and (event := ledger.event_at(count := ledger.count))
        ]
        return {
            "where": str(self._blocked[blocked[0]][1] if blocked else site.of_main_thread()),
            "is_blocked": bool(transfer) or any(map(self._is_in_a_call, blocked)),
            "transfer": transfer,
            "counts": {ledger.key: ledger.count for ledger in ledgers},
            "waits": waits,
        }

    def _is_in_a_call(self, thread: int) -> bool:
        """False for a bare `wait()`, which need have nothing to do with other ranks."""
        (code, _), *_ = self._blocked[thread]
        return site.owner_of(code.co_filename) in ("safecoll", "torch")

    def _blocked_for(self, now: float, seconds: float) -> list[int]:
        return [thread for thread, (*_, since) in self._blocked.items() if now - since >= seconds]

    def _ahead(self, now: float, windows: Mapping[str, Window], seconds: float) -> list[Ledger]:
        return [
            window.ledger
            for key, window in windows.items()
            if now - self._counts.get(key, (0, now))[1] >= seconds
            and window.is_ahead()
            and not window.ledger.error
        ]


def _progress(ledgers: Sequence[Ledger]) -> int:
    return sum(ledger.count + ledger.transfers for ledger in ledgers)


def _transfer(ledger: Ledger) -> tuple[str, list[list[int]]] | None:
    """The ledger's latest call if it was a send or a receive, and the ranks that could end it."""
    if ledger.last_transfer is None or ledger.last_transfer[0] != ledger.count:
        return None
    _, is_send, index = ledger.last_transfer
    if index is None or not 0 <= index < len(ledger.members):
        return f"recv from any rank of {ledger.title}", report.to_ranges(ledger.members)
    peer = ledger.members[index]
    return f"{'send to' if is_send else 'recv from'} rank {peer}", [[peer, peer]]
