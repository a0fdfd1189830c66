"""The one way in which a process asks all others a question.

It opens an *inquiry* under the next free number. Every process concerned appends an answer, and the
first *verdict* that anyone writes is the one that all of them read. No step waits for a peer.
"""

import collections
from collections.abc import Callable
from typing import TypeVar

from safecoll._checks import times
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.exchange.evidence import Inquiry, Verdict

_A = TypeVar("_A")
# The key of the number of inquiries that have been opened.
_COUNT = "inquiries"


class Inquiries:
    """One process's part in the inquiries of a channel, one at a time. One thread owns it."""

    def __init__(self, channel: Channel, seconds_between_looks: float, opened: int = 0) -> None:
        """The first `opened` inquiries are passed over, because they are from before a restart."""
        # A finished inquiry stays so long, for every process to read its verdict.
        self.seconds_kept = 3 * seconds_between_looks + times.READING_A_VERDICT
        self._channel = channel
        self._next_number = opened
        self._key = ""
        self._has_written = False
        # The key of each finished inquiry that this process is to erase, and when.
        self._finished: collections.deque[tuple[str, float]] = collections.deque()

    def skip_the_finished(self) -> None:
        """Pass over all inquiries so far, apart from one that is still open."""
        opened = self._channel.count(_COUNT, from_store=True)
        is_open = opened and not self._channel.get(Verdict, f"inquiry/{opened - 1}/verdict")
        self._next_number = opened - 1 if is_open else opened

    def join_next(
        self, own: Inquiry | None, from_store: bool, is_wanted: Callable[[Inquiry], bool] = bool
    ) -> Inquiry | None:
        """Join the next inquiry that is wanted. If there is none yet, try to open `own`."""
        opened = self._channel.count(_COUNT, from_store=from_store or own is not None)
        while True:
            key = f"inquiry/{self._next_number}"
            is_known = self._next_number < opened
            self._next_number += 1  # First, so that one which cannot be read is passed over.
            if own and not is_known:
                found: Inquiry | None = self._channel.claim(key, own)
                self._channel.raise_count(_COUNT, self._next_number)
            else:
                found = self._channel.get(Inquiry, key, from_store=is_known)
            if found is None and is_known:  # It has been erased, or was lost with its folder.
                continue
            if found is None:
                self._next_number -= 1
                return None
            if is_wanted(found):
                self._key = key
                self._has_written = own is not None and not is_known
                return found
            if own and found.opener == own.opener:
                own = None

    def answer(self, message: object) -> None:
        self._has_written = True
        self._channel.append(f"{self._key}/answers", message)

    def answers(self, kind: type[_A]) -> list[_A]:
        return self._channel.appended(kind, f"{self._key}/answers")

    def verdict(self) -> Verdict | None:
        return self._channel.get(Verdict, f"{self._key}/verdict")

    def decide(self, own: Verdict) -> Verdict:
        """Offer a verdict, and return the one that counts."""
        self._has_written = True
        return self._channel.claim(f"{self._key}/verdict", own)

    def is_erased(self) -> bool:
        return self._channel.get(Inquiry, self._key) is None

    def end(self, now: float, verdict: Verdict) -> None:
        """Leave the inquiry. A fault's verdict stays, because a suspended rank must yet read it."""
        if self._has_written and not (verdict.report and verdict.report.is_fatal):
            self._finished.append((self._key, now + self.seconds_kept))

    def erase_finished(self, now: float) -> None:
        while self._finished and self._finished[0][1] <= now:
            key, _ = self._finished.popleft()
            for each in (key, f"{key}/answers", f"{key}/verdict"):
                self._channel.delete(each)
