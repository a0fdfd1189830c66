"""Which ranks are gone, from shared memory and from what they publish as they leave."""

import time
from collections.abc import Iterable, Sequence

from safecoll._checks import times
from safecoll._checks.exchange import messages
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.exchange.evidence import Counts, Departure, Silence
from safecoll._checks.record import summary
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.shared_table import TAG_MASK, RankFile
from safecoll._faults.report import RankInfo


class Departures:
    """The ranks that this rank knows to have ended. The watchdog's thread changes it."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.known: dict[int, Departure] = {}
        self._first_seen: dict[int, float] = {}
        self._call_logs: Sequence[CallLog] = ()
        self._whereabouts: dict[int, RankInfo] = {}
        self._tries_for_rank_0 = 5

    def look(self, now: float, call_logs: Sequence[CallLog]) -> None:
        """Find out which ranks of this host have ended."""
        self._call_logs = call_logs
        channel = self._channel
        for rank, file in channel.shm.peers.items():
            known = self.known.get(rank)
            if known and (known.is_final or known.how != "died"):
                continue
            state = file.state
            if state == "left":
                self.note(channel.get(Departure, f"left/{rank}") or Departure(rank, "ended"))
            elif state == "dead" and not summary.is_running(note := summary.note_of(file)):
                is_final = time.time() - note.time > times.STILLNESS
                info, counts = self._read_from_shm(file)
                self.known[rank] = Departure(
                    rank, "died", info, counts, is_final=is_final, waited=note.seconds_waited
                )
                if is_final and channel.spans_hosts:  # It could not say so itself.
                    channel.put(f"left/{rank}", self.known[rank])
            else:
                self.known.pop(rank, None)
        for rank, departure in self.known.items():
            if not departure.is_final and self._is_final(departure, now):
                self.known[rank] = departure._replace(is_final=True)

    def forget_all(self) -> None:
        self.known = {}
        self._first_seen = {}
        self._whereabouts = {}

    def ask_about(self, ranks: Iterable[int]) -> None:
        """Ask the store whether these ranks have ended, if they are on other hosts."""
        for rank in ranks:
            is_unknown = rank not in self.known and rank not in self._channel.shm.peers
            if is_unknown:
                found = self._channel.get(Departure, f"left/{rank}")
                if found:
                    self.note(found)

    def has_left(self, rank: int) -> bool:
        """Whether a rank has ended its checks. It changes nothing, so any thread may ask."""
        if rank in self.known:
            return True
        is_remote = rank not in self._channel.shm.peers
        return is_remote and self._channel.get(Departure, f"left/{rank}") is not None

    def note(self, departure: Departure) -> None:
        if departure.rank != self._channel.shm.rank:
            self.known.setdefault(departure.rank, departure._replace(is_final=False))

    def confirm(self, departure: Departure) -> None:
        """A report has found it to be final."""
        if departure.rank != self._channel.shm.rank:
            self.known[departure.rank] = departure

    def silence_of(self, rank: int, may_ask: bool) -> Silence:
        channel = self._channel
        if may_ask:
            self.ask_about([rank])
        departure = self.known.get(rank)
        if departure:
            return Silence(departure.state(), departure.info, departure.counts, departure)
        file = channel.shm.peers.get(rank)
        if file:
            seen = summary.contents_of(file)
            where = seen.note.where or (seen.latest and seen.latest.site)
            reason = "does not answer (stopped, or holds the GIL)"
            reason += f", and was last seen at {where}" if where else ""
            return Silence(reason, *self._read_from_shm(file), is_on_this_host=True)
        info = None
        if may_ask:
            info = self._whereabouts_of(rank)
        if info or not may_ask or channel.store.failure:
            return Silence("does not answer: it has died, or cannot be reached", info or RankInfo())
        return Silence("does not run safecoll's checks", has_joined=False)

    def remember_rank_0(self) -> None:
        """Note where rank 0 runs, because it takes the store with it if it serves that."""
        channel = self._channel
        if channel.store.is_served_by_rank_0 and channel.spans_hosts and self._tries_for_rank_0:
            self._tries_for_rank_0 -= 1
            self._whereabouts_of(0)

    def _whereabouts_of(self, rank: int) -> RankInfo | None:
        if rank not in self._whereabouts:
            value = self._channel.store.get(f"joined/{rank}")
            if value:
                self._whereabouts[rank] = messages.decode(RankInfo, value)
        return self._whereabouts.get(rank)

    def _is_final(self, departure: Departure, now: float) -> bool:
        file = self._channel.shm.peers.get(departure.rank)
        # Until a call has finished, the store may show an attempt from before a restart.
        if not (file or any(call_log.count > 1 for call_log in self._call_logs)):
            return False
        if departure.how != "exited" or departure.exception:
            return departure.how not in ("unchecked", "ended") and not (
                file and departure.how == "died"
            )
        is_running = None
        if file:
            is_running = summary.is_running(summary.note_of(file))
        if is_running is not None:
            return not is_running
        return now - self._first_seen.setdefault(departure.rank, now) > times.EXITING

    def _read_from_shm(self, file: RankFile) -> tuple[RankInfo, Counts]:
        seen = summary.contents_of(file)
        made = {}
        for call_log in self._call_logs:
            row = seen.rows.get(call_log.row_key)
            if row:  # It holds only a count's low bits.
                lead = (row.number - call_log.count + TAG_MASK // 2 & TAG_MASK) - TAG_MASK // 2
                made[call_log.key] = call_log.count + lead
        calls = (str(seen.latest),) if seen.latest and seen.latest.call else ()
        stack = (seen.note.where,) if seen.note.where else ()
        return RankInfo(summary.host(), seen.note.pid, calls, stack), Counts(made, {})
